"""A private copy of the user's model, to run and trace as often as needed."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from warnings import catch_warnings

import torch
from torch import Tensor, nn

from densenas.graph.copying import copied, require_rebuildable
from densenas.graph.running import devices_of, full_precision, mode, seeded
from densenas.graph.tape import buffers_restored
from densenas.graph.trials import guarded
from densenas.space.relaxing.call_tracker import CallTracker, Live, LiveTexts
from densenas.space.relaxing.calls import Decision, Trace, flatten
from densenas.space.relaxing.example import Example, is_texts
from densenas.space.relaxing.frames import describe
from densenas.space.relaxing.recorder import Recorder
from densenas.space.relaxing.stand_ins import live_casts


class WorkingCopy:
    def __init__(self, original: nn.Module) -> None:
        require_rebuildable(original)
        self.model = copied(original)
        for module in self.model.modules():
            if module._forward_pre_hooks and isinstance(vars(module).get("weight"), Tensor):
                module.register_forward_hook(_forget_history)
        _keep_frozen_modes(self.model)
        self.casting: dict[int, dict[str, Any]] = {}

    def trace(self, example: Example, opened: Collection[str], *, training: bool) -> Trace:
        """One run. If it fails, the trace has no calls and says where among its problems."""
        trace = Trace(training)
        tracker = CallTracker(self.model, trace)
        inputs = self._bind_inputs(example.cloned(), tracker)
        watching = Recorder(tracker, opened).watching(self.model)
        with rehearsal(self.model, training):
            try:
                with live_casts(self.casting.values()), watching:
                    output = self.model(*inputs.args, **inputs.kwargs)
                tracker.add("output", "output", (output,))
            except Exception as error:  # The model's own code may raise anything.
                scope = next(path for path in reversed(tracker.running) if path in opened)
                trace.problems = {scope: f"raises {describe(error)}"}
                trace.calls.clear()
        if trace.casting.keys() - self.casting.keys():
            self.casting |= trace.casting
            return self.trace(example, opened, training=training)
        return trace

    def _bind_inputs(self, example: Example, tracker: CallTracker) -> Example:
        tracker.inputs = example.tensors
        named, bound = example.by_name(self.model), example.bind(self.model)
        calls = [tracker.add("placeholder", name, default) for name, (_, default) in named.items()]
        for call, (name, (value, _)) in zip(calls, named.items(), strict=True):
            tracker.bind(value, call)
            call.where = f"the argument '{name}'"
            if type(value) in (int, float) and name in bound.arguments:
                bound.arguments[name] = Live(value, call, tracker)
            elif is_texts(value) and name in bound.arguments:
                bound.arguments[name] = LiveTexts(value, call, tracker)
            elif not flatten(value, Tensor):
                tracker.decide(Live(value, call, tracker), Decision.PIN, call.where)
            elif isinstance(value, list | tuple | dict):
                length = tracker.live(len(value), "call_function", len, call)
                tracker.decide(length, Decision.PIN, call.where)
        return Example(bound.args, bound.kwargs)


@contextmanager
def rehearsal(model: nn.Module, training: bool) -> Iterator[None]:
    """Within it, `model` is in that mode, draws fixed random numbers and keeps no change."""
    with ExitStack() as stack:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                stack.callback(setattr, module, name, buffer)  # a forward may assign another
        # Rather than no_grad, which would hide where the model itself uses it.
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        stack.enter_context(buffers_restored(model))
        stack.enter_context(mode(model, training=training))
        stack.enter_context(seeded(0, *devices_of(model)))
        with torch.enable_grad(), full_precision(), guarded(), catch_warnings(action="ignore"):
            yield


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
