"""Trains a shrunk network for some steps, at a rate that a few trial steps choose."""

import copy
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import Diverged
from densenas.graph.copying import copied
from densenas.graph.nested import map_tensors
from densenas.graph.paths import path_matcher
from densenas.graph.tape import results_of
from densenas.quality.judge import Judge
from densenas.shrinking.engine import Engine
from densenas.tasks.base import BaseTask, Batch, Part
from densenas.training.progress import Callback, Progress
from densenas.training.retraining import retrain

BATCH = 16
RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
"""Muon's, for a slight cut up to a deep one. Their trials cost about a tenth of the steps."""
TRIAL_SHARE, FEWEST_TRIAL_STEPS, MOST_TRIAL_STEPS = 0.03, 6, 50
LEAST_GAIN = 0.03
"""A smaller fall in the loss of distillation is as likely to be chance."""


@torch.enable_grad()
def recover(
    model: nn.Module,
    task: BaseTask,
    steps: int,
    seed: int,
    device: torch.device,
    callbacks: Sequence[Callback] = (),
    protect: Iterable[str] = (),
) -> bool:
    """Trains `model` in place. If that was no clear gain it is undone, and False is returned.

    Ctrl-C ends the training, and leaves the best weights so far.
    """
    home, protected = next(model.parameters()).device, path_matcher(model, protect, empty=False)
    flags = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    all_frozen = not any(flags.values())  # as after loading for inference
    for name, parameter in model.named_parameters():
        parameter.requires_grad_((flags[name] or all_frozen) and not protected(name))
    settings: dict[str, Any] = {
        "seed": seed,
        "device": device,
        "optimizer": "muon",
        "compile": False,
    }
    untrained, validations = copy.deepcopy(model.state_dict()), []

    def note(progress: Progress) -> None:
        validations.extend([progress.metrics] if progress.metrics else [])

    with ExitStack() as stack:
        if isinstance(task, SelfDistillation):
            stack.enter_context(model.register_forward_pre_hook(_in_eval_mode))
        try:
            settings["lr"] = _rate(model, task, steps, settings)
            watchers = [note, *callbacks]
            retrain(model, task, steps=steps, callbacks=watchers, validations=5, **settings)
        except KeyboardInterrupt:
            warnings.warn("The steps were stopped. The result is the best so far.", stacklevel=2)
    if not (
        has_gained := bool(validations[1:]) and _is_gain(task, validations[0], validations[-1])
    ):
        model.load_state_dict(untrained)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(flags[name])
    model.to(home).zero_grad()
    return has_gained


def _is_gain(task: BaseTask, first: dict[str, float], last: dict[str, float]) -> bool:
    """By the last validation, since the best of several is partly luck."""
    if isinstance(task, SelfDistillation):
        return last["loss"] < (1 - LEAST_GAIN) * first["loss"] and last["drop"] <= first["drop"]
    return task.merit(last) >= task.merit(first) and last.get("loss", 0) <= first.get("loss", 0)


def _in_eval_mode(model: nn.Module, _: Any) -> None:
    """As the teacher is: dropout and the statistics of small batches would only add noise."""
    if model.training:
        model.eval()


def _rate(model: nn.Module, task: BaseTask, steps: int, settings: dict[str, Any]) -> float:
    """Climbs from the middle of `RATES` to the one that does best in a short training."""
    trial = min(max(round(TRIAL_SHARE * steps), FEWEST_TRIAL_STEPS), MOST_TRIAL_STEPS)
    merits: dict[int, float] = {}

    def merit(at: int) -> float:
        if at not in merits and 0 <= at < len(RATES):
            try:
                outcome = retrain(
                    copied(model), task, steps=trial, lr=RATES[at], validations=1, **settings
                )
                last = outcome.history[-1]["metrics"]
                merits[at] = -last["loss"] if "loss" in last else task.merit(last)
            except Diverged:
                merits[at] = -math.inf
        return merits.get(at, -math.inf)

    at = len(RATES) // 2
    for direction in (1, -1):
        while merit(at + direction) > merit(at):
            at += direction
    return RATES[at]


class SelfDistillation(BaseTask):
    """Distillation by the engine's measure, on all the data but the samples that are held out.

    Args:
        teacher: in eval mode. The default is the original.
    """

    metric, higher_is_better, shuffles = "loss", False, True

    def __init__(self, engine: Engine, teacher: nn.Module | None = None) -> None:
        # The loss of a language model copies its logits, which are most of its activations.
        chunks = 0.25 if engine.measure.name == "next-token" else 2
        self._engine, self._size = engine, min(BATCH, math.ceil(chunks * engine.chunk_size))
        self._teacher = engine.runner(teacher or engine.network.model)
        self._judge = engine.judge
        if teacher is not None and engine.judge.loss(self._teacher) > 1e-8:
            kind = engine.measure.name if engine.measure.is_recognised else None
            self._judge = Judge(self._teacher, engine.judge.batches, kind, teacher)

    @property
    def follows_original(self) -> bool:
        return self._judge is self._engine.judge

    def batches(self, part: Part, seed: int, start: int = 0) -> Iterator[Batch]:
        batches = self._engine.calibration.training(self._engine.held_out, self._size, seed)
        for inputs in itertools.islice(batches, start, None):
            with torch.no_grad():
                target = results_of(self._teacher(inputs))
            yield map_tensors(Tensor.clone, inputs), target

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        return batch[0]

    def loss(self, output: Any, batch: Batch) -> Tensor:
        return self._judge.measure.loss(output, batch[1], batch[0])

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        fidelity = self._judge(self._engine.runner(model))
        return {"loss": fidelity.loss, "drop": fidelity.drop}

    def example(self) -> tuple[Any, ...]:
        return self._engine.fitted[0]

    def fingerprint(self) -> str:
        raise NotImplementedError("Fine-tuning keeps no checkpoint.")
