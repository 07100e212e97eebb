"""One run of a model, recorded as the torch functions that it called.

A recording is for analysis only. It holds shapes and constants, and no activations.
"""

from __future__ import annotations

import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from densenas.graph import nested
from densenas.graph.attributes import Attribute, watched_attributes
from densenas.graph.nested import TreePath, map_tensors, members, tensors, tree_leaves
from densenas.graph.running import call, dry_run

Hook = Callable[[str, nn.Module, Any], None]
WEIGHT_POSITIONS = {f"conv{kind}{n}d": 1 for kind in ("", "_transpose") for n in (1, 2, 3)}
WEIGHT_POSITIONS |= {"linear": 1, "matmul": 1, "addmm": 2}
"""The functions that apply a weight, and which of their arguments it is."""

_LEAKS = {"item", "tolist", "numpy", "array", "bool", "float", "int", "data_ptr", "set"}
_LEAKS |= {"index", "equal", "allclose", "is_nonzero"}
"""Functions that return no tensor, yet use one's values."""


def function_name(func: Callable[..., Any]) -> str:
    """One name for all spellings: `add` for `torch.add`, `x.add_` and `x + y`."""
    name = getattr(func, "__name__", type(func).__name__)
    if name == "__get__":
        name = getattr(func.__self__, "__name__", name)  # type: ignore[attr-defined]
    return name.strip("_")


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


class FunctionMode(TorchFunctionMode):
    """While it is entered, each call of a torch function goes through `intercept`."""

    leaves_inference_mode = True
    """Its tensors have no versions, and take no gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = self.leaves_inference_mode and torch.is_inference_mode_enabled()
        if leaves and not (args and isinstance(args[0], Tensor) and args[0].is_inference()):
            with torch.inference_mode(False), torch.no_grad():
                return self.intercept(function_name(func), func, args, kwargs or {})
        return self.intercept(function_name(func), func, args, kwargs or {})

    def intercept(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class Place(NamedTuple):
    """Finds a call again in another run, even one that takes a few other steps elsewhere."""

    weight: str
    """The weight that was applied last."""
    use: int
    """How often that weight had been applied before."""
    function: str
    ordinal: int
    """The number of calls of `function` since then. The weight's own call has 0."""


