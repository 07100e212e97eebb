"""`densenas report`: gathers a run's figures, and writes its page and their files."""

import errno
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.report.contents import Contents
from densenas.report.materials import Materials, gather
from densenas.report.page import Page
from densenas.runs.inspecting import refuse_existing
from densenas.runs.scoring import Row
from densenas.runs.session import Session
from densenas.runs.setup import Setup
from densenas.tasks.sr.evaluation import ScoringSet
from densenas.training.devices import pick_device

PAGE = "report.html"
_OURS = re.compile(
    r"(validation|loss|search|shares|size|controls|blocks?(-\d+)?|crops|crop-\d+-[a-z-]+)"
    r"\.(svg|pdf|png)"
)


@dataclass(frozen=True)
class Report:
    report: Path
    figures: list[Path]
    left_out: list[str]


def report(
    run: Path,
    out: Path | None,
    data: Sequence[Path],
    code: Mapping[str, str | None],
    session: Session,
    *,
    device: str = "auto",
    overwrite: bool = False,
) -> Report:
    """The run's own page is always made afresh. `code` has `--space` and `--task`, by key."""
    contents = Contents(run)
    if out is not None:
        _refuse_bad_place(out, overwrite)
    if data and not contents.is_of_images:
        task = contents.settings["task"]
        raise DenseNASError(f"--data takes images, and {task} brings its own data. Drop it.")
    where = pick_device(device)
    materials = gather(contents, code, session, None)
    if materials.model is not None:
        materials.model.network.to(where)
    sets = _test_sets(data, contents, materials, session)
    return _write(Page(contents, materials, session, sets), out or run / PAGE)


def report_after_run(
    run: Path, setup: Setup, model: str, sets: Sequence[ScoringSet], scored: Sequence[Row]
) -> Path | None:
    """The page of a `run`, whose result no fault in drawing may cost."""
    session, config = setup.session, setup.config
    try:
        contents = Contents(run, model)
        code = {"space.name": config.space["name"], "task": config.task}
        page = Page(contents, gather(contents, code, session, setup), session, sets, scored)
        return _write(page, run / PAGE).report
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise  # It has its own message and exit status.
        session.note(f"No report: {error}. To try again: densenas report --run {run}")
        return None


def figures_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}-figures")


def _refuse_bad_place(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise DenseNASError(f"'{out}' is a folder. Name a file, such as '{out / PAGE}'.")
    if out.suffix.lower() not in (".html", ".htm"):
        raise DenseNASError(f"--out must end in .html, which {out} does not.")
    for path in () if overwrite else (out, figures_folder(out)):
        refuse_existing(path)


def _test_sets(
    data: Sequence[Path], contents: Contents, materials: Materials, session: Session
) -> list[ScoringSet]:
    if data and materials.model is None:
        cause = "the run has no model yet" if contents.model is None else materials.left_out[0]
        raise DenseNASError(f"--data needs the model, which does not open: {cause}")
    scale, reading = contents.model_identity["scale"], partial(session.count, "Reading images")
    sets = [ScoringSet(folder, scale, progress=reading) for folder in data]
    for note in (note for images in sets for note in images.notes):
        session.note(note)
    return sets


def _write(page: Page, out: Path) -> Report:
    folder = figures_folder(out)
    html = page.html(folder.name)
    for stale in folder.glob("*"):
        if _OURS.fullmatch(stale.name) and stale.name not in page.files:
            stale.unlink()
    figures = {folder / name: content for name, content in page.files.items()}
    for path, content in (figures | {out: html.encode(errors="replace")}).items():
        if not (path.is_file() and path.read_bytes() == content):
            with atomic(path) as file:
                file.write_bytes(content)
    return Report(out, list(figures), page.left_out)
