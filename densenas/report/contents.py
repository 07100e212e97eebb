"""All that a run folder tells, and its model and task as far as their code and data are there."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from densenas.errors import DenseNASError
from densenas.runs import folder, user_code
from densenas.runs.configuration.config import CODE_FLAGS, Config
from densenas.runs.configuration.overrides import group
from densenas.runs.configuration.tasks import plugin_class
from densenas.runs.model_files.model_file import ModelFile, read_model
from densenas.runs.results import DerivationResult, TrainingResult
from densenas.runs.run import Run, Start
from densenas.runs.session import Session
from densenas.stored import JsonFile, check_header
from densenas.tasks.base import same_data
from densenas.tasks.plugin import TaskPlugin

Record = dict[str, Any]
"""One validation: `step`, `loss`, `metrics`, and in a search `shares`."""

_CONTROLS = ("control-dense", "-shuffled", "-alpha", "-narrow", "-thumb")


@dataclass(frozen=True)
class Training:
    derived: DerivationResult
    name: str
    identity: dict[str, Any]
    places: dict[str, Any]
    """Where its data is, if not where the run's is."""
    history: list[Record]
    result: TrainingResult | None
    """None while it is unfinished."""

    @property
    def from_scratch(self) -> bool:
        return self.identity["retrain.from_scratch"]


