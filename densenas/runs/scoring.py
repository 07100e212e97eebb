"""Super-resolution models as commands name them: scored on folders, or applied to pictures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from densenas import models
from densenas.deploy.inference import for_inference
from densenas.errors import DenseNASError
from densenas.graph.running import placed_like
from densenas.runs.model_file import Model
from densenas.runs.model_names import model_path
from densenas.runs.setup import Setup
from densenas.tasks.base import validate
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.evaluation import Scores, ScoringSet

DEFAULT_SCALE = 2


@dataclass(frozen=True)
class Upscaler:
    name: str
    network: nn.Module
    scale: int
    trained_on: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Row(Scores):
    model: str
    data: str
    scale: int


def open_upscalers(
    names: Sequence[str], scale: int | None, space: str | None, device: torch.device
) -> list[Upscaler]:
    """Each name is a model's, or else `bicubic`, which takes the others' scale."""
    opened, spaces = {}, set()
    for name in [name for name in names if name != "bicubic"]:
        model = Model.open(model_path(name, also=("bicubic",)), space)
        own = model.blueprint.scale
        spaces.add(model.blueprint.space)
        if own is None:
            raise DenseNASError(f"{name} is not a super-resolution model.")
        if scale is not None and scale != own:
            shipped = f", such as {other}" if (other := models.for_scale(scale)) else ""
            raise DenseNASError(
                f"{name} enlarges ×{own}, not ×{scale}. Use a model of that scale{shipped}."
            )
        network = model.network.to(device)
        network = for_inference(network, placed_like(network, model.blueprint.example()))
        scale, opened[name] = own, Upscaler(name, network, own, model.trained_on)
    if space is not None and space not in spaces:
        raise DenseNASError(f"None of these models is of the space {space}. Drop --space.")
    scale = scale or DEFAULT_SCALE
    return [opened.get(name) or Upscaler(name, Bicubic(scale), scale) for name in names]


def score(upscaler: Upscaler, images: ScoringSet) -> Row:
    scores = images.score(upscaler.network, upscaler.trained_on)
    return Row(**vars(scores), model=upscaler.name, data=str(images.folder), scale=upscaler.scale)


def open_test_sets(folders: Sequence[Path], setup: Setup) -> list[ScoringSet]:
    config = setup.config
    if folders and config.image_scale is None:
        raise DenseNASError(f"--test takes images, and {config.task} brings its own data.")
    return [ScoringSet(folder, config.scale, cache=config.data.cache) for folder in folders]


def baseline_metrics(setup: Setup) -> dict[str, float] | None:
    """Bicubic on the validation images, for super-resolution."""
    return validate(Bicubic(setup.config.scale), setup.task) if setup.config.task == "sr" else None
