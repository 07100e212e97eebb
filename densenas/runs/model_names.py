"""What a model's name stands for: a model file, a run folder or a shipped model."""

from difflib import get_close_matches
from pathlib import Path

from densenas import models
from densenas.errors import DenseNASError
from densenas.runs.run_folder import RunFolder
from densenas.runs.session import Session


def is_shipped(name: str) -> bool:
    """The user's own run or model of that name comes first. A folder of pictures does not."""
    return name in models.NAMES and not _holds_a_model(Path(name))


def model_path(name: str, also: tuple[str, ...] = ()) -> Path:
    """The file that `name` stands for. `also` are other names that the caller would take."""
    path = models.file_of(name) if is_shipped(name) else Path(name)
    if not path.exists():
        raise DenseNASError(f"There is no model file or run folder at {path}.{_hint(path, also)}")
    return RunFolder.open(path).current_model() if path.is_dir() else path


def note_namesake(name: str, session: Session) -> None:
    if name in models.NAMES and not is_shipped(name):
        session.note(f"Using your own ./{name}. The shipped {name} is {models.file_of(name)}.")


def _holds_a_model(path: Path) -> bool:
    if not path.is_file():
        return RunFolder(path).exists
    with path.open("rb") as file:
        return b'"densenas"' in file.read(64)


def _hint(path: Path, also: tuple[str, ...]) -> str:
    if len(path.parts) > 1:
        return ""
    known = [*models.NAMES, *also]
    if nearest := get_close_matches(path.stem.lower().replace("×", "x"), known, n=1):
        return f" Did you mean '{nearest[0]}'?"
    return f" The shipped models are {', '.join(models.NAMES)}."
