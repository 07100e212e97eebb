"""The one training loop: schedule, validation, checkpoints and stopping."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError, Diverged, Stopped
from densenas.graph.running import mode, seeded
from densenas.space.channelwise import NORMS
from densenas.tasks.base import BaseTask, Batch, Part, validate
from densenas.training import ranks
from densenas.training.devices import pick_device
from densenas.training.optimizers import restore
from densenas.training.progress import Callback, Progress
from densenas.training.settings import TrainSettings
from densenas.training.stepper import Stepper
from densenas.training.tensor_files import load_checkpoint, save_checkpoint

CHECKPOINT_SECONDS = (2.0, 30.0)
"""Checkpoints take a hundredth of the time, but are no closer or further apart than this."""

GPU_REPORT_STEPS = 50
"""Reading the loss waits for the device, so a GPU's is read only this often."""


@dataclass(frozen=True)
class Outcome:
    """What a search or a retraining returns.

    >>> outcome = Outcome({"loss": 0.5}, steps=100, history=[])
    """

    metrics: dict[str, float]
    """Validation metrics of the weights that the model is left with."""
    steps: int
    history: list[dict[str, Any]]


class Loop:
    """Trains a model in place. A search and a retraining add their own steps and state."""

    stage: ClassVar[str]
    part: ClassVar[Part]

    def __init__(
        self,
        model: nn.Module,
        task: BaseTask,
        settings: TrainSettings,
        seed: int = 0,
        device: str | torch.device = "auto",
    ) -> None:
        ranks.join()
        self.device = pick_device(device)
        self.model, self.task, self.settings = model.to(self.device), task, settings
        self.seed = seed
        self.stepper = Stepper(model, task, settings)
        self.optimizers = list(self.stepper.optimizers)
        self.step, self.end = 0, settings.steps
        self.history: list[dict[str, Any]] = []
        self._loss_sum = torch.zeros((), device=self.device)
        self._streams: dict[Part, Iterator[Batch]] = {}

    def run(
        self,
        callbacks: Sequence[Callback] = (),
        checkpoint: str | PathLike[str] | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Outcome:
        """Trains to the end, from `checkpoint` if that exists. Raises `Stopped` after saving."""
        self._callbacks = callbacks if ranks.rank() == 0 else ()
        self._checkpoint = None if checkpoint is None else Path(checkpoint)
        self._next_save = time.monotonic() + CHECKPOINT_SECONDS[0]
        if self._checkpoint is not None and self._checkpoint.exists():
            self.load_state(load_checkpoint(self._checkpoint))
        ranks.copy_first(list(self.model.state_dict().values()))
        self._report(None if self.history else self._validate())
        with mode(self.model, training=True):
            for norm in filter(_is_frozen_norm, self.model.modules()):
                norm.eval()
            while self.step < self.end:
                if ranks.anyone(should_stop()):
                    self._save()
                    raise Stopped(f"Stopped at step {self.step} of the {self.stage}.")
                self._take_step()
        self._save()
        return Outcome(self.finish(), self.step, self.history)

    def advance(self) -> Tensor:
        """One step's work. Returns the training loss."""
        self.stepper.set_rate(self.rate())
        return self.stepper.step(self.batch(self.part))

    def rate(self) -> float:
        return self.settings.rate(self.step)

    def batch(self, part: Part) -> Batch:
        if part not in self._streams:
            self._streams[part] = self.task.batches_for(self.device, part, self.seed, self.step)
        return next(self._streams[part])

    def validated(self, record: dict[str, Any]) -> None:
        """Called with each new record of the history."""

    def finish(self) -> dict[str, float]:
        """Leaves the model with its final weights, and returns their metrics."""
        return self.history[-1]["metrics"]

    def state(self) -> dict[str, Any]:
        return {
            "settings": self.settings.model_dump() | {"seed": self.seed, "stage": self.stage},
            "subject": self._subject,
            "step": self.step,
            "end": self.end,
            "history": self.history,
            "loss_sum": self._loss_sum,
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.optimizers],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        if state["subject"] != self._subject:
            raise DenseNASError(
                f"{self._checkpoint} is of another network or other data. Use another checkpoint."
            )
        stored = type(self.settings)().model_dump() | state["settings"]  # newer keys had defaults
        for key, value in self.state()["settings"].items():
            if stored[key] != value:
                raise DenseNASError(
                    f"{self._checkpoint} was made with {key} = {stored[key]}, "
                    f"not {value}. Use that, or another checkpoint."
                )
        self.step, self.end, self.history = state["step"], state["end"], state["history"]
        self._loss_sum.copy_(state["loss_sum"])
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            restore(optimizer, saved)

    @cached_property
    def _subject(self) -> list[Any]:
        return [self.task.fingerprint(), [weight.numel() for weight in self.model.parameters()]]

    def _take_step(self) -> None:
        # Dropout draws from a seed of the step's own, so no random state needs storing.
        entropy = np.random.SeedSequence([self.seed, self.step, ranks.rank()])
        with seeded(int(entropy.generate_state(1)[0]), self.device):
            self._loss_sum += self.advance()
        self.step += 1
        if self.settings.validates(self.step) or self.step == self.end:
            self._report(self._validate())
            self._loss_sum.zero_()
        elif self.device.type == "cpu" or self.step % GPU_REPORT_STEPS == 0:
            self._report(None)
        if time.monotonic() > self._next_save:
            self._save()

    def _mean_loss(self) -> float | None:
        earlier = [record["step"] for record in self.history[-2:] if record["step"] < self.step]
        if not earlier:
            return None
        loss = float(self._loss_sum) / (self.step - earlier[-1])
        if not math.isfinite(loss):
            raise self._diverged(f"The loss became {loss}")
        return loss

    def _validate(self) -> dict[str, float]:
        loss = self._mean_loss()
        statistics = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        for buffer, mean in zip(statistics, ranks.mean(statistics), strict=True):
            buffer.copy_(mean)
        try:
            with seeded(self.seed, self.device):
                metrics = validate(self.model, self.task)
        except Diverged:
            raise self._diverged("The model's output stopped being finite") from None
        if math.isnan(metrics[self.task.metric]):
            raise self._diverged(f"The validation {self.task.metric} became nan")
        self.history.append({"step": self.step, "loss": loss, "metrics": metrics})
        self.validated(self.history[-1])
        return metrics

    def _report(self, metrics: dict[str, float] | None) -> None:
        progress = Progress(
            self.stage, self.step, self.end, self._mean_loss(), metrics, self.history
        )
        for callback in self._callbacks:
            callback(progress)

    def _save(self) -> None:
        started = time.monotonic()
        self._mean_loss()
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise self._diverged("The weights stopped being finite")
        if self._checkpoint is not None and ranks.rank() == 0:
            save_checkpoint(self._checkpoint, self.state())
        shortest, longest = CHECKPOINT_SECONDS
        now = time.monotonic()
        self._next_save = now + min(max(100 * (now - started), shortest), longest)

    def _diverged(self, what: str) -> Diverged:
        last_good = "There is no checkpoint from before it."
        if self._checkpoint is not None and self._checkpoint.exists():
            step = load_checkpoint(self._checkpoint)["step"]
            last_good = f"The last good checkpoint is {self._checkpoint}, at step {step}."
        return Diverged(
            f"{what} by step {self.step} of the {self.stage}. Lower {self.stage}.lr "
            f"(now {self.settings.lr:g}), or look for values in the data that are not finite.\n"
            f"{last_good}"
        )


def _is_frozen_norm(module: nn.Module) -> bool:
    return isinstance(module, NORMS) and module.affine and not module.weight.requires_grad
