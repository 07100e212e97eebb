"""Writes calls down, and knows which of them made each tensor."""

import dataclasses
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from densenas.space.relaxing import frames
from densenas.space.relaxing.live import Live, plain
from densenas.space.relaxing.trace import Call, Decision, Trace, flatten, map_nested

_LITERALS = (
    *(bool, int, float, complex, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Tape:
    def __init__(self, model: nn.Module, trace: Trace) -> None:
        self.trace = trace
        self.running = [""]
        """The paths of the modules that are running, outermost first."""
        state = [*model.named_parameters(), *model.named_buffers()]
        self.state = {id(tensor): name for name, tensor in state}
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

    def live(self, value: Any, call: Call) -> Live:
        return Live(value, call, self)

    def compute(self, function: Callable, *args: Any) -> Live:
        """Arithmetic on live numbers."""
        return self.live(function(*plain(args)), self.add("call_function", function, args))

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
        if type(value) is Live:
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
    return named or type(value) is OrderedDict


def _reads_values(call: Call) -> bool:
    numbers = [arg for arg in flatten(call.args, Call) if arg.shape is None]
    return call.target == "item" or any(map(_reads_values, numbers))
