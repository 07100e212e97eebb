"""Which model a command works with, when the user may have named none."""

from pathlib import Path

from densenas import models
from densenas.errors import DenseNASError
from densenas.runs.model_file import stored_scale
from densenas.runs.model_names import note_namesake
from densenas.runs.run_folder import RunFolder
from densenas.runs.scoring import DEFAULT_SCALE
from densenas.runs.session import Session

_HOW_TO_NAME = "--run or --model"


def model_name(model: str | None, run: Path | None, session: Session) -> str:
    """`--model`, `--run`, or else the newest run."""
    if model is not None and run is not None:
        raise DenseNASError("Give --model or --run, not both.")
    if model is not None:
        note_namesake(model, session)
        return model
    if run is not None:
        return str(RunFolder.open(run).path)
    if (newest := RunFolder.newest(_HOW_TO_NAME)) is None:
        raise DenseNASError(
            "There is no run under ./runs. Start with 'densenas search', or give --run, or a "
            "--model such as x2."
        )
    return _announced(newest, session)


def upscaler_name(model: str | None, run: Path | None, scale: int | None, session: Session) -> str:
    """As `model_name`, but a shipped model steps in where the newest run cannot do the job."""
    if model is not None or run is not None:
        return model_name(model, run, session)
    newest, why = RunFolder.newest(_HOW_TO_NAME), ""
    if newest is not None:
        if (unfit := _unfit(newest, scale)) is None:
            return _announced(newest, session)
        why = f"The newest run, {newest.path}, {unfit}. "
    if (shipped := models.for_scale(scale or DEFAULT_SCALE)) is None:
        raise DenseNASError(
            f"{why}No shipped model enlarges ×{scale}. See 'densenas models', or give a --model "
            "of that scale, such as bicubic."
        )
    session.note(f"{why}Using the shipped model {shipped}.")
    return str(models.file_of(shipped))


def _announced(newest: RunFolder, session: Session) -> str:
    session.note(f"Using the newest run, {newest.path}.")
    return str(newest.path)


def _unfit(run: RunFolder, scale: int | None) -> str | None:
    if not run.has_model:
        return "has no model yet"
    if (own := stored_scale(run.current_model())) is None:
        return "is not of super-resolution"
    return None if scale in (None, own) else f"enlarges ×{own}"
