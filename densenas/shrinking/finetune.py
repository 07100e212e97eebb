"""Trains a shrunk network for some steps, at a rate that a few trial steps choose."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import Diverged
from densenas.graph.copying import copied
from densenas.graph.nested import map_tensors
from densenas.graph.paths import path_matcher
from densenas.shrinking.engine import Engine
from densenas.shrinking.fidelity import Outputs, outputs_of
from densenas.tasks.base import BaseTask, Batch, Part
from densenas.training.progress import Callback
from densenas.training.retraining import retrain

BATCH = 16
RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
TRIAL_SHARE, FEWEST_TRIAL_STEPS, MOST_TRIAL_STEPS = 0.03, 6, 50
TEACHER_BYTES = 2**30
"""The original's outputs are kept for later epochs, up to this much."""


@torch.enable_grad()
def recover(
    model: nn.Module,
    task: BaseTask,
    steps: int,
    seed: int,
    device: torch.device,
    callbacks: Sequence[Callback] = (),
    protect: Iterable[str] = (),
) -> None:
    """Trains `model` in place, and leaves it with the weights that validated best."""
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
    with ExitStack() as stack:
        if isinstance(task, Imitation):
            stack.enter_context(model.register_forward_pre_hook(_in_eval_mode))
        settings["lr"] = _rate(model, task, steps, settings)
        retrain(model, task, steps=steps, callbacks=callbacks, validations=5, **settings)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(flags[name])
    model.to(home).zero_grad()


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


class Imitation(BaseTask):
    """Match the original by the engine's yardstick, on all samples but those that it holds out."""

    metric, higher_is_better, shuffles = "loss", False, True

    def __init__(self, engine: Engine, steps: int) -> None:
        calibration, size = engine.calibration, min(BATCH, 2 * engine.chunk_size)
        self._engine = engine
        self._batches = calibration.divided([*engine.fitted, *calibration.read(steps * size)], size)
        self._kept: dict[int, Outputs] = {}
        self._bytes = 0

    def batches(self, part: Part, seed: int, start: int = 0) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(seed % 2**63)
        epochs = (
            torch.randperm(len(self._batches), generator=generator).tolist()
            for _ in itertools.count()
        )
        for at in itertools.islice(itertools.chain.from_iterable(epochs), start, None):
            yield map_tensors(Tensor.clone, self._batches[at]), self._teacher(at)

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        return batch[0]

    def loss(self, output: Any, batch: Batch) -> Tensor:
        return self._engine.judge.yardstick.loss(outputs_of(output), batch[1], batch[0])

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        loss, fidelity = self._engine.judge(self._engine.runner(model))
        return {"loss": loss, "error": fidelity.error}

    def example(self) -> tuple[Any, ...]:
        return self._batches[0]

    def fingerprint(self) -> str:
        raise NotImplementedError("A recovery keeps no checkpoint.")

    @torch.no_grad()
    def _teacher(self, at: int) -> Outputs:
        if at in self._kept:
            return self._kept[at]
        outputs = outputs_of(self._engine.runner(self._engine.network.model)(self._batches[at]))
        self._bytes += sum(x.nbytes for x in outputs.values())
        if self._bytes <= TEACHER_BYTES:
            self._kept[at] = outputs
        return outputs
