"""A private copy of the user's model, to run and trace as often as needed."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import first_line
from densenas.graph.copying import copied, require_rebuildable
from densenas.graph.running import devices_of, full_precision, mode, seeded
from densenas.graph.trials import guarded
from densenas.space.relaxing import frames
from densenas.space.relaxing.call_tracker import CallTracker, LiveTexts
from densenas.space.relaxing.calls import Decision, Trace, flatten
from densenas.space.relaxing.example import Example, is_texts
from densenas.space.relaxing.recorder import Recorder
from densenas.space.relaxing.stand_ins import live_casts


class WorkingCopy:
    def __init__(self, original: nn.Module) -> None:
        self.model = _copy(original)
        self.casting: dict[int, dict[str, Any]] = {}

    def trace(self, example: Example, opened: Collection[str], *, training: bool) -> Trace:
        """One run. If it fails, the trace has no calls and says where among its problems."""
        trace = self._trace(example, opened, training)
        if trace.casting.keys() - self.casting.keys():
            self.casting |= trace.casting
            return self.trace(example, opened, training=training)
        return trace

    def _trace(self, example: Example, opened: Collection[str], training: bool) -> Trace:
        trace = Trace(training)
        tracker = CallTracker(self.model, trace)
        example = self._bind_inputs(example, tracker)
        with rehearsal(self.model, training):
            try:
                with (
                    live_casts(self.casting.values()),
                    Recorder(tracker, opened).watching(self.model),
                ):
                    output = self.model(*example.args, **example.kwargs)
                tracker.add("output", "output", (output,))
            except Exception as error:  # The model's own code may raise anything.
                scope = next(path for path in reversed(tracker.running) if path in opened)
                trace.problems = {scope: f"raises {describe(error)}"}
                trace.calls.clear()
        return trace

    def _bind_inputs(self, example: Example, tracker: CallTracker) -> Example:
        example = example.map(lambda tensor: tensor.detach().clone())
        tracker.inputs = example.tensors
        named, bound = example.by_name(self.model), example.bind(self.model)
        calls = [tracker.add("placeholder", name, default) for name, (_, default) in named.items()]
        for call, (name, (value, _)) in zip(calls, named.items(), strict=True):
            tracker.bind(value, call)
            call.where = f"the argument '{name}'"
            if type(value) in (int, float) and name in bound.arguments:
                bound.arguments[name] = tracker.live(value, call)
            elif is_texts(value) and name in bound.arguments:
                bound.arguments[name] = LiveTexts(value, call, tracker)
            elif not flatten(value, Tensor):
                tracker.decide(tracker.live(value, call), Decision.PIN, call.where)
            elif isinstance(value, list | tuple | dict):
                length = tracker.live(len(value), tracker.add("call_function", len, (call,)))
                tracker.decide(length, Decision.PIN, call.where)
        return Example(bound.args, bound.kwargs)


@contextmanager
def rehearsal(model: nn.Module, training: bool) -> Iterator[None]:
    """Within it, `model` is in that mode, draws fixed random numbers and keeps no change."""
    buffers = [
        (m, n, b, b.clone()) for m in model.modules() for n, b in m.named_buffers(recurse=False)
    ]
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        # Rather than no_grad, which would hide where the model itself uses it.
        for parameter in learning:
            parameter.requires_grad_(False)
        with (
            mode(model, training=training),
            seeded(0, *devices_of(model)),
            torch.enable_grad(),
            full_precision(),
            guarded(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)
        for module, name, buffer, before in buffers:
            setattr(module, name, buffer.copy_(before))


def describe(error: Exception) -> str:
    """The error in a line, with the place in the user's code that it came from."""
    where, traceback = "", error.__traceback__
    while traceback:
        if not frames.is_library(traceback.tb_frame):
            where = f" ({frames.location(traceback.tb_frame, traceback.tb_lineno)})"
        traceback = traceback.tb_next
    return first_line(error).rstrip(".") + where


def _copy(original: nn.Module) -> nn.Module:
    require_rebuildable(original)
    model = copied(original)
    for module in model.modules():
        if module._forward_pre_hooks and isinstance(vars(module).get("weight"), Tensor):
            module.register_forward_hook(_forget_history)
    _keep_frozen_modes(model)
    return model


def _forget_history(module: nn.Module, *_: Any) -> None:
    vars(module)["weight"] = vars(module)["weight"].detach()


def _keep_frozen_modes(model: nn.Module) -> None:
    """A model's own `train` may hold layers in eval mode. A graph has lost it, so they must."""
    with rehearsal(model, training=True):
        frozen = [module for module in model.modules() if not module.training]
    for module in frozen:
        vars(module)["train"] = partial(_stay_in_eval, module)


def _stay_in_eval(module: nn.Module, *_: Any, **__: Any) -> nn.Module:
    return nn.Module.train(module, False)
