"""Watches a model run on real tensors. Opened modules are traced through; the rest are leaves."""

import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from densenas.space.relaxing import frames
from densenas.space.relaxing.call_tracker import CallTracker, Live, plain
from densenas.space.relaxing.calls import Call, Decision, flatten, map_nested
from densenas.space.relaxing.stand_ins import LiveShape

CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)

_VALUE_READS = (
    *("__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__"),
    *("numpy", "tolist", "equal", "allclose", "is_nonzero"),
)
_REFLECTED = {"__rsub__": operator.sub, "__rdiv__": operator.truediv, "__rpow__": operator.pow}


def _as_node(func: Any, args: tuple) -> tuple[str, Any, tuple]:
    """The op, target and arguments that `torch.fx` would give this call."""
    name = func.__name__
    if not any(getattr(Tensor, each, None) is func for each in (name, f"__{name}__")):
        return "call_function", func, args
    if name.startswith("__") and hasattr(operator, name):
        return "call_function", getattr(operator, name), args
    if name in _REFLECTED:
        return "call_function", _REFLECTED[name], args[::-1]
    return "call_method", name, args


class Recorder(TorchFunctionMode):
    def __init__(self, tracker: CallTracker, opened: Collection[str]) -> None:
        super().__init__()
        self.tracker, self.opened = tracker, opened
        self.leaf: str | None = None
        """The leaf that is running, if one is."""
        self._leaf_depth = 0
        self._finish_leaf: Callable[[Any], Any] = lambda result: result
        self._busy = False
        self._unranked = {id(tensor) for tensor in tracker.inputs}

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module in list(model.named_modules())[1:]:
                enter = partial(self._enter, path)
                stack.enter_context(
                    module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    def _enter(self, path: str, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        starts_leaf = self.leaf is None and path not in self.opened
        if starts_leaf:
            with self.unwatched():
                inplace = getattr(module, "inplace", False) is True
                self._finish_leaf = self._start("call_module", path, args, kwargs, inplace)
            self.leaf, self._leaf_depth = path, len(self.tracker.running)
        self.tracker.running.append(path)
        return (plain(args), plain(kwargs)) if starts_leaf else None

    def _leave(self, module: nn.Module, args: tuple, result: Any) -> Any:
        self.tracker.running.pop()
        if self.leaf is None or len(self.tracker.running) > self._leaf_depth:
            return None
        self.leaf = None
        with self.unwatched():
            return self._finish_leaf(result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._busy:
            return func(*args, **kwargs)
        result = (self._record if self.leaf is None else self._note)(func, args, kwargs)
        if flatten(result, Tensor):
            used = {id(tensor) for tensor in flatten((args, kwargs), Tensor)}
            self.tracker.trace.uses.update(used & self.tracker.state.keys())
        return result

    def _note(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if func in CONCATENATIONS:
            self.tracker.trace.concatenating.add(self.tracker.running[-1])
        result = func(*plain(args), **plain(kwargs))
        for tensor in flatten(result, Tensor):
            self.tracker.made_in_leaf[tensor] = self.leaf
        return result

    def _record(self, func: Any, args: tuple, kwargs: dict) -> Any:
        tracker, name = self.tracker, func.__name__
        tracker.forget_pins_here()
        if name == "__get__":
            return self._property(args[0], func.__self__.__name__)
        if name in ("size", "dim", "numel", "nelement", "__len__", "item"):
            return self._number(name, *args, **kwargs)
        if name in _VALUE_READS and not frames.only_checks(frames.caller()):
            tracker.refuse("depends in Python on a tensor's values")
        if name == "__set__":
            tracker.refuse(f"sets a tensor's '{func.__self__.__name__}'")
        finish = self._start(*_as_node(func, args), kwargs, kwargs.get("inplace") is True)
        result = finish(func(*plain(args), **plain(kwargs)))
        if not flatten(result, Tensor) and not tracker.trace.calls[-1].writes:
            tracker.trace.calls.pop()
        return result

    def _start(self, op: str, target: Any, args: tuple, kwargs: dict, inplace: bool) -> Callable:
        """Writes a call down, and returns the function to pass its result through."""
        tracker = self.tracker
        call = tracker.add(op, target, args, kwargs)
        inputs = flatten((args, kwargs), Tensor)
        versions = [tensor._version for tensor in inputs]

        def finish(result: Any) -> Any:
            changed = [t for t, old in zip(inputs, versions, strict=True) if t._version != old]
            changed += inputs[:1] if inplace else []
            call.writes = tracker.memory(changed)
            if op == "call_module" and any(tensor is not result for tensor in changed):
                tracker.trace.leaking.add(target)
            # What merely passes through here, like dropout in eval mode, may not do so always.
            unchanged = {id(t) for t in inputs} - {id(t) for t in changed}
            if any(id(tensor) in unchanged for tensor in flatten(result, Tensor)):
                result = map_nested(lambda t: t.detach() if id(t) in unchanged else t, result)
            tracker.bind(result, call)
            if not torch.is_grad_enabled():
                self._detach(result)
            return self._live_numbers(result, call) if op == "call_module" else result

        return finish

    def _live_numbers(self, result: Any, call: Call) -> Any:
        """Leaves return sizes too, as in `x, (height, width) = self.pad(x)`."""
        if type(result) in (int, float):
            return Live(result, call, self.tracker)
        if type(result) not in (tuple, list, torch.Size) or not flatten(result, int | float):
            return result
        parts = [self.tracker.part(call, index) for index in range(len(result))]
        items = map(self._live_numbers, result, parts)
        return LiveShape(items) if type(result) is torch.Size else type(result)(items)

    def _detach(self, result: Any) -> None:
        if frames.within("torch.utils.checkpoint"):
            return
        if frames.within("torch.autograd.function"):
            self.tracker.refuse("calls an autograd Function outside a module of its own")
        for tensor in flatten(result, Tensor):
            self.tracker.bind(tensor, self.tracker.add("call_method", "detach", (tensor,)))

    def _property(self, tensor: Tensor, name: str) -> Any:
        value = getattr(tensor, name)
        if name in ("shape", "ndim"):
            return self._number("size" if name == "shape" else "dim", tensor)
        if name in ("device", "dtype"):
            self.tracker.follow_input(name, value)
        if isinstance(value, Tensor):
            self.tracker.bind(value, self.tracker.add("call_function", getattr, (tensor, name)))
        return value

    def _number(self, name: str, input: Tensor, dim: Any = None) -> Any:
        tracker = self.tracker

        def read(method: str, *args: Any) -> Live:
            value = getattr(input, method)(*plain(args))
            return tracker.live(value, "call_method", method, input, *args)

        if name != "item" and id(input) in tracker.state:
            return getattr(input, name)(*([] if dim is None else [plain(dim)]))
        if name == "dim" or (name == "size" and dim is None):
            # Ranks are frozen, and the input's settles all others.
            if id(input) in self._unranked:
                self._unranked.remove(id(input))
                tracker.decide(read("dim"), Decision.PIN)
            axes = range(input.ndim)
            return input.ndim if name == "dim" else LiveShape(read("size", axis) for axis in axes)
        if name == "__len__":
            tracker.note_cast()
            return read("size", 0).__index__()
        return read(name) if dim is None else read(name, dim)