class Places:
    """Numbers the calls of one run."""

    def __init__(self, weights: Mapping[int, str]) -> None:
        """`weights` has the name of each parameter, by its id."""
        self._weights = weights
        self._last, self._uses, self._since = "", Counter[str](), Counter[str]()

    def next(self, function: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Place:
        if (at := WEIGHT_POSITIONS.get(function)) is not None:
            weight = args[at] if len(args) > at else kwargs.get("weight")
            if name := self._weights.get(id(weight)):
                self._last = name
                self._uses[name] += 1
                self._since.clear()
                return Place(name, self._uses[name] - 1, function, 0)
        self._since[function] += 1
        return Place(self._last, self._uses[self._last] - 1, function, self._since[function])


@dataclass(eq=False)
class Value:
    """One state of one tensor: an operation in place makes a new value."""

    shape: tuple[int, ...]
    floating: bool
    name: str | None = None
    """The path of a parameter or a buffer."""
    constant: Tensor | None = None
    """The tensor itself, if it does not depend on the model's inputs."""
    producer: Op | None = field(default=None, repr=False)
    consumers: list[Op] = field(default_factory=list, repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Op:
    """A call, with values in place of its tensors."""

    name: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Place
    module: str
    """The path of the innermost module that was running."""
    method: str
    """The innermost method of that module that was running."""
    index: int
    ordinal: int = 0
    """How often its module has called this function, with this call."""
    inputs: list[Value] = field(default_factory=list, repr=False)
    outputs: list[Value] = field(default_factory=list, repr=False)

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def key(self) -> tuple[str, str, int]:
        return self.module, self.name, self.ordinal

    @property
    def activations(self) -> list[Value]:
        return [value for value in self.inputs if value.constant is None]

    def __str__(self) -> str:
        return f"{self.name} in '{self.module or self.method}'"


@dataclass
class Tape:
    ops: list[Op] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    held: dict[str, Value] = field(default_factory=dict)
    """The parameters and buffers, by path."""
    first_inputs: dict[str, Value] = field(default_factory=dict)
    """The first tensor that each module was called with."""
    comparisons: list[tuple[Attribute, str]] = field(default_factory=list)
    """Attributes that were found equal to a number, and the module that was running."""
    visible: dict[str, dict[Value, None]] = field(default_factory=lambda: defaultdict(dict))
    """For each module, in order, the activations that its own Python got hold of."""
    has_half: bool = False
    """Some of it ran in 16 bits, as under autocast."""


def held_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def results_of(output: Any) -> dict[TreePath, Tensor]:
    """The tensors of a model's output, but for a cache of keys and values, which only it reads."""

    def is_cached(path: TreePath) -> bool:
        holders = itertools.accumulate(path, lambda at, key: members(at).get(key), initial=output)
        return "past_key_values" in path or any(type(x).__name__.endswith("Cache") for x in holders)

    return {path: x for path, x in tensors(output).items() if not is_cached(path)}


def record(model: nn.Module, inputs: Any, *, training: bool, opaque: tuple[type, ...] = ()) -> Tape:
    """Leaves the model as it was. A module of an `opaque` class is one operation, `module`."""
    recorder = _Recorder(model, opaque)
    inputs = map_tensors(Tensor.clone, inputs)
    for tensor in tensors(inputs).values():
        recorder.track(tensor)
    with (
        buffers_restored(model),
        dry_run(model, training=training),
        watched_attributes(model, recorder.compared),
        running_modules(model, recorder.enter, recorder.leave),
        recorder,
    ):
        output = call(model, inputs)
    recorder.tape.results = [recorder.value(tensor) for tensor in results_of(output).values()]
    recorder.settle(recorder.tape.results)
    return recorder.tape


@contextmanager
def buffers_restored(model: nn.Module) -> Iterator[None]:
    """A run in training mode moves the statistics of batch norms."""
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        with torch.no_grad():
            for buffer, old in before:
                buffer.copy_(old)


@contextmanager
def running_modules(model: nn.Module, enter: Hook, leave: Hook) -> Iterator[None]:
    """Reports each call of a module: `enter` gets its arguments, and `leave` its output."""
    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue

            def before(m: nn.Module, args: Any, kwargs: Any, path: str = path) -> None:
                enter(path, m, (args, kwargs))

            def after(m: nn.Module, _: Any, output: Any, path: str = path) -> None:
                leave(path, m, output)

            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after, always_call=True))
        yield


