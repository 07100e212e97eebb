"""From a configuration to the networks and the task that it describes."""

import hashlib
import inspect
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from densenas.deploy.latency import sized
from densenas.deploy.onnx_file import require_onnx
from densenas.errors import DenseNASError
from densenas.graph.running import mode, placed_like, quiet_trial, seeded
from densenas.runs import user_code
from densenas.runs.blueprint import Blueprint, described
from densenas.runs.config import Config
from densenas.runs.session import Session
from densenas.runs.start import Start
from densenas.shrinking.rule import Rule
from densenas.space.relaxing.relax import skipped
from densenas.space.wiring import Wiring
from densenas.tasks.base import BaseTask
from densenas.tasks.sr.distillation import ImageDistillation
from densenas.tasks.sr.settings import DataSettings
from densenas.tasks.sr.task import SuperResolution
from densenas.training.devices import pick_device

USUAL_BUDGETS = {"quick": "33%"}
"""What a preset derives to when the user gives neither a budget nor a threshold."""

_LOCATIONS = {"device", "data.train", "data.val", "data.cache", "format"}


class Setup:
    """Each part is made when it is first needed."""

    def __init__(self, config: Config, session: Session, start: Start | None = None) -> None:
        self.config, self.session, self.start = config, session, start
        self.device = pick_device(config.device)
        # An upscaler stays one when the user's own task trains it.
        scale = config.image_scale or (start.model.blueprint.scale if start else None)
        self._bare = Blueprint(space=config.space["name"], options=config.options, scale=scale)

    def but(self, **changes: Any) -> "Setup":
        """With other settings. It keeps the tasks, and so a teacher, unless their own change."""
        other = Setup(self.config.but(**changes), self.session, self.start)
        differ = {key for key, value in changes.items() if value != getattr(self.config, key)}
        if not differ & {"data", "loss", "scale", "task"}:
            other.task, other.retraining_task = self.task, self.retraining_task
        return other

    def check(self) -> None:
        """Refuses what would fail later, before any work starts."""
        network, task = self.wiring.module, self.retraining_task
        if isinstance(task, SuperResolution):
            self.session.note(f"Data: {task.describe()}.")
            for note in task.notes:
                self.session.note(note)
        for name, reason in skipped(network).items():
            self.session.note(f"Not searched: {name}: {reason}")
        batch = placed_like(network, next(task.batches("all", 0)))
        try:
            with mode(network, training=False), torch.no_grad(), quiet_trial():
                task.batch_loss(network, batch)
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise DenseNASError(f"The network does not fit the task's batches: {cause}") from error

    @cached_property
    def task(self) -> BaseTask:
        if self.config.image_scale is None:
            return self._users_task()
        return self._image_task(self.config.data)

    @cached_property
    def retraining_task(self) -> BaseTask:
        data = self.config.data
        if self.config.image_scale is None or data.retrain_patch is None:
            return self.task
        return self._image_task(data.but(patch=data.retrain_patch))

    @property
    def trained_on(self) -> list[str]:
        return self.task.trained_on if isinstance(self.task, SuperResolution) else []

    @property
    def has_teacher(self) -> bool:
        """Whether the task is given the space's network, with `weights` in it."""
        if self.config.image_scale is not None:
            return self.config.task == "distill"
        with seeded(0):
            return _wants_model(user_code.load(self.config.task))

    @cached_property
    def blueprint(self) -> Blueprint:
        if self._bare.scale is None:
            return self._bare.but(inputs=described(self.task.example()))
        return self._bare

    def supernet(self) -> nn.Module:
        """As a search starts from it."""
        return self.blueprint.supernet(self.config.seed, self.config.weights)

    @cached_property
    def wiring(self) -> Wiring:
        """For names and costs."""
        return self.blueprint.wiring(self.supernet())

    @cached_property
    def way_of_deriving(self) -> Rule:
        """The settings of `derive`, checked, and perhaps with neither threshold nor budget."""
        rule = self.config.derive
        if self.config.model is not None:
            raise DenseNASError(
                f"These settings train on from the model {self.config.model}, with no search. "
                "Use 'densenas retrain', or another --run or --config."
            )
        if rule.cost == "latency":
            sized(self.blueprint.example(), rule.input_size)
        if rule.runtime == "onnx":
            require_onnx()
        return rule

    @cached_property
    def rule(self) -> Rule:
        usual_budget = USUAL_BUDGETS.get(self.config.preset)
        rule, notes = self.way_of_deriving.resolved(self.wiring, usual_budget)
        for note in notes:
            self.session.note(note)
        return rule

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the result: the settings, with files known by content and not by place."""
        values = {key: v for key, v in self.config.flat().items() if key not in _LOCATIONS}
        if self.config.weights is not None:
            with self.config.weights.open("rb") as file:
                values["weights"] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        if self.start is not None:
            values["model"] = self.start.digest
        return values | {"data": self.task.fingerprint()}

    def _original(self) -> nn.Module:
        return self._bare.original(self.config.seed, self.config.weights)

    def _image_task(self, data: DataSettings) -> SuperResolution:
        config, progress = self.config, partial(self.session.count, "Reading images")
        if config.task == "sr":
            return SuperResolution(config.scale, data, config.loss, progress=progress)
        if config.weights is None:
            raise DenseNASError("Distillation needs a trained teacher. Add --weights FILE.")
        teacher = self._original()
        return ImageDistillation(teacher, config.scale, data, config.loss, progress=progress)

    def _users_task(self) -> BaseTask:
        # Seeded, so that data which the file draws at random is the same when a run resumes.
        with seeded(0):
            task = user_code.load(self.config.task)
            if callable(task):
                task = task(model=self._original()) if _wants_model(task) else task()
        if not isinstance(task, BaseTask):
            kind = type(task).__name__
            raise DenseNASError(f"{self.config.task} gave a {kind}, not a densenas.Task.")
        return task


def _wants_model(task: Any) -> bool:
    return callable(task) and "model" in inspect.signature(task).parameters