class Contents:
    """`model` is the file that the page is about, and by default the run's current one.

    `code` has `--space` and `--task` by key: no other code is ever run. `run` is the one that made
    the model, if it is at hand.
    """

    def __init__(
        self,
        path: Path,
        code: Mapping[str, str | None],
        session: Session,
        model: str | None = None,
        run: Run | None = None,
    ) -> None:
        record = folder.read_run(path)
        self.path, self.versions, self.session = path, record["versions"], session
        self.settings: dict[str, Any] = record["settings"]
        self.identity: dict[str, Any] = record["identity"]
        self.left_out: list[str] = []
        """For the page, so with no path in them."""
        self.search = TrainingResult.find(path / "search")
        self.search_history = _history(path / "search")
        self.derivations = [
            derived
            for file in sorted(path.glob("*/result.json"))
            if not file.parent.name.startswith(("search", "front"))
            and not file.parent.name.endswith(_CONTROLS)
            and (derived := DerivationResult.find(file.parent))
        ]
        self.trainings = [t for derived in self.derivations for t in _trainings(path, derived)]
        if model is None and folder.has_model(path):
            model = folder.current_model(path).relative_to(path).as_posix()
        self.model = model
        matching = (t for t in self.trainings if t.result and t.result.model == model)
        self.training = next(matching, None)
        named = [d for d in self.derivations if model and d.name == Path(model).parent.name]
        self.derived = next(iter(named or self.derivations), None)
        if model is None and self.trainings:
            self.training = self.trainings[0]
            self.derived = self.training.derived
        if not (self.search_history or self.derived):
            raise DenseNASError(
                f"{path} has nothing to report yet. Repeat its command with --run {path}"
            )
        fronts = sorted(path.glob("front*/result.json"), key=lambda file: len(file.parent.name))
        self.front: dict[str, Any] | None = JsonFile(fronts[0], "front").content if fronts else None
        self.comparison = self._fullest_comparison()
        self.model_identity = self.identity | (self.training.identity if self.training else {})
        self.plugin, self.run = run.plugin if run else TaskPlugin(), run
        self.model_file: ModelFile | None = None
        self._open({key: name for key, name in code.items() if name})
        self.shape, self.derived_shape = map(self.shape_of, (self.model_identity, self.identity))
        """The task's options that shape the model, and those at which derivations were counted."""
        if (path / folder.START).exists() and (
            first := read_model(path / folder.START)[0].blueprint
        ):
            self.derived_shape = first.task_options if self.shape else {}
        self.is_reshaped = self.shape != self.derived_shape

    def shape_of(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        return {key: identity[key] for key in self.plugin.space_options()}

    def basis(self, identity: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """Validation scores can be compared only where this is the same."""
        run_data, data = self.identity["data"], identity["data"]
        return self.shape_of(identity), run_data if same_data(run_data, data) else data

    @property
    def fine_tunes(self) -> bool:
        return self.derived is not None and self.derived.model == folder.START

    @property
    def distils(self) -> bool:
        return self.plugin.perfect_score is not None

    @property
    def dense_metrics(self) -> dict[str, float] | None:
        """Of the supernet or the network as given, unless that is a teacher scored by itself."""
        if self.search and (self.search.steps or not self.distils):
            return self.search.metrics
        return self.derived.dense_metrics if self.derived else None

    @property
    def metrics(self) -> dict[str, float] | None:
        """The model's, on its validation samples."""
        source = self.training.result if self.training else self.derived
        return source.metrics if source else None

    @property
    def steps_beyond_dense(self) -> int | None:
        """None where it is unknown, as is how long given weights had trained."""
        training, search = self.training, self.search
        if not (search and search.steps and training and training.result):
            return None
        if not training.from_scratch:
            return training.result.steps
        return None if self.settings["weights"] else training.result.steps - search.steps

    @property
    def search_is_comparable(self) -> bool:
        return self.basis(self.model_identity) == self.basis(self.identity)

    @contextmanager
    def leaving_out(self, what: str, errors: type[Exception]) -> Iterator[None]:
        try:
            yield
        except errors as error:  # Its message may hold paths, so it stays off the page.
            self.session.note(str(error))
            self.left_out.append(f"Left out: {what}.")

    def _open(self, named: dict[str, str]) -> None:
        code = {key: named.get(key, self.settings[key]) for key in CODE_FLAGS}
        for key, name in named.items():
            if user_code.label(name) != self.settings[key]:
                flag = f"{CODE_FLAGS[key]} {self.settings[key]}"
                raise DenseNASError(f"{self.path} was made with {flag}, not {name}.")
            if user_code.is_code(name):
                user_code.load(name)
        if absent := [key for key in code if user_code.is_code(code[key]) and key not in named]:
            flags = " ".join(f"{CODE_FLAGS[key]} {code[key]}" for key in absent)
            self.left_out.append(f"Left out: what needs this run's own code. For it, add {flags}")
        if self.model is not None and "space.name" not in absent:
            with self.leaving_out("what needs the model, which does not open", DenseNASError):
                self.model_file = ModelFile.open(self.path / self.model, named.get("space.name"))
        if self.run or "task" in absent:
            return
        identity = {k: v for k, v in self.model_identity.items() if k not in folder.BY_CONTENT}
        values = self.settings | identity | (self.training.places if self.training else {}) | code
        keys = {*Config.model_fields, *plugin_class(code["task"]).model_fields} - {"device"}
        config = Config.of({key: value for key, value in values.items() if group(key) in keys})
        self.plugin = config.plugin.for_scoring()
        if not absent:  # A user's task misses its data in its own way.
            with self.leaving_out("what needs this model's data, which is not found", Exception):
                run = Run(config.but(**dict(self.plugin)), self.session)
                if config.model is not None:
                    first = ModelFile.open(self.path / folder.START, config.space["name"])
                    run.start = Start(first, self.identity["model"])
                data = self.model_identity["data"]
                if run.plugin.locations and not same_data(data, run.task.fingerprint()):
                    raise DenseNASError("The data has changed since this model was trained.")
                self.run = run

    def _fullest_comparison(self) -> dict[str, Any] | None:
        """Of the model's own rule if there is one. `name` is that of the rule's folder."""
        found = [
            JsonFile(file, "comparison").content | {"name": file.stem.rpartition("-")[0]}
            for file in sorted(self.path.glob("compare/[!.]*.json"))
        ]

        def fullness(comparison: dict[str, Any]) -> tuple[int, ...]:
            rows, rule_name = comparison["contenders"], self.derived and self.derived.name
            sizes = len(comparison["seeds"]), len(rows[0]["sets"]), len(rows)
            return comparison["name"] == rule_name, *sizes

        return max(found, key=fullness, default=None)


def _trainings(run: Path, derived: DerivationResult) -> Iterator[Training]:
    for stage in sorted(file.parent for file in (run / derived.name).glob("*/settings.json")):
        stored = JsonFile(stage / "settings.json", "training").content
        identity, places = stored["identity"], stored.get("places", {})
        yield Training(
            derived, stage.name, identity, places, _history(stage), TrainingResult.find(stage)
        )


def _history(folder: Path) -> list[Record]:
    path = folder / "metrics.jsonl"
    try:
        records = list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
    except ValueError:
        raise DenseNASError(
            f"{path} is truncated or damaged. Copy it again, or delete it."
        ) from None
    for record in records:
        check_header(record, "metrics", path)
    return records
