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

from densenas.graph.nested import map_tensors
from densenas.graph.paths import path_matcher
from densenas.graph.tape import results_of
from densenas.quality.judge import Judge
from densenas.shrinking.engine import Engine
from densenas.tasks.base import BaseTask, Batch, Part
from densenas.training.hyperparameters import TrainSettings
from densenas.training.progress import Callback, Progress
from densenas.training.rate_search import best_rate
from densenas.training.retraining import Retraining

BATCH = 16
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
    settings = TrainSettings(steps=steps, optimizer="muon", validations=5, compile=False)
    untrained, validations = copy.deepcopy(model.state_dict()), []

    def note(progress: Progress) -> None:
        validations.extend([progress.metrics] if progress.metrics else [])

    with ExitStack() as stack:
        if isinstance(task, SelfDistillation):
            stack.enter_context(model.register_forward_pre_hook(_in_eval_mode))
        try:
            settings = settings.but(lr=best_rate(model, task, settings, seed, device))
            Retraining(model, task, settings, seed, device).run([note, *callbacks])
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


class SelfDistillation(BaseTask):
    """Distillation by the engine's measure, on all the data but the samples that are held out.

    Args:
        teacher: in eval mode. The default is the original.
    """

    metric, higher_is_better, shuffles = "loss", False, True

    def __init__(self, engine: Engine, teacher: nn.Module | None = None) -> None:
        # The loss of a language model copies its logits, which are most of its activations.
        chunks = 0.25 if engine.measure.measures[0].answers_each_token else 2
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
