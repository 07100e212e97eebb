"""Records calls, and which of them made each tensor and each number."""

import dataclasses
import math
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from densenas.graph.tape import held_tensors
from densenas.space.relaxing import frames
from densenas.space.relaxing.calls import Call, Decision, Trace, flatten, map_nested
from densenas.space.relaxing.runtime import differ

_LITERALS = (
    *(bool, int, float, complex, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Live(torch.SymInt):
    """Passes for a Python number, and records the arithmetic that is done with it.

    It is no subclass of `int`, for then `range(n)` or `0.5 * n` would read it unnoticed.
    Being a `SymInt` only serves to get it past PyTorch's argument parser.
    """

    def __init__(self, value: Any, call: Call, tracker: "CallTracker") -> None:
        self.value, self.call, self.tracker = value, call, tracker

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        sides = self.call.args if self.call.target is operator.ne else ()
        if sides and all(isinstance(side, Call) and side.target == "size" for side in sides):
            truth = self.tracker.live(int(self.value), "call_function", differ, *sides)
        else:
            truth = self.tracker.compute(bool, self)
        self.tracker.decide(truth)
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self._pinned())

    def __int__(self) -> int:
        self.tracker.note_cast()
        return int(self._pinned())

    def __float__(self) -> float:
        self.tracker.note_cast()
        return float(self._pinned())

    def __hash__(self) -> int:
        return hash(self._pinned())

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return repr(self.value)

    def __deepcopy__(self, memo: dict) -> "Live":
        return self

    def _pinned(self) -> Any:
        self.tracker.decide(self, Decision.PIN)
        return self.value


def _recorded(function: Callable, *, reflected: bool = False) -> Callable:
    def method(self: Live, *others: Any) -> Any:
        if not all(isinstance(other, int | float) or _is_numpy(other) for other in others):
            return NotImplemented
        numbers = [other.item() if _is_numpy(other) else other for other in others]
        operands = [*numbers, self] if reflected else [self, *numbers]
        return self.tracker.compute(function, *operands)

    return method


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and value.ndim == 0


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift"):
    setattr(Live, f"__{_name}__", _recorded(getattr(operator, _name)))
    setattr(Live, f"__r{_name}__", _recorded(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "and", "or", "invert"):
    setattr(Live, f"__{_name}__", _recorded(getattr(operator, f"__{_name}__")))
for _function in (math.ceil, math.floor, math.trunc, round):
    setattr(Live, f"__{_function.__name__}__", _recorded(_function))
setattr(Live, "__divmod__", lambda self, other: (self // other, self % other))  # noqa: B010


class LiveTexts(Live):
    """A list of strings, such as a batch's names. It is fixed only if traced code reads it."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._pinned())

    def __getitem__(self, index: Any) -> Any:
        return self._pinned()[index]

    def __len__(self) -> int:
        self.tracker.note_cast()
        return len(self._pinned())

    def __eq__(self, other: object) -> Any:
        return self._pinned() == other

    def __ne__(self, other: object) -> Any:
        return self._pinned() != other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        getattr(self.value, name)
        return getattr(self._pinned(), name)


def plain(value: Any) -> Any:
    """`value` with ordinary numbers in place of live ones, or itself if it has none."""
    if not flatten(value, Live):
        return value
    return map_nested(lambda leaf: leaf.value if isinstance(leaf, Live) else leaf, value)


class CallTracker:
    def __init__(self, model: nn.Module, trace: Trace) -> None:
        self.trace = trace
        self.running = [""]
        """The paths of the modules that are running, outermost first."""
        self.state = {id(tensor): name for name, tensor in held_tensors(model).items()}
        self.attributes = {
            id(value): f"{path}.{name}".lstrip(".")
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }
        self.makers = WeakIdKeyDictionary()
        self.allocators = WeakIdKeyDictionary()
        self.made_in_leaf = WeakIdKeyDictionary()
        self.inputs: list[Tensor] = []
        self.input_properties: dict[Any, Call] = {}
        """The input's device and dtype, once the model has asked a tensor for them."""

    def add(self, op: str, target: Any, args: Any = (), kwargs: Any = None) -> Call:
        referred, named = map_nested(self._reference, (tuple(args), dict(kwargs or {})), _has_class)
        call = Call(op, target, referred, named, self.running[-1], frames.location(frames.caller()))
        tensors = flatten((args, kwargs), Tensor)
        call.reads = self.memory(tensors)
        call.input_shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        self.trace.calls.append(call)
        return call

    def bind(self, value: Any, call: Call) -> None:
        """Notes that `call` gave `value`, and with it every tensor inside `value`."""
        if isinstance(value, Tensor):
            self.makers[value] = call
            call.shape = tuple(value.shape)
            if value.layout == torch.strided:
                self.allocators.setdefault(value.untyped_storage(), call)
        elif isinstance(value, tuple | list | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if flatten(item, Tensor):
                    self.bind(item, self.part(call, key))
        elif dataclasses.is_dataclass(value):
            for name, item in vars(value).items():
                self.bind(item, self.add("call_function", getattr, (call, name)))

    def part(self, call: Call, key: Any) -> Call:
        return self.add("call_function", operator.getitem, (call, key))

    def follow_input(self, name: str, value: torch.device | torch.dtype) -> None:
        """Ties a device or dtype that the model asked for to the input's, so `.to` still works."""
        alike = [tensor for tensor in self.inputs if getattr(tensor, name) == value]
        if alike and value not in self.input_properties:
            self.input_properties[value] = self.add("call_function", getattr, (alike[0], name))

    def memory(self, tensors: list[Tensor]) -> frozenset[Call]:
        storages = [t.untyped_storage() for t in tensors if t.layout == torch.strided]
        return frozenset(self.allocators[s] for s in storages if s in self.allocators)

    def live(self, value: Any, op: str, target: Any, *args: Any) -> Live:
        """Adds the call that gave the number `value`."""
        return Live(value, self.add(op, target, args), self)

    def compute(self, function: Callable, *args: Any) -> Live:
        """Arithmetic on live numbers."""
        return self.live(function(*plain(args)), "call_function", function, *args)

    def decide(self, number: Live, kind: Decision = Decision.BRANCH, where: str = "") -> None:
        """Notes that what follows holds only while `number` has its present value."""
        frame = frames.caller()
        checks = not where and frames.only_checks(frame)
        if not _reads_values(number.call):
            call = self.add("decision", where or (frames.location(frame), frame.f_lasti), (number,))
            call.decision, call.outcome = Decision.CHECK if checks else kind, number.value
            call.where = where or call.where
        elif not checks:
            self.refuse("depends in Python on a tensor's values")

    def forget_pins_here(self) -> None:
        """PyTorch's parser reads the numbers that it is given, but they stay live in the call."""
        frame, calls = frames.caller(), self.trace.calls
        while calls and calls[-1].target == (frames.location(frame), frame.f_lasti):
            calls.pop()

    def note_cast(self) -> None:
        namespace = frames.caller().f_globals
        self.trace.casting[id(namespace)] = namespace

    def refuse(self, reason: str) -> None:
        where = frames.location(frames.caller())
        self.trace.problems.setdefault(self.running[-1], f"{reason} ({where})")

    def _reference(self, value: Any) -> Any:
        if isinstance(value, Live):
            return value.call
        if isinstance(value, Tensor):
            return self.makers.get(value) or self._fetch(value)
        if isinstance(value, torch.device | torch.dtype):
            return self.input_properties.get(value, value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, (Call, *_LITERALS)):
            return value
        if dataclasses.is_dataclass(value):
            return self.add("call_function", type(value), (), vars(value))
        if _has_class(value):
            contents = (dict(value),) if isinstance(value, dict) else value
            contents = (list(value),) if isinstance(value, deque) else contents
            return self.add("call_function", type(value), contents)
        self.refuse(f"hands on a {type(value).__name__}, which a graph cannot hold")
        return None

    def _fetch(self, tensor: Tensor) -> Call:
        name = self.state.get(id(tensor))
        if name is None:
            if tensor in self.made_in_leaf:
                self.trace.leaking.add(self.made_in_leaf[tensor])
            name = self.attributes.get(id(tensor), f"constant{len(self.trace.constants)}")
            self.trace.constants[name] = tensor
        call = self.add("get_attr", name)
        self.bind(tensor, call)
        return call


def _has_class(value: Any) -> bool:
    """Whether this container has a class of its own, which the graph must call to rebuild it."""
    named = hasattr(value, "_fields") or dataclasses.is_dataclass(value)
    return named or type(value) in (OrderedDict, deque)


def _reads_values(call: Call) -> bool:
    numbers = [arg for arg in flatten(call.args, Call) if arg.shape is None]
    return call.target == "item" or any(map(_reads_values, numbers))
