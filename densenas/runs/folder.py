"""What can be read from a run folder without its code or data."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from densenas.digests import file_digest
from densenas.errors import DenseNASError
from densenas.runs.session import Session
from densenas.stored import JsonFile
from densenas.tasks.base import same_data

RUNS = Path("runs")
SUPERNET = "search/supernet.safetensors"
START = "start/inherited.safetensors"
"""The copy that a run of `retrain --model` keeps of that model."""

BY_CONTENT = {
    "data": "the data has other content",
    "weights": "the weights file differs",
    "model": "the model differs",
}
"""The keys for which a run's identity holds a hash, and what a change of each means."""


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def read_run(path: Path) -> dict[str, Any]:
    if not is_run(path):
        raise DenseNASError(f"{path} is not a run folder. Make one with 'densenas search'.")
    return JsonFile(path / "run.json", "run").content


def stored(path: Path | None, part: str = "settings") -> dict[str, Any]:
    """A run's `settings` or `identity`. Empty where a new run may start."""
    if path is not None and is_run(path):
        return read_run(path)[part]
    if path is not None and (path.is_file() or any(path.glob("[!.]*"))):
        raise DenseNASError(f"{path} holds other files. Give --run a new or empty folder.")
    return {}


def new_folder(name: str) -> Path:
    stem, numbers = f"{datetime.now():%Y%m%d-%H%M%S}-{name}", count(1)
    while True:
        path = RUNS / f"{stem}-{next(numbers)}".removesuffix("-1")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            return path


def all_runs() -> list[Path]:
    """Those under ./runs, newest first. A copy of a run comes after it."""

    def age(file: Path) -> tuple[datetime, bool, int]:
        record = read_run(file.parent)
        is_original = record.get("folder") == file.parent.name
        return datetime.fromisoformat(record["created"]), is_original, -file.stat().st_ctime_ns

    ages: dict[Path, tuple[datetime, bool, int]] = {}
    for file in RUNS.glob("*/run.json"):
        with suppress(PermissionError):  # someone else's
            ages |= {file.parent: age(file)} if b'"densenas"' in file.read_bytes() else {}
    return sorted(ages, key=ages.__getitem__, reverse=True)


def newest_run(flags: str = "--run") -> Path | None:
    runs = all_runs()
    for run in runs:
        try:
            with FileLock(run / ".lock", timeout=0):
                pass
        except Timeout:
            raise DenseNASError(f"{run} is in progress. Say which you mean with {flags}.") from None
        except OSError:  # A run that cannot be written to can still be read.
            continue
    return runs[0] if runs else None


def named_or_newest(path: Path | None, session: Session, flags: str = "--run") -> Path:
    if path is None:
        if (path := newest_run(flags)) is None:
            raise DenseNASError(
                f"There is no run under ./runs. Start with 'densenas search', or give {flags}."
            )
        session.note(f"Using the newest run, {path}.")
    read_run(path)
    return path


def has_model(path: Path) -> bool:
    return (path / "current.json").is_file()


def current_model(path: Path) -> Path:
    read_run(path)
    if not has_model(path):
        raise DenseNASError(f"{path} has no model yet. Repeat its command with --run {path}")
    return path / JsonFile(path / "current.json", "pointer").content["model"]


def genotype_digests(path: Path) -> dict[str, str]:
    return {f.parent.name: file_digest(f)[:16] for f in sorted(path.glob("*/genotype.json"))}


def current_genotype(path: Path) -> Path:
    """The genotype file that was edited since the current model was made, or else that model's."""
    current, now = current_model(path).parent.name, genotype_digests(path)
    before = JsonFile(path / "current.json", "pointer").content.get("genotypes", {})
    edited = [name for name in now if before.get(name, now[name]) != now[name]]
    if len({now[name] for name in edited}) > 1:
        raise DenseNASError(
            f"{path} has edited genotypes in {' and '.join(edited)}. Name one with --genotype."
        )
    return path / (edited[0] if edited else current) / "genotype.json"


def is_same(key: str, before: Any, after: Any) -> bool:
    return same_data(before, after) if key == "data" and before and after else before == after


def changes(
    before: Mapping[str, Any], after: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, str]:
    """What differs between two identities, in words, by key."""

    def shown(identity: Mapping[str, Any], key: str) -> object:
        return "not set" if identity.get(key) is None else identity[key]

    # What was stored before a setting existed ran as its default does.
    before = {key: value for key, value in defaults.items() if key in after} | dict(before)
    return {
        key: BY_CONTENT.get(key) or f"{key} is {shown(after, key)}, but was {shown(before, key)}"
        for key in {**after, **before}
        if not is_same(key, before.get(key), after.get(key))
        # Any other key that only one side knows is of another version, unless it is a space's.
        and (key.startswith("space.") or (key in before and key in after))
    }