def running_method(module: nn.Module) -> str:
    """The name of the innermost method of `module` on the call stack."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_call_impl":
        code = frame.f_code
        is_method = code.co_varnames[:1] == ("self",) and hasattr(type(module), code.co_name)
        if is_method and not code.co_name.startswith("__") and frame.f_locals["self"] is module:
            return code.co_name
        frame = frame.f_back
    return "forward"


class _Recorder(FunctionMode):
    def __init__(self, model: nn.Module, opaque: tuple[type, ...]) -> None:
        super().__init__()
        self.tape, self.values = Tape(), WeakIdKeyDictionary()
        self._aliases = defaultdict[int, WeakIdKeyDictionary](WeakIdKeyDictionary)
        """The live tensors of each storage."""
        self._opaque, self._stack = opaque, [("", model)]
        self._inside: list[Op | None] = []
        """The opaque modules that are running. Only the outermost has an operation."""
        self._calls = Counter[tuple[str, str]]()
        self._places = Places({id(weight): name for name, weight in model.named_parameters()})
        for name, tensor in held_tensors(model).items():
            self.tape.held[name] = self.track(tensor, name=name, constant=tensor)

    def value(self, tensor: Tensor) -> Value:
        """A tensor of unknown origin, such as TorchScript's, may depend on the inputs."""
        return self.values[tensor] if tensor in self.values else self.track(tensor)

    def compared(self, attribute: Attribute) -> None:
        self.tape.comparisons.append((attribute, self._stack[-1][0]))

    def enter(self, path: str, module: nn.Module, arguments: Any) -> None:
        self._stack.append((path, module))
        given = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        self._show(path, given)
        if given and given[0] in self.values:
            self.tape.first_inputs.setdefault(path, self.values[given[0]])
        if isinstance(module, self._opaque):
            place = Place("", 0, "module", -1)
            held = held_tensors(module)
            op = None if self._inside else self._op("module", module, tuple(given), held, place)
            self._inside.append(op)

    def leave(self, path: str, module: nn.Module, output: Any) -> None:
        if isinstance(module, self._opaque) and (op := self._inside.pop()):
            self._append(op, list(tensors(output).values()))
        self._stack.pop()
        self._show(self._stack[-1][0], tensors(output).values())

    def _show(self, path: str, seen: Iterable[Tensor]) -> None:
        values = filter(None, map(self.values.get, seen))
        self.tape.visible[path] |= {value: None for value in values if value.constant is None}

    def intercept(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        place = self._places.next(name, args, kwargs)
        if self._inside:
            return func(*args, **kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        version = None if first is None else version_of(first)
        op = self._op(name, func, args, kwargs, place)
        self._calls[op.module, name] += 1
        op.ordinal = self._calls[op.module, name]
        result = func(*args, **kwargs)
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        written = kwargs.get("out") if isinstance(kwargs.get("out"), Tensor) else None
        if first is not None and version_of(first) != version:
            made, written = [first], first
        elif result is first:  # such as dropout in eval mode
            return result
        if made or name in _LEAKS:
            self._append(op, made)
        if written is not None:
            self._note_write(written)
        return result

    def _note_write(self, written: Tensor) -> None:
        """What shares its memory has changed too. That joins the tape only if it is read again."""
        if written.layout != torch.strided:
            return
        for other in list(self._aliases[written.untyped_storage()._cdata]):
            is_beside = other.shape == written.shape and other.data_ptr() != written.data_ptr()
            if other is not written and not is_beside:
                op = self._op("write", Tensor.copy_, (other, written), {}, Place("", 0, "", -1))
                self._output(op, other)

    def _op(self, name: str, func: Any, args: Any, kwargs: Any, place: Place) -> Op:
        args, kwargs = nested.tree_map_only(Tensor, self.value, (args, kwargs))
        op = Op(name, func, args, kwargs, place, self._stack[-1][0], "forward", -1)
        leaves = tree_leaves((args, kwargs))
        op.inputs = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Value)))
        if name.startswith("new"):  # these take only a type and a device from their tensor
            op.inputs = []
        elif name in ("to", "type_as"):
            op.inputs = op.inputs[:1]
        return op

    def _append(self, op: Op, made: list[Tensor]) -> None:
        self.settle(op.inputs)
        op.index, op.method = len(self.tape.ops), running_method(self._stack[-1][1])
        self.tape.ops.append(op)
        for value in op.inputs:
            value.consumers.append(op)
        for tensor in made:
            self._output(op, tensor)
        self.tape.visible[op.module] |= dict.fromkeys(op.outputs if op.activations else ())

    def settle(self, values: Iterable[Value]) -> None:
        """Appends the writes through other views by which `values` came about."""
        for value in values:
            if value.producer and value.producer.index < 0:
                self._append(value.producer, [])

    def _output(self, op: Op, tensor: Tensor) -> None:
        constant = None if op.activations else tensor
        op.outputs.append(self.track(tensor, constant=constant, producer=op))
        self.tape.has_half |= tensor.dtype in (torch.float16, torch.bfloat16)

    def track(self, tensor: Tensor, **known: Any) -> Value:
        self.values[tensor] = Value(tuple(tensor.size()), tensor.is_floating_point(), **known)
        if tensor.layout == torch.strided and not isinstance(tensor, nn.Parameter):
            self._aliases[tensor.untyped_storage()._cdata][tensor] = None
        return self.values[tensor]
