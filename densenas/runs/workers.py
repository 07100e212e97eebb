"""Under torchrun, rank 0 runs the command and owns its folder. The others only join trainings."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from densenas.runs.configuration.config import Config
from densenas.runs.folder import START
from densenas.runs.model_files.model_file import ModelFile
from densenas.runs.run import Run, Start
from densenas.runs.session import Session
from densenas.training import ranks
from densenas.training.loop import Loop, Outcome
from densenas.training.progress import Callback


@contextmanager
def leading(session: Session) -> Iterator[None]:
    """Only rank 0 enters. The other ranks serve its calls of `train`, and then exit."""
    ranks.join()
    if ranks.rank() > 0:
        while job := ranks.from_first(None):
            settings, path, make_loop, checkpoint = job
            config, start = Config.of(settings), None
            if config.model is not None:
                start = Start(ModelFile.open(path / START, config.space["name"]), "")
            run = Run(config, session, start)
            run.path = session.run = path
            _run_loop(make_loop(run), session, checkpoint, ())
        raise SystemExit
    try:
        yield
    finally:
        if not session.is_training:  # A training that fails or stops does so on every rank.
            ranks.from_first(None)


def train(
    run: Run, make_loop: Callable[[Run], Loop], checkpoint: Path, callbacks: Sequence[Callback]
) -> tuple[Loop, Outcome]:
    """Runs a loop on every rank. `make_loop` must pickle."""
    ranks.from_first((run.config.located(), run.path, make_loop, checkpoint))
    run.session.is_training = True
    loop = make_loop(run)
    outcome = _run_loop(loop, run.session, checkpoint, [run.session.progress, *callbacks])
    run.session.is_training = False
    return loop, outcome


def _run_loop(loop: Loop, session: Session, file: Path, callbacks: Sequence[Callback]) -> Outcome:
    with session.saving_first():
        return loop.run(callbacks, file, session.should_stop)
