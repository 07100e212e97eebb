"""Which run a command works on, and whether its settings may go into that run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from densenas.errors import DenseNASError
from densenas.runs import user_code
from densenas.runs.config import Request, absolute
from densenas.runs.run_folder import RunFolder, changes
from densenas.runs.session import Session
from densenas.runs.setup import Setup
from densenas.training import ranks

Changeable = tuple[str, ...]
"""The keys and groups of keys in which a command may differ from its run."""


def newest_run(session: Session) -> Path:
    folder = ranks.on_first(lambda: run.path if (run := RunFolder.newest()) else None)
    if folder is None:
        raise DenseNASError(
            "There is no run under ./runs. Start with 'densenas search', or give --run."
        )
    session.note(f"Using the newest run, {folder}.")
    return folder


def run_meant(
    path: Path | None, request: Request, session: Session, *, may_start: bool
) -> Path | None:
    """`--run`, or else the newest run. With `may_start` it is None where a new one is meant.

    Naming a network asks for a new run, unless that only repeats the newest run's own code.
    """
    if path is not None:
        return path if may_start else RunFolder.open(path).path
    if may_start and ranks.on_first(lambda: asks_for_another_network(request)):
        return None
    return newest_run(session)


def asks_for_another_network(request: Request) -> bool:
    space, weights = request.value("space.name"), request.value("weights")
    if space is not None and not user_code.is_code(str(space)):
        return True
    if (newest := RunFolder.newest()) is None:
        return True
    stored = newest.read()["settings"]
    if space is not None and user_code.label(space) != stored["space.name"]:
        return True
    return weights is not None and str(absolute(Path(str(weights)))) != stored["weights"]


def setup_for(path: Path | None, request: Request, session: Session) -> Setup:
    """On top of the settings of the run at `path`, if there is one."""

    def stored() -> dict[str, object] | None:
        if path is None:
            return None
        folder = RunFolder(path)
        folder.refuse_foreign()
        return folder.read()["settings"] if folder.exists else None

    return Setup(request.resolve(ranks.on_first(stored)), session)


def refuse_changes(folder: RunFolder, setup: Setup, changeable: Changeable) -> None:
    differences = changes(folder.read()["identity"], setup.identity) if folder.exists else {}
    forbidden = [
        text
        for key, text in differences.items()
        if key not in changeable and key.partition(".")[0] not in changeable
    ]
    if forbidden:
        is_rule = all(text.startswith("derive.") for text in forbidden)
        fix = "For another rule use 'densenas derive'" if is_rule else "Use another --run"
        raise DenseNASError(
            f"{folder.path} was started with other settings: {'; '.join(forbidden[:4])}.\n"
            f"{fix}, or go back to the run's own settings."
        )


@contextmanager
def opened(path: Path | None, setup: Setup, changeable: Changeable = ()) -> Iterator[RunFolder]:
    """The run at `path`, or a new one, locked. Open it only once all else has been checked."""
    identity = setup.identity
    name = setup.config.flat()["space.name"].rpartition(":")[2]
    folder = RunFolder(path or ranks.on_first(lambda: RunFolder.fresh(name).path))

    def enter() -> None:
        folder.lock()
        is_new = not folder.exists
        refuse_changes(folder, setup, changeable)
        if is_new:
            folder.write(setup.config.flat(), identity)
        else:
            _follow_moved_files(folder, setup)
        if is_new and setup.session.run is None:
            setup.session.note(f"Run folder: {folder.path}")

    try:
        ranks.on_first(enter)
        setup.session.run = setup.session.run or folder.path
        yield folder
    finally:
        folder.unlock()


def _follow_moved_files(folder: RunFolder, setup: Setup) -> None:
    run, now = folder.read(), setup.config.flat()
    places = {"data": ("data.train", "data.val"), "weights": ("weights",)}
    moved = {
        key: now[key]
        for content, keys in places.items()
        for key in keys
        if run["identity"][content] == setup.identity[content] and run["settings"][key] != now[key]
    }
    if moved or not (folder.path / "config.yaml").exists():
        folder.write(run["settings"] | moved, run["identity"])
