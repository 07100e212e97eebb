"""All that a run folder tells, read without the user's code or images."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from densenas.errors import DenseNASError
from densenas.runs.config import IMAGE_TASKS
from densenas.runs.model_file import stored_scale
from densenas.runs.results import Derived, Trained
from densenas.runs.run_folder import RunFolder
from densenas.runs.start import KEPT
from densenas.stored import JsonFile, check_header

Record = dict[str, Any]
"""One validation: `step`, `loss`, `metrics`, and in a search `shares`."""

_CONTROLS = ("control-dense", "-shuffled", "-alpha", "-narrow", "-thumb")


@dataclass(frozen=True)
class Training:
    derived: Derived
    name: str
    identity: dict[str, Any]
    places: dict[str, Any] | None
    """The folders of images that are not the run's. None where an older version trained."""
    history: list[Record]
    result: Trained | None
    """None while it is unfinished."""

    @property
    def from_scratch(self) -> bool:
        return self.identity["retrain.from_scratch"]

    @property
    def basis(self) -> tuple[int, str]:
        return basis(self.identity)


def basis(identity: dict[str, Any]) -> tuple[int, str]:
    """Validation scores can be compared only where this is the same."""
    return identity["scale"], identity["data"]


class Contents:
    """`model` is the one that the page is about, and by default the run's current one."""

    def __init__(self, path: Path, model: str | None = None) -> None:
        folder = RunFolder.open(path)
        run = folder.read()
        self.path, self.versions = path, run["versions"]
        self.settings: dict[str, Any] = run["settings"]
        self.identity: dict[str, Any] = run["identity"]
        self.search, self.search_history = Trained.find(path / "search"), _history(path / "search")
        self.derivations = [
            derived
            for file in sorted(path.glob("*/result.json"))
            if not file.parent.name.startswith(("search", "front"))
            and not file.parent.name.endswith(_CONTROLS)
            and (derived := Derived.find(file.parent))
        ]
        self.trainings = [t for derived in self.derivations for t in _trainings(path, derived)]
        if model is None and folder.has_model:
            model = folder.current_model().relative_to(path).as_posix()
        self.model = model
        self.training = next(
            (t for t in self.trainings if t.result and t.result.model == model), None
        )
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

    @property
    def is_of_images(self) -> bool:
        return self.settings["task"] in IMAGE_TASKS

    @property
    def distils(self) -> bool:
        return self.settings["task"] == "distill"

    @property
    def fine_tunes(self) -> bool:
        return self.settings.get("model") is not None

    @cached_property
    def derived_scale(self) -> int:
        """The scale at which the derivations' sizes were counted."""
        if self.fine_tunes and (self.path / KEPT).exists():
            return stored_scale(self.path / KEPT) or self.identity["scale"]
        return self.identity["scale"]

    @property
    def model_identity(self) -> dict[str, Any]:
        """The run's, with what the model's own training changed."""
        return self.identity | (self.training.identity if self.training else {})

    @property
    def model_places(self) -> dict[str, Any]:
        return (self.training and self.training.places) or {}

    @property
    def metrics(self) -> dict[str, float] | None:
        """The model's, on its validation samples."""
        source = self.training.result if self.training else self.derived
        return source.metrics if source else None

    @property
    def search_is_comparable(self) -> bool:
        return basis(self.model_identity) == basis(self.identity)

    def _fullest_comparison(self) -> dict[str, Any] | None:
        """Of the model's own rule if there is one. `name` is that of the rule's folder."""
        found = [
            JsonFile(file, "comparison").content | {"name": file.stem.rpartition("-")[0]}
            for file in sorted(self.path.glob("compare/[!.]*.json"))
        ]

        def fullness(comparison: dict[str, Any]) -> tuple[int, ...]:
            rows, own = comparison["contenders"], self.derived and self.derived.name
            sizes = len(comparison["seeds"]), len(rows[0]["sets"]), len(rows)
            return comparison["name"] == own, *sizes

        return max(found, key=fullness, default=None)


def _trainings(run: Path, derived: Derived) -> list[Training]:
    def training(folder: Path) -> Training:
        stored = JsonFile(folder / "settings.json", "training").content
        identity, places = stored["identity"], stored.get("places")
        history, result = _history(folder), Trained.find(folder)
        return Training(derived, folder.name, identity, places, history, result)

    files = (run / derived.name).glob("*/settings.json")
    return [training(folder) for folder in sorted(file.parent for file in files)]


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
