"""A run: the networks and the task that a configuration describes, and the folder for its work."""

import copy
import math
import platform
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from filelock import FileLock, Timeout
from torch import nn

from densenas.deploy.latency import sized
from densenas.deploy.onnx_graph import require_onnx
from densenas.digests import file_digest
from densenas.errors import DenseNASError, first_line, is_out_of_memory
from densenas.files import remove_partial_files, write_text
from densenas.graph.running import mode, quiet_trial, seeded
from densenas.runs import folder, user_code
from densenas.runs.configuration.config import Config, as_yaml
from densenas.runs.configuration.overrides import group
from densenas.runs.model_files.blueprint import Blueprint
from densenas.runs.model_files.model_file import ModelFile
from densenas.runs.results import DerivationResult, TrainingResult
from densenas.runs.session import OUT_OF_TIME_FILE, Session
from densenas.shrinking.config import Rule
from densenas.shrinking.pipeline import Shrinker
from densenas.space.junction import searched_junctions
from densenas.space.relaxing.relax import skipped
from densenas.space.wiring import Wiring
from densenas.stored import write_json
from densenas.tasks.base import BaseTask, validate
from densenas.tasks.value_range import UNIT
from densenas.training.devices import pick_device
from densenas.training.resuming import Scorer, repeats

Result = TypeVar("Result", TrainingResult, DerivationResult)

USUAL_BUDGETS = {"quick": "33%"}
"""What a preset derives to when the user gives neither a budget nor a threshold."""


class Start(NamedTuple):
    model: ModelFile
    digest: str


