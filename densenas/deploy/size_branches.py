"""Finding the sizes of input at which a model's Python does something else.

An exporter records one path through `forward`. To learn where that path holds, a copy of the model
is traced on the meta device, which computes only shapes, so that the largest sizes cost nothing.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from densenas.deploy.free_axes import Axis, Sizes, with_sizes
from densenas.graph.copying import copied
from densenas.graph.nested import tensors
from densenas.graph.running import quiet_trial

FARTHEST = 8192
"""The size up to which an axis is tried. A branch that only a larger size takes is not seen."""

AFFORDABLE_SIDE = 512
"""A model is really run at up to twice the example's sizes, or else up to this."""

_FEW_VALUES = 16
"""A constant this small keeps its values, which Python may read: a detector's strides."""
_FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randn", "zeros"}
_READING_SIZES = {"__get__", "numel", "size"}


class _Expression(NamedTuple):
    """Hashes of how a value was computed, from inputs and weights."""

    operations: int
    numbers: int


class Departure(NamedTuple):
    """Sizes at which the trace is not the example's, though the result may be the same."""

    sizes: Sizes
    same_operations: bool
    """Whether only numbers differ."""
    is_affordable: bool


class SizeBranches:
    """`free` has another size for each free axis. Axes that have the same two sizes go together."""

    def __init__(self, model: nn.Module, example: Sequence[Tensor], free: Sizes) -> None:
        held = tensors([vars(module) for module in model.modules()]).values()
        weights = [x for x in held if isinstance(x, nn.Parameter) or x.numel() > _FEW_VALUES]
        self._model = copied(model, {id(x): _marked(x.data.to("meta"), id(x)) for x in weights})
        self._example = [x.to("meta") for x in example]
        self._groups: dict[tuple[int, int], list[Axis]] = defaultdict(list)
        for axis, other in free.items():
            self._groups[self._size(axis), other].append(axis)
        if free:  # What the model caches for one size is then made anew, as it was in exporting.
            self._traced(free)
        self._usual = self._traced({})

    @property
    def ignores_values(self) -> bool:
        """Whether the path is known to follow from the sizes alone, and not from the data."""
        return self._usual is not None

    def departures(self) -> Iterator[Departure]:
        """Smallest first. Where the path cannot be told, any size may depart from it."""
        for sizes in sorted(self._trials(), key=lambda sizes: max(sizes.values())):
            trace = self._usual and self._traced(sizes)
            if self._usual is None or (trace and trace != self._usual):
                same = not (trace and self._usual) or trace.operations == self._usual.operations
                limits = (max(2 * self._size(axis), AFFORDABLE_SIDE) for axis in sizes)
                yield Departure(sizes, same, all(map(int.__le__, sizes.values(), limits)))

    def _size(self, axis: Axis) -> int:
        return self._example[axis[0]].shape[axis[1]]

    def _trials(self) -> list[Sizes]:
        """Each axis alone, and all but the batch together. Multiples suit models with strides."""
        trials: list[Sizes] = []
        alone = [(size, [axis]) for (size, _), axes in self._groups.items() for axis in axes]
        for size, axes in [*((size, axes) for (size, _), axes in self._groups.items()), *alone]:
            others = {1, size // 2, size + 1, 2 * size, size * (FARTHEST // size + 1)} - {0, size}
            trials += [dict.fromkeys(axes, other) for other in others]
        sides = {a: size for (size, _), axes in self._groups.items() for a in axes if a[1]}
        if sides:
            factors = {0.5, 2, 4, 16, FARTHEST // min(sides.values()) + 1}
            trials += [{a: max(int(n * f), 1) for a, n in sides.items()} for f in factors]
        return list({str(sizes): sizes for sizes in trials}.values())

    def _traced(self, sizes: Sizes) -> _Expression | None:
        """None if the model refuses these sizes, or reads a value."""
        inputs = [x.clone() for x in with_sizes(self._example, sizes)]

        def call(*traced: Tensor) -> Tensor:
            with recorder:
                recorder.results.append(self._model(*map(_marked, traced, count())))
            return traced[0]

        recorder = _Recorder()
        try:  # The tracer makes each size a tensor, as it does in exporting.
            with warnings.catch_warnings(action="ignore"), quiet_trial():
                torch.jit.trace(call, inputs, check_trace=False)
        except Exception:  # A model may refuse a size in any way.
            return None
        return _expression(recorder.results)


class _Recorder(TorchFunctionMode):
    """Marks each tensor with its expression. A number that Python computed stays a number in it."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Any] = []
        """What work in place wrote, since that may be through a view, and then the outputs."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        expression = _expression([args, kwargs], name)
        if name in _FACTORIES:
            kwargs = kwargs | {"device": "meta"}
        if any(isinstance(x, Tensor) and x.is_meta for x in args):
            args = [x.to("meta") if isinstance(x, Tensor) and x.ndim else x for x in args]
        # Kernels for the meta device are in Python, and need plain sizes.
        with nullcontext() if name in _READING_SIZES else _untraced():
            result = func(*args, **kwargs)
        for place, x in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(x, Tensor):
                vars(x)["expression"] = _expression([expression], place)
        if name == "__setitem__" or (args and result is args[0] and name.endswith("_")):
            self.results.append(expression)
        return result


@contextmanager
def _untraced() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def _marked(x: Tensor, name: int) -> Tensor:
    vars(x)["expression"] = _Expression(name, 0)
    return x


def _expression(value: Any, name: object = "") -> _Expression:
    if isinstance(value, Tensor):
        return vars(value).get("expression") or _expression(value.is_meta or value.numpy())
    if isinstance(value, _Expression):
        return value
    if isinstance(value, slice):
        return _expression([value.start, value.stop, value.step])
    if not isinstance(value, tuple | list | dict):
        return _Expression(0, hash(value.tobytes() if isinstance(value, ndarray) else repr(value)))
    parts = [_expression(part) for part in (value.values() if isinstance(value, dict) else value)]
    operations = hash((name, *(part.operations for part in parts)))
    return _Expression(operations, hash(tuple(part.numbers for part in parts)))
