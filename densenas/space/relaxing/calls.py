"""The record of one run of a model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from densenas.graph.nested import tree_map


class Decision(Enum):
    """A way in which Python code came to depend on a size."""

    BRANCH = auto()  # if, while, and, min, ...
    CHECK = auto()  # a branch that only raises
    PIN = auto()  # the number itself was read, as by range


@dataclass(eq=False)
class Call:
    """One operation, in the terms of a `torch.fx` node. Its arguments name earlier calls."""

    op: str
    target: Any
    args: tuple = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    scope: str = ""
    """The path of the module whose `forward` made the call."""
    where: str = ""
    """The file and line."""
    shape: tuple[int, ...] | None = None
    reads: frozenset["Call"] = frozenset()
    writes: frozenset["Call"] = frozenset()
    """The memory that it reads and changes, named by the calls that allocated it."""
    input_shapes: tuple[tuple[int, ...], ...] = ()
    decision: Decision | None = None
    outcome: Any = None


@dataclass
class Trace:
    training: bool
    calls: list[Call] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    """Tensors that are neither parameters nor buffers, by the name that `get_attr` gives them."""
    uses: Counter[int] = field(default_factory=Counter)
    """How many operations used each parameter and buffer, by id, inside leaves too."""
    problems: dict[str, str] = field(default_factory=dict)
    """Why a module's `forward` cannot be written as a graph, by path."""
    concatenating: set[str] = field(default_factory=set)
    """The modules inside leaves, and the leaves, that concatenate."""
    leaking: set[str] = field(default_factory=set)
    """The leaves that hand on a result in some other way than by returning it."""
    casting: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The globals of code that cast a size, by id."""


def map_nested(
    function: Callable[[Any], Any], value: Any, whole: Callable[[Any], bool] = lambda _: False
) -> Any:
    """`value` with `function` applied to all that it holds. What is `whole` is not opened."""

    def visit(leaf: Any) -> Any:
        if type(leaf) is slice:
            return slice(*map_nested(function, (leaf.start, leaf.stop, leaf.step)))
        # pytree takes a subclass that it does not know, such as torch.Size, for a leaf.
        base = next((kind for kind in (tuple, list, dict) if issubclass(type(leaf), kind)), None)
        if base is None or whole(leaf):
            return function(leaf)
        return map_nested(function, base(leaf), whole)

    return tree_map(visit, value, is_leaf=whole)


def flatten(value: Any, kind: Any = object) -> list:
    """Everything of type `kind` that `value` holds."""
    found: list = []
    map_nested(found.append, value)
    return [item for item in found if isinstance(item, kind)]
