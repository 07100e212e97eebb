"""`densenas report`: writes a run's page, and its figures as files."""

import errno
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from densenas.errors import DenseNASError, refuse_existing
from densenas.files import atomic
from densenas.report.contents import Contents
from densenas.report.page import page
from densenas.report.scores import Scored
from densenas.runs.run import Run
from densenas.tasks.plugin import HeldOut
from densenas.training.devices import pick_device

PAGE = "report.html"
_OURS = r"(validation|loss|search|shares|size|controls|layers|blocks?(-\d+)?)\.(svg|pdf)"


@dataclass(frozen=True)
class Report:
    report: Path
    figures: list[Path]
    left_out: list[str]


def report(
    contents: Contents,
    out: Path | None,
    data: Sequence[Path],
    device: str,
    overwrite: bool,
    crops: bool | None,
) -> Report:
    """The run's own page is always made afresh."""
    if out is not None and out.is_dir():
        raise DenseNASError(f"'{out}' is a folder. Name a file, such as '{out / PAGE}'.")
    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        raise DenseNASError(f"--out must end in .html, which {out} does not.")
    for path in (out, figures_folder(out)) if out and not overwrite else ():
        refuse_existing(path)
    if contents.model_file is not None:
        contents.model_file.network.to(pick_device(device))
    elif data:
        cause = "the run has no model yet" if contents.model is None else contents.left_out[0]
        raise DenseNASError(f"--data needs the model, which does not open: {cause}")
    tests = [contents.plugin.test_set(folder, contents.session.count) for folder in data]
    contents.session.note(*(note for test in tests for note in test.notes))
    return _write(contents, out or contents.path / PAGE, tests, (), crops)


def report_after_run(
    run: Run, model: str, tests: Sequence[HeldOut], scored: Scored, crops: bool | None
) -> Path | None:
    """A fault in drawing must not cost the run its result."""
    try:
        code = {"space.name": run.config.space["name"], "task": run.config.task}
        contents = Contents(run.path, code, run.session, model, run)
        return _write(contents, run.path / PAGE, tests, scored, crops).report
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise  # It has its own message and exit status.
        run.session.note(f"No report: {error}. To try again: densenas report --run {run.path}")
        return None


def figures_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}-figures")


def _write(
    contents: Contents, out: Path, tests: Sequence[HeldOut], scored: Scored, crops: bool | None
) -> Report:
    folder = figures_folder(out)
    html, files = page(contents, tests, scored, crops, folder.name)
    ours = re.compile(f"{_OURS}|{contents.plugin.panel_files}")
    for old in folder.glob("*"):
        if ours.fullmatch(old.name) and old.name not in files:
            old.unlink()
    figures = {folder / name: content for name, content in files.items()}
    for path, content in (figures | {out: html.encode(errors="replace")}).items():
        if not (path.is_file() and path.read_bytes() == content):
            with atomic(path) as file:
                file.write_bytes(content)
    return Report(out, list(figures), contents.left_out)
