"""The networks that `evaluate` and `upscale` are asked for."""

from collections.abc import Collection, Sequence
from pathlib import Path

from torch import nn

from densenas import models
from densenas.errors import DenseNASError
from densenas.runs import folder
from densenas.runs.model_file import ModelFile, model_name, model_path, read_model
from densenas.runs.session import Session
from densenas.tasks.sr.bicubic import Bicubic
from densenas.training.devices import pick_device

DEFAULT_SCALE = 2
Upscaler = tuple[nn.Module, Collection[str]]
"""A network, and the hashes of its training images."""


def open_upscalers(
    names: Sequence[str], scale: int | None, space: str | None, device: str
) -> tuple[int, dict[str, Upscaler]]:
    """Their scale, and each by name. `bicubic` takes the others' scale."""
    opened, spaces, place = {}, set(), pick_device(device)
    for name in [name for name in names if name != "bicubic"]:
        model = ModelFile.open(model_path(name, also=("bicubic",)), space)
        spaces.add(model.blueprint.space)
        if (own := model.blueprint.task_options.get("scale")) is None:
            raise DenseNASError(f"{name} is not a super-resolution model.")
        if scale is not None and scale != own:
            shipped = f", such as {other}" if (other := models.for_scale(scale)) else ""
            raise DenseNASError(
                f"{name} enlarges ×{own}, not ×{scale}. Use a model of that scale{shipped}."
            )
        scale, opened[name] = own, (model.for_inference(place), model.trained_on)
    if space is not None and space not in spaces:
        raise DenseNASError(f"None of these models is of the space {space}. Drop --space.")
    return scale or DEFAULT_SCALE, {"bicubic": (Bicubic(scale or DEFAULT_SCALE), ()), **opened}


def upscaler_name(model: str | None, run: Path | None, scale: int | None, session: Session) -> str:
    """As `model_name`, but a shipped model steps in where the newest run cannot do the job."""
    newest = None if model or run else folder.newest_run("--run or --model")
    unfit = newest and _unfit(newest, scale)
    if model or run or (newest and not unfit):
        return model_name(model, run, session)
    why = f"The newest run, {newest}, {unfit}. " if newest else ""
    if (shipped := models.for_scale(scale or DEFAULT_SCALE)) is None:
        raise DenseNASError(
            f"{why}No shipped model enlarges ×{scale}. See 'densenas models', or give a --model "
            "of that scale, such as bicubic."
        )
    session.note(f"{why}Using the shipped model {shipped}.")
    return str(models.file_of(shipped))


def _unfit(run: Path, scale: int | None) -> str | None:
    if not folder.has_model(run):
        return "has no model yet"
    if not (own := read_model(folder.current_model(run))[0].blueprint.task_options.get("scale")):
        return "is not of super-resolution"
    return None if scale in (None, own) else f"enlarges ×{own}"
