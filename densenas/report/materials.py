"""What a page needs beyond the stored files, as far as it is still there: code and images."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from densenas.errors import DenseNASError
from densenas.report.contents import Contents
from densenas.runs import user_code
from densenas.runs.config import CODE_FLAGS, Request
from densenas.runs.model_file import Model
from densenas.runs.session import Session
from densenas.runs.setup import Setup
from densenas.runs.yaml_files import flag_layer

_BY_CONTENT = ("data", "weights", "model")
"""Keys for which an identity has a hash, and not the setting."""


@dataclass
class Materials:
    code: dict[str, str]
    """The user's own code that the command named, by key. No other is ever run."""
    model: Model | None = None
    setup: Setup | None = None
    """That of the model's training, if its task can still be made as it was."""
    left_out: list[str] = field(default_factory=list)
    """For the page, so with no path in them."""


def gather(
    contents: Contents, named: Mapping[str, str | None], session: Session, setup: Setup | None
) -> Materials:
    """`named` has `--space` and `--task` by key. `setup` is the model's, if it is at hand."""
    materials = Materials(_checked_code(contents, named))
    stored = {key: contents.settings[key] for key in CODE_FLAGS}
    absent = [k for k, name in stored.items() if user_code.is_code(name) and not named.get(k)]
    if absent:
        flags = " ".join(f"{CODE_FLAGS[key]} {stored[key]}" for key in absent)
        lost = ["the graphs' fixed layers"] * ("space.name" in absent) + [_needs_task(contents)]
        materials.left_out.append(f"Left out: {', '.join(lost)}. To have them, add {flags}")
    if contents.model is not None and "space.name" not in absent:
        try:
            materials.model = Model.open(contents.path / contents.model, named.get("space.name"))
        except DenseNASError as error:
            session.note(str(error))
            lost = ["the graphs' fixed layers", *["the crops"] * contents.is_of_images]
            materials.left_out.append(f"Left out: {', '.join(lost)}. The model does not open.")
    if not absent:
        materials.setup = setup or _setup_again(contents, materials.code, session)
        if materials.setup is None:
            gone = "images" if contents.is_of_images else "data"
            gone += " or teacher" * contents.distils
            materials.left_out.append(
                f"Left out: {_needs_task(contents)}. This model's {gone} could not be found."
            )
    return materials


def _needs_task(contents: Contents) -> str:
    if not contents.is_of_images:
        return "which metric decides and in which direction"
    return "crops of validation images" + ", bicubic's score on them" * (not contents.distils)


def _checked_code(contents: Contents, named: Mapping[str, str | None]) -> dict[str, str]:
    given = {key: name for key, name in named.items() if name is not None}
    for key, name in given.items():
        if user_code.label(name) != contents.settings[key]:
            raise DenseNASError(
                f"{contents.path} was made with {CODE_FLAGS[key]} {contents.settings[key]}, "
                f"not {name}."
            )
        if user_code.is_code(name):
            user_code.load(name)
    return {key: name for key, name in given.items() if user_code.is_code(name)}


def _setup_again(contents: Contents, code: Mapping[str, str], session: Session) -> Setup | None:
    identity = contents.model_identity
    changed = {k: v for k, v in identity.items() if k not in _BY_CONTENT}
    request = Request([flag_layer({key: (CODE_FLAGS[key], name) for key, name in code.items()})])
    try:
        cache = contents.settings["data.cache"]
        here = {"device": "auto", "data.cache": cache if cache and Path(cache).is_dir() else None}
        here |= {"data.zooms": [], "data.generated": 0}  # slow to make, and only for training
        settings = contents.settings | changed | contents.model_places | here
        setup = Setup(request.resolve(settings), session)
        task = setup.task
        return (
            setup if not contents.is_of_images or task.fingerprint() == identity["data"] else None
        )
    except Exception as error:  # A user's task misses its data in its own way.
        session.note(str(error))
        return None
