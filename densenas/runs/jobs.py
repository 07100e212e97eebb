"""One training in a folder of its own: settings, checkpoint, metrics, and at last a result."""

import json
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from densenas.errors import DenseNASError, Diverged
from densenas.files import write_text
from densenas.runs.results import Trained
from densenas.runs.run_folder import changes
from densenas.runs.session import Session
from densenas.stored import JsonFile, header, write_json
from densenas.training import ranks
from densenas.training.loop import Loop, Outcome
from densenas.training.progress import Callback, Progress


def run_job(
    loop: Loop, folder: Path, session: Session, callbacks: Sequence[Callback] = ()
) -> Outcome:
    def log(progress: Progress) -> None:
        # Written whole, so that a resumed run neither repeats nor lacks a line.
        if progress.metrics is not None:
            lines = [json.dumps(header("metrics") | record) for record in progress.history]
            write_text(folder / "metrics.jsonl", "\n".join(lines) + "\n")

    checkpoint = folder / "checkpoint.safetensors"
    if checkpoint.exists():
        session.note(f"Resuming from {checkpoint}.")
    try:
        with session.saving_first():
            return loop.run([log, session.progress, *callbacks], checkpoint, session.should_stop)
    except Diverged as error:
        if ranks.rank() == 0:
            write_text(folder / "failed.txt", f"{error}\n")
        if loop.stage == "search":
            raise Diverged(f"{error} Other settings need another --run.") from None
        raise


def job_folder(
    parent: Path, stem: str, identity: Mapping[str, Any], places: Mapping[str, Any]
) -> Path:
    """The folder of the training with these settings: a new one, if none has them yet.

    `places` says where its images are, as far as that is not where the run's are.
    """
    unfinished = []
    for file in sorted(parent.glob("*/settings.json")):
        stored = JsonFile(file, "training").content
        differences = changes(stored["identity"], identity)
        if not differences:
            if stored.get("places", {}) != places:  # The images have moved.
                _write_settings(file, stored["identity"], places)
            return file.parent
        ended = Trained.find(file.parent) or (file.parent / "failed.txt").exists()
        if not ended and file.parent.name.startswith(stem):
            unfinished.append((file.parent, differences))
    for folder, differences in unfinished:
        raise DenseNASError(
            f"{folder} is unfinished, and has other settings: {'; '.join(differences.values())}.\n"
            "Repeat its command to finish it, or delete that folder."
        )
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    folder = next(
        parent / name
        for name in names
        if not (parent / name / "settings.json").exists()
        and not (parent / f"{name}.safetensors").exists()
    )
    _write_settings(folder / "settings.json", identity, places)
    return folder


def _write_settings(file: Path, identity: Mapping[str, Any], places: Mapping[str, Any]) -> None:
    write_json(file, "training", {"identity": dict(identity), "places": dict(places)})