class Run:
    """Each part is made when first needed. `start` is the model that `config.model` names."""

    path = Path()
    """Set by `opened`."""

    def __init__(self, config: Config, session: Session, start: Start | None = None) -> None:
        self.config, self.plugin, self.session, self.start = config, config.plugin, session, start
        self.device = pick_device(config.device)

    def but(self, **changes: Any) -> "Run":
        """In the same folder. It keeps the tasks, and so a teacher, unless those change."""
        other = Run(self.config.but(**changes), self.session, self.start)
        other.path = self.path
        if other.plugin == self.plugin:
            other.task, other.retraining_task = self.task, self.retraining_task
            other._fingerprint = self._fingerprint
        return other

    @cached_property
    def task(self) -> BaseTask:
        is_taught = self.plugin.perfect_score is not None
        if is_taught and self.config.weights is None and self.start is None:
            raise DenseNASError("Distillation needs a trained teacher. Add --weights FILE.")
        self.session.against = " against the teacher" if is_taught else ""
        with seeded(0, self.device):  # so that a task draws the same data when a run resumes
            return self.plugin.build(self._original, self.session.count)

    @cached_property
    def retraining_task(self) -> BaseTask:
        values, keys = self.config.located(), self.plugin.retraining_keys
        new = {key: values[other] for key, other in keys.items() if values[other] is not None}
        return Run(Config.of(values | new), self.session, self.start).task if new else self.task

    @cached_property
    def blueprint(self) -> Blueprint:
        bare = self._bare
        if inherited := self.plugin.inherited(self.config.flat()):
            bare = bare.but(data_settings=inherited)
        if examples := self.plugin.examples():
            return bare.taking(*examples)
        if bare.cost_inputs:
            return bare
        return bare.taking(self.task.example(), relaxed=not self.is_plain)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the network goes to its budget as it is, with no junctions and no `relax`."""
        if self.start or self.config.search.steps or self.config.derive.threshold is not None:
            return bool(self.start)
        return not searched_junctions(self._original())

    def supernet(self) -> nn.Module:
        """As a search starts from it."""
        return self.blueprint.supernet(self.config.seed, self.config.weights)

    @cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.supernet())

    def given(self) -> nn.Module:
        """The network that the run starts from."""
        if self.start:
            return self.start.model.network
        return self._original() if self.is_plain else self.wiring.module

    @property
    def has_weights(self) -> bool:
        """Whether there is a supernet to derive from: a finished search, or no need of one."""
        return not self.config.search.steps or bool(self.finished(TrainingResult, "search"))

    def source(self, *, needs_supernet: bool = False) -> tuple[nn.Module, Collection[str]]:
        """The trained network that is derived from, and the hashes of its training samples."""
        if not self.has_weights:
            raise DenseNASError(
                f"{self.path} has no finished search. Run: densenas search --run {self.path}"
            )
        if self.config.search.steps:
            return self.blueprint.searched_supernet(self.path / folder.SUPERNET)
        trained_on = {*self.task.trained_on, *(self.start.model.trained_on if self.start else ())}
        return self.wiring.module if needs_supernet else self.given(), trained_on

    def shrinker(self, network: nn.Module) -> Shrinker:
        callbacks = [self.session.progress]
        return Shrinker(network, self.task, self.config.seed, self.device, callbacks)

    @cached_property
    def rule(self) -> Rule:
        """The settings of `derive`, with the threshold or budget that they come to."""
        usual_budget = USUAL_BUDGETS.get(self.config.preset)
        asked = self.checked_rule()
        rule, notes = asked.resolved(None if self.is_plain else self.wiring, usual_budget)
        self.session.note(*notes)
        return rule

    def checked_rule(self) -> Rule:
        rule = self.config.derive
        if self.start and self.config.weights:
            raise DenseNASError("The model brings its own weights. Drop --weights.")
        if self.config.model is not None and (self.config.search.steps or not self.start):
            raise DenseNASError(
                f"These settings train on from the model {self.config.model}, with no search. "
                "Use 'densenas retrain', or another --run or --config."
            )
        if rule.cost == "latency":
            sized(self.blueprint.example(), rule.input_size)
        if rule.runtime == "onnx":
            require_onnx()
        return rule

    def baselines(self) -> dict[str, dict[str, float]]:
        """Their validation metrics, unless those would be against a teacher."""
        networks = self.plugin.baselines() if self.plugin.perfect_score is None else {}
        return {name: validate(network, self.task) for name, network in networks.items()}

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the result: the settings, with files known by content and not by place."""
        places = {"device", "format", *self.plugin.locations}
        values = {key: value for key, value in self.config.flat().items() if key not in places}
        values["weights"] = self.config.weights and file_digest(self.config.weights)[:16]
        values["model"] = self.start and self.start.digest
        values["range"] = self._bare.value_range and list(self._bare.value_range)
        return values | {"data": self._fingerprint}

    def check(self) -> None:
        """Refuses what would fail later, before any work starts."""
        network, task = self.given(), self.retraining_task
        unsearched = [f"Not searched: {name}: {why}" for name, why in skipped(network).items()]
        self.session.note(task.describe() and f"Data: {task.describe()}.", *task.notes, *unsearched)
        if self.start and self.blueprint.task_options != self.start.model.blueprint.task_options:
            network = self.blueprint.original()
        batch = next(task.batches("all", 0))
        try:
            with mode(network, training=False), torch.no_grad(), quiet_trial():
                task.batch_loss(network, batch)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = first_line(error)
            raise DenseNASError(f"The network does not fit the task's batches: {cause}") from error

    def check_for_search(self) -> Rule:
        """`check`, and that the rule can be met once the search is over."""
        rule = self.rule
        self.check()
        Shrinker(self.given(), self.task, device=self.device).refuse_impossible(rule.but(samples=8))
        return rule

    def refuse_changes(self, path: Path | None, changeable: tuple[str, ...]) -> None:
        """`changeable` are the keys and groups in which a command may differ from its run."""
        before = folder.stored(path, "identity") or self.identity
        changes = folder.changes(before, self.identity, self.config.defaults())
        if forbidden := [text for key, text in changes.items() if group(key) not in changeable]:
            is_rule = all(text.startswith("derive.") for text in forbidden)
            fix = "For another rule use 'densenas derive'" if is_rule else "Use another --run"
            raise DenseNASError(
                f"{path} was started with other settings: {'; '.join(forbidden[:4])}.\n"
                f"{fix}, or go back to the run's own settings."
            )

    @contextmanager
    def opened(self, path: Path | None, changeable: tuple[str, ...] = ()) -> Iterator[None]:
        """Locks the run at `path`, or a new one. Call it only once all else has been checked."""
        self.refuse_changes(path, changeable)
        self.path = path or folder.new_folder(self.config.space["name"].rpartition(":")[2])
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=1)  # freed if its holder dies
        except Timeout:
            raise DenseNASError(
                f"Another process is working on {self.path}. Wait for it, or use another --run."
            ) from None
        with lock:
            remove_partial_files(self.path)
            (self.path / OUT_OF_TIME_FILE).unlink(missing_ok=True)
            self.refuse_changes(self.path, changeable)  # another process may have come first
            if not folder.is_run(self.path) and self.session.run is None:
                self.session.note(f"Run folder: {self.path}")
            self._record()
            self.session.run = self.session.run or self.path
            yield

    def write_config(self, stage: str, values: Mapping[str, Any]) -> None:
        """What repeats a stage: its own settings, or for the stage "" the whole run's."""
        file, text = self.path / stage / "config.yaml", f"# For --config.\n{as_yaml(values)}"
        if not file.exists() or file.read_bytes() != text.encode():
            write_text(file, text)

    def finished(self, kind: type[Result], stage: str) -> Result | None:
        """Work whose model has been deleted is done again, from its checkpoint if it has one."""
        result = kind.find(self.path / stage)
        is_lost = result and result.model and not (self.path / result.model).exists()
        return None if is_lost else result

    def refuse_changed_code(self, result: Result | None, task: BaseTask) -> None:
        """The user's code may have changed since `result`, so its model is scored again."""
        space = self.config.space["name"]
        has_user_code = user_code.is_code(space) or user_code.is_code(self.config.task)
        if not (has_user_code and result and result.model and result.metrics):
            return
        network = ModelFile.open(self.path / result.model, space).network.to(self.device)
        scorer = Scorer(network, task, self.device)
        key = "loss" if "loss" in result.metrics else task.metric
        stored = result.metrics.get(key, math.inf)
        # The tolerance allows for another device.
        if not repeats(stored, lambda: scorer.metrics()[key], 2e-3):
            raise DenseNASError(
                f"The code of the network or the task has changed: {self.path / result.model} had "
                f"a validation {key} of {stored:.5g}, and now has {scorer.metrics()[key]:.5g}.\n"
                "Use another --run, or go back to the run's own code."
            )

    def point_to(self, model: str | None) -> None:
        """Makes `model` the one that the folder stands for. Later edits of genotypes then count."""
        pointer = {"model": model, "genotypes": folder.genotype_digests(self.path)}
        write_json(self.path / "current.json", "pointer", pointer)

    @cached_property
    def _fingerprint(self) -> str:
        return self.task.fingerprint()  # It may read all the data.

    @cached_property
    def _bare(self) -> Blueprint:
        """A model keeps its range, and under a task that gives no shape, its shape too."""
        space: Any = {"space": self.config.space["name"], "options": self.config.options}
        bare = Blueprint(**space, task_options=self.plugin.space_options())
        asked = self.config.range
        if self.start:
            first = self.start.model.blueprint
            bare = bare if bare.task_options else first.but(**space, value_range=None)
            asked = first.value_range or UNIT
        if self.config.weights:
            trained = bare.original(self.config.seed, self.config.weights)
            asked, note = self.plugin.value_range(trained, asked)
            self.session.note(note)
        return bare.but(value_range=None if asked == UNIT else asked)

    def _original(self) -> nn.Module:
        if self.start and not self.config.weights:
            return copy.deepcopy(self.start.model.network)
        return self._bare.original(self.config.seed, self.config.weights)

    def _record(self) -> None:
        """Writes a new run's settings, or where an old run's files have moved to."""
        now, packages = self.config.flat(), ("densenas", "torch", "numpy")
        record: dict[str, Any] = {
            "created": datetime.now().astimezone().isoformat(),
            "folder": self.path.resolve().name,
            "versions": {"python": platform.python_version()} | {p: version(p) for p in packages},
            "settings": now,
            "identity": self.identity,
        }
        before = folder.read_run(self.path) if folder.is_run(self.path) else {}
        record = dict(before or record)
        for content, keys in {"data": self.plugin.locations, "weights": ("weights",)}.items():
            if folder.is_same(content, record["identity"][content], self.identity[content]):
                record["settings"] = record["settings"] | {key: now[key] for key in keys}
        if record != before:
            write_json(self.path / "run.json", "run", record)
        if record != before or not (self.path / "config.yaml").exists():
            self.write_config("", record["settings"])
