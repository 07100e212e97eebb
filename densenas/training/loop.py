"""The one training loop: schedule, validation, checkpoints and stopping."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError, Diverged, Stopped
from densenas.graph.running import mode, seeded
from densenas.tasks.base import BaseTask, Batch, Part, not_finite
from densenas.training import ranks
from densenas.training.devices import pick_device
from densenas.training.hyperparameters import TrainSettings
from densenas.training.optimizers import restore
from densenas.training.progress import Callback, Progress
from densenas.training.resuming import Scorer, other_setup, other_work, structure
from densenas.training.stepper import Stepper
from densenas.training.tensor_files import load_checkpoint, save_checkpoint
from densenas.training.weight_signature import Summary, seed_from, summary

CHECKPOINT_SECONDS = (2.0, 30.0)
"""Checkpoints take a hundredth of the time, but are no closer or further apart than this."""

GPU_REPORT_STEPS = 50
"""Reading the loss waits for the device, so a GPU's is read only this often."""

_FAR = 1_000_000_007
"""Keeps the seeds of later trainings apart from those that users give."""


@dataclass(frozen=True)
class Outcome:
    """What a search or a retraining returns.

    >>> outcome = Outcome({"loss": 0.5}, steps=100, history=[])
    """

    metrics: dict[str, float]
    """Validation metrics of the weights that the model is left with."""
    steps: int
    history: list[dict[str, Any]]


@dataclass(frozen=True)
class _Visit:
    """A model's last training: the batches that it drew, and its weights before and after."""

    batches: range
    before: Summary
    after: Summary


_visits: WeakKeyDictionary[nn.Module, _Visit] = WeakKeyDictionary()


