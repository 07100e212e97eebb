"""A run on disk: its settings, its lock, and the pointer to its latest model."""

import platform
from collections.abc import Mapping
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from densenas.errors import DenseNASError
from densenas.files import remove_partial_files, write_text
from densenas.runs.config import Config, as_yaml
from densenas.stored import JsonFile, write_json

RUNS = Path("runs")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # The system frees this lock when its holder dies.
        self._lock = FileLock(path / ".lock")

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        if not cls(path).exists:
            raise DenseNASError(f"{path} is not a run folder. Make one with 'densenas search'.")
        return cls(path)

    @classmethod
    def fresh(cls, name: str) -> "RunFolder":
        """An empty folder under ./runs."""
        stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
        for number in count(1):
            path = RUNS / (stem if number == 1 else f"{stem}-{number}")
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                continue
            break
        return cls(path)

    @classmethod
    def newest(cls, flags: str = "--run") -> "RunFolder | None":
        runs = [
            cls(file.parent)
            for file in RUNS.glob("*/run.json")
            if b'"densenas"' in file.read_bytes()
        ]
        if busy := [run for run in runs if run.in_progress]:
            raise DenseNASError(f"{busy[0].path} is in progress. Say which you mean with {flags}.")
        return max(runs, key=lambda run: run.read()["created"], default=None)

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def in_progress(self) -> bool:
        try:
            with self._lock.acquire(timeout=0):
                return False
        except Timeout:
            return True

    def refuse_foreign(self) -> None:
        if self.path.is_file() or (not self.exists and any(self.path.glob("[!.]*"))):
            raise DenseNASError(f"{self.path} holds other files. Give --run a new or empty folder.")

    def lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=1)
        except Timeout:
            raise DenseNASError(
                f"Another process is working on {self.path}. Wait for it, or use another --run."
            ) from None
        remove_partial_files(self.path)

    def unlock(self) -> None:
        self._lock.release(force=True)

    def read(self) -> dict[str, Any]:
        return JsonFile(self.path / "run.json", "run").content

    def write(self, settings: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        """`identity` is `settings` with the data known by its content, and no device."""
        origin = {
            "created": datetime.now().astimezone().isoformat(),
            "versions": {"python": platform.python_version()}
            | {package: version(package) for package in ("densenas", "torch", "numpy")},
        }
        if self.exists:
            origin = {key: self.read()[key] for key in origin}
        content = origin | {"settings": dict(settings), "identity": dict(identity)}
        write_json(self.path / "run.json", "run", content)
        write_text(self.path / "config.yaml", f"# A copy for --config.\n{as_yaml(settings)}")

    def point_to(self, model: Path) -> None:
        relative = model.relative_to(self.path).as_posix()
        write_json(self.path / "current.json", "pointer", {"model": relative})

    @property
    def has_model(self) -> bool:
        return (self.path / "current.json").is_file()

    def current_model(self) -> Path:
        if not self.has_model:
            raise DenseNASError(
                f"{self.path} has no model yet. Repeat its command with --run {self.path}"
            )
        return self.path / JsonFile(self.path / "current.json", "pointer").content["model"]


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """What differs between two identities, in words, by key."""
    by_content = {
        "data": "the data has other content",
        "weights": "the weights file differs",
        "model": "the model differs",
    }
    # What was stored before a setting existed ran as its default does.
    before = {key: value for key, value in Config().flat().items() if key in after} | dict(before)
    return {
        key: by_content.get(key)
        or f"{key} is {_shown(after.get(key))}, but was {_shown(before.get(key))}"
        for key in {**after, **before}
        if before.get(key) != after.get(key)
        # Any other key that only one side knows is of another version, unless it is a space's.
        and (key.startswith("space.") or (key in before and key in after))
    }


def _shown(value: Any) -> str:
    return "not set" if value is None else str(value)
