"""The networks that `evaluate` and `upscale` are asked for."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from torch import nn

from densenas import models
from densenas.errors import DenseNASError
from densenas.models.suiting import suited_to
from densenas.runs import folder
from densenas.runs.model_files.model_file import ModelFile, model_path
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
        if (model_scale := model.blueprint.task_options.get("scale")) is None:
            raise DenseNASError(f"{name} is not a super-resolution model.")
        if scale is not None and scale != model_scale:
            shipped = f", such as {other}" if (other := models.for_scale(scale)) else ""
            raise DenseNASError(
                f"{name} enlarges ×{model_scale}, not ×{scale}. Use a model of that scale{shipped}."
            )
        scale, opened[name] = model_scale, (model.network.to(place), model.trained_on)
    if space is not None and space not in spaces:
        raise DenseNASError(f"None of these models is of the space {space}. Drop --space.")
    return scale or DEFAULT_SCALE, {"bicubic": (Bicubic(scale or DEFAULT_SCALE), ()), **opened}


def suited_upscalers(
    scale: int, space: str | None, device: str, session: Session, chosen: dict[str, str]
) -> Callable[[Path], nn.Module]:
    """Gives the shipped model that suits a file, and enters its name in `chosen`.

    The newest run's model is no default, as it may be a throw-away.
    """
    if models.for_scale(scale) is None:
        raise DenseNASError(
            f"No shipped model enlarges ×{scale}. See 'densenas models', or give a --model of that "
            "scale, such as bicubic."
        )
    with suppress(DenseNASError, OSError):  # No fault in a run concerns this command.
        for newest in [run for run in folder.all_runs() if folder.has_model(run)][:1]:
            session.note(f"For the model of the newest run, add --run {newest}")

    @cache
    def opened(name: str) -> nn.Module:
        why = ", for lossy files" if name.endswith(models.PHOTO) else ""
        session.note(f"Using the shipped model {name}{why}.")
        file = str(models.file_of(name))
        return open_upscalers([file], scale, space, device)[1][file][0]

    def suited(path: Path) -> nn.Module:
        chosen[str(path)] = name = suited_to(path, scale)
        return opened(name)

    return suited