class Loop:
    """Trains a model in place. A search and a retraining add their own steps and state."""

    stage: ClassVar[str]
    part: ClassVar[Part]
    keeps_best = False
    """Whether a training that ends well leaves the best weights, and not the last."""

    def __init__(
        self,
        model: nn.Module,
        task: BaseTask,
        settings: TrainSettings,
        seed: int | None = 0,
        device: str | torch.device = "auto",
    ) -> None:
        ranks.join()
        self.device = pick_device(device)
        self.model, self.task, self.settings = model.to(self.device), task, settings
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with mode(model, training=False), torch.no_grad():
                task.output(model, next(task.batches("all", 0)))
        ranks.copy_first(list(model.state_dict().values()))
        self._start = summary(model)
        self._asked_seed = seed
        self.seed = seed_from(self._start) if seed is None else seed
        self._skipped = 0
        """How many batches the model's earlier trainings drew."""
        if last := _visits.get(model):
            was_reset = self._start == last.before != last.after
            self._skipped = last.batches.start if was_reset else last.batches.stop
        self._scorer = Scorer(model, task, self.device)
        try:
            self.stepper = Stepper(model, task, settings)
        except BaseException:
            self._scorer.master.narrow()
            raise
        self.optimizers = list(self.stepper.optimizers)
        self.step, self.end = 0, settings.steps
        self.history: list[dict[str, Any]] = []
        self._best: dict[str, Any] | None = None
        self._loss_sum = torch.zeros((), device=self.device)
        self._streams: dict[Part, Iterator[Batch]] = {}

    def run(
        self,
        callbacks: Sequence[Callback] = (),
        checkpoint: str | PathLike[str] | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Outcome:
        """Trains to the end, from `checkpoint` if that exists. Raises `Stopped` after saving.

        Whatever is raised, the model is left with the best weights that it has had.
        """
        self._callbacks = callbacks if ranks.rank() == 0 else ()
        self._checkpoint = None if checkpoint is None else Path(checkpoint)
        self._next_save = time.monotonic() + CHECKPOINT_SECONDS[0]
        try:
            resumes = self._checkpoint is not None and self._checkpoint.exists()
            if self._checkpoint and resumes:
                self._resume(load_checkpoint(self._checkpoint))
            self._train(should_stop)
            if self.keeps_best:
                self._load_best()
            record = self._best if self.keeps_best and self._best else self.history[-1]
            return Outcome(
                self._scorer.metrics() if resumes else record["metrics"], self.step, self.history
            )
        except BaseException:
            self._load_best()
            raise
        finally:
            self._streams.clear()
            self.model.zero_grad()
            self._scorer.master.narrow()
            drawn = range(self._skipped, self._skipped + self.step)
            if self.history:
                _visits[self.model] = _Visit(drawn, self._start, summary(self.model))

    def advance(self) -> Tensor:
        """One step's work. Returns the training loss."""
        self.stepper.set_rate(self.rate())
        return self.stepper.step(self.batch(self.part))

    def rate(self) -> float:
        return self.settings.rate(self.step)

    def batch(self, part: Part) -> Batch:
        if part not in self._streams:
            self._streams[part] = self.task.batches_for(self.device, part, *self._place(self.step))
        return next(self._streams[part])

    def validated(self, record: dict[str, Any]) -> None:
        """Called with each new record of the history."""

    def choices(self) -> dict[str, Any]:
        """What, besides the network and the data, a checkpoint must share with this training."""
        deciding = f"{'most' if self.task.higher_is_better else 'least'} {self.task.metric}"
        return self.settings.model_dump() | {
            "seed": self.seed,
            "stage": self.stage,
            "goal": deciding,
        }

    def state(self) -> dict[str, Any]:
        return {
            "settings": self.choices(),
            "subject": [self._fingerprint, [weight.numel() for weight in self.model.parameters()]],
            "moments": self._moments,
            "structure": structure(self.model),
            "start": self._start,
            "skipped": self._skipped,
            "step": self.step,
            "end": self.end,
            "history": self.history,
            "loss_sum": self._loss_sum,
            "model": self.model.state_dict(),
            "best": self._best,
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.optimizers],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.step, self.end, self.history = state["step"], state["end"], state["history"]
        self.seed, self._skipped = state["settings"]["seed"], state.get("skipped", 0)
        self._start = state.get("start", self._start)
        self._loss_sum.copy_(state["loss_sum"])
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            restore(optimizer, saved)

    @cached_property
    def _fingerprint(self) -> str:
        return self.task.fingerprint()

    @cached_property
    def _moments(self) -> list[list[float]]:
        return self.task.input_moments()

    def _resume(self, state: dict[str, Any]) -> None:
        """Takes `state` over, or raises with the model as it was."""
        ours, defaults = self.state(), type(self.settings)().model_dump()
        if self._asked_seed is None:
            ours["settings"]["seed"] = state["settings"]["seed"]
        best = state.get("best") or {"model": state["model"]}  # a search of format 1 kept none
        last = _visits.get(self.model)  # its best weights may be newer than the checkpoint
        start = last.before if last and last.after == self._start else self._start
        if cause := other_setup(state, ours, defaults) or other_work(
            state, best, start, self._scorer
        ):
            raise DenseNASError(f"{self._checkpoint} {cause}. Use another checkpoint.")
        self.load_state(state)
        self.model.load_state_dict(best["model"])
        self._keep_if_best(self._scorer.metrics())  # anew, since a metric may have been mended
        self.model.load_state_dict(state["model"])

    def _place(self, step: int) -> tuple[int, int]:
        """The seed and the number of a step's batch, past those of earlier trainings."""
        if self.task.shuffles:
            return self.seed + _FAR * self._skipped, step
        return self.seed, self._skipped + step

    def _train(self, should_stop: Callable[[], bool]) -> None:
        self._report(None if self.history else self._validate())
        with mode(self.model, training=True):
            _freeze_statistics(self.model)
            while self.step < self.end:
                if ranks.anyone(should_stop()):
                    self._save()
                    raise Stopped(f"Stopped at step {self.step} of the {self.stage}.")
                self._take_step()
        self._save()

    def _take_step(self) -> None:
        # Dropout draws from a seed of the step's own, so no random state needs storing.
        entropy = np.random.SeedSequence([self.seed, self._skipped + self.step, ranks.rank()])
        with seeded(int(entropy.generate_state(1)[0]), self.device):
            self._loss_sum += self.advance()
        self.step += 1
        if self.settings.validates(self.step) or self.step == self.end:
            metrics = self._validate()
            self._loss_sum.zero_()
            self._report(metrics)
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
        self._check_weights()
        try:
            metrics = self._scorer.metrics()
        except Diverged:
            raise self._diverged("The model's output stopped being finite") from None
        for name in (self.task.metric, "loss"):  # an accuracy stays finite on NaN outputs
            if math.isnan(metrics.get(name, 0)):
                raise self._diverged(f"The validation {name} became nan", validating=True)
        self.history.append({"step": self.step, "loss": loss, "metrics": metrics})
        self.validated(self.history[-1])
        self._keep_if_best(metrics)
        return metrics

    def _keep_if_best(self, metrics: dict[str, float]) -> None:
        if self._best and self.task.merit(metrics) < self.task.merit(self._best["metrics"]):
            return
        best: dict[str, Any] = {"metrics": metrics, "model": copy.deepcopy(self.model.state_dict())}
        if self._checkpoint is not None:
            best |= {"loss": self._scorer.telling_loss(metrics), "device": self.device.type}
        self._best = best

    def _load_best(self) -> None:
        if self._best is not None:
            self.model.load_state_dict(self._best["model"])

    def _report(self, metrics: dict[str, float] | None) -> None:
        loss = self.history[-1]["loss"] if metrics else self._mean_loss()
        for callback in self._callbacks:
            callback(Progress(self.stage, self.step, self.end, loss, metrics, self.history))

    def _check_weights(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.stepper.weights.values()):
            raise self._diverged("The weights stopped being finite")

    def _save(self) -> None:
        started = time.monotonic()
        self._mean_loss()
        self._check_weights()
        if self._checkpoint is not None and ranks.rank() == 0:
            save_checkpoint(self._checkpoint, self.state())
        shortest, longest = CHECKPOINT_SECONDS
        now = time.monotonic()
        self._next_save = now + min(max(100 * (now - started), shortest), longest)

    def _diverged(self, what: str, *, validating: bool = False) -> Diverged:
        advice = f"Lower {self.stage}.lr (now {self.settings.lr:g})."
        if place := next(filter(None, self._bad_values(validating)), None):
            advice = f"The data is not finite: {place}. Mend or drop that sample."
        last_good = "There is no checkpoint from before it."
        if self._checkpoint is not None and self._checkpoint.exists():
            step = load_checkpoint(self._checkpoint)["step"]
            last_good = f"The last good checkpoint is {self._checkpoint}, at step {step}."
        return Diverged(f"{what} by step {self.step} of the {self.stage}. {advice}\n{last_good}")

    def _bad_values(self, validating: bool) -> Iterator[str | None]:
        """Reads again the batches since the loss was last seen to be finite."""
        first = max(0, self.step - (2 if self.device.type == "cpu" else GPU_REPORT_STEPS + 1))
        for part in self._streams:
            batches = self.task.batches(part, *self._place(first))
            for step, batch in zip(range(first, self.step), batches, strict=False):
                yield (place := not_finite(batch)) and f"the batch of step {step + 1} has {place}"
        for number, batch in enumerate(self.task.validation_batches() if validating else (), 1):
            yield (place := not_finite(batch)) and f"validation batch {number} has {place}"


def _freeze_statistics(model: nn.Module) -> None:
    """Running statistics stay as they are in each module whose weights are all frozen."""
    for module in model.modules():
        weights = list(module.parameters())
        if weights and not any(weight.requires_grad for weight in weights):
            for part in module.modules():
                if any(True for _ in part.buffers(recurse=False)):
                    part.training = False
