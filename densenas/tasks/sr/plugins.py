"""Super-resolution and its distillation as tasks of the commands."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from densenas.errors import DenseNASError, Diverged
from densenas.graph.running import placed_like, quiet_trial
from densenas.tasks.base import BaseTask
from densenas.tasks.plugin import Counter, Metric, Panel, TaskPlugin
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.data import embedded
from densenas.tasks.sr.data_settings import DataSettings, Degradation, LossSettings
from densenas.tasks.sr.distillation_task import ImageDistillation
from densenas.tasks.sr.enlarging.probing import evaluating, noise
from densenas.tasks.sr.enlarging.tiling import Enlarger
from densenas.tasks.sr.scoring.evaluation import ScoringSet
from densenas.tasks.sr.scoring.luminance_metrics import PERFECT_PSNR, score
from densenas.tasks.sr.task import SuperResolution, example_720p
from densenas.tasks.value_range import UNIT, InRange, ValueRange

USUAL_RANGES: tuple[ValueRange, ...] = (UNIT, (0.0, 255.0), (-1.0, 1.0))
TOLERATED_DB = 3.0
"""Upscalers that invent texture or remove noise score this far under bicubic on clean input."""
_TEST_SIDE = 48
_READING = "Reading images"


class Upscaling(TaskPlugin):
    scale: Annotated[int, Field(ge=2, le=8)] = 2
    data: DataSettings = DataSettings()
    loss: LossSettings = LossSettings()

    metrics: ClassVar = {
        "psnr": Metric("PSNR", "dB", ".2f", higher_is_better=True),
        "ssim": Metric("SSIM", format=".4f"),
        "linf": Metric("L∞", format=".4f"),
    }
    metrics_note = (
        "Means over images, in luminance. More PSNR and SSIM is better, and less L∞, which is the "
        "largest error on a scale of 0 to 1."
    )
    sample, validates_on, costs_are_for = "image", "central crops of images", "720p"
    locations = ("data.train", "data.val", "data.cache")
    retraining_keys: ClassVar = {"data.patch": "data.retrain_patch"}
    # Not the kernels, which pictures that bring their own reductions refuse.
    inherited_keys = (
        *(f"data.{key}" for key in Degradation.model_fields if key != "kernels"),
        *(f"loss.{key}" for key in LossSettings.model_fields),
        *("data.candidates", "data.dithered"),
    )
    panel_files = r"crops\.pdf|crop-\d+-[a-z-]+\.png"

    def build(self, original: Callable[[], nn.Module], progress: Counter) -> BaseTask:
        reading = partial(progress, _READING)
        if self.has_teacher():
            return ImageDistillation(original(), self.scale, self.data, self.loss, progress=reading)
        return SuperResolution(self.scale, self.data, self.loss, progress=reading)

    @classmethod
    def suited_to(cls, network: nn.Module) -> Self | None:
        with suppress(Exception), evaluating(network), quiet_trial():
            _, channels, height, width = network(placed_like(network, noise(48))).shape
            if channels == 3 and height == width and height % 48 == 0:
                return cls(scale=height // 48)
        return None

    def title(self) -> str:
        return f"×{self.scale} {'distillation' if self.has_teacher() else 'super-resolution'}"

    def space_options(self) -> dict[str, Any]:
        return {"scale": self.scale}

    def examples(self) -> tuple[tuple[Tensor], tuple[Tensor]]:
        return (torch.empty(1, 3, 48, 48),), example_720p(self.scale)

    def value_range(self, trained: nn.Module, asked: ValueRange | None) -> tuple[ValueRange, str]:
        return _fitting_range(trained, self.scale, asked, is_teacher=self.has_teacher())

    def shows_private_samples(self) -> bool:
        return bool(self.data.train or self.data.val)

    def for_scoring(self) -> Self:
        cache = self.data.cache if self.data.cache and self.data.cache.is_dir() else None
        return self.but(data=self.data.but(zooms=(), generated=0, cache=cache))

    def baselines(self) -> dict[str, nn.Module]:
        return {"bicubic": Bicubic(self.scale)}

    def test_set(self, folder: Path, progress: Counter) -> ScoringSet:
        reading = partial(progress, _READING)
        return ScoringSet(folder, self.scale, cache=self.data.cache, progress=reading)

    def panels(self, model: nn.Module, task: Any, tests: Sequence[Any]) -> list[Panel]:
        from densenas.tasks.sr.scoring.crops import crops_panel  # matplotlib is slow to import

        return [crops_panel(model, self.scale, task, tests)] if task or tests else []


class Distilling(Upscaling):
    perfect_score = PERFECT_PSNR


def _fitting_range(
    network: nn.Module, scale: int, asked: ValueRange | None, *, is_teacher: bool
) -> tuple[ValueRange, str]:
    """`asked`, or the usual range in which `network` does best, and what to tell the user."""
    pair = embedded.TRAINING[0].read(scale)
    start, end = 60 // scale, 60 // scale + _TEST_SIDE  # from the astronaut's face down
    small = pair.small[start:end, 160 // scale :][:, :_TEST_SIDE]
    large = pair.large[start * scale : end * scale, 160 // scale * scale :][:, : _TEST_SIDE * scale]

    def psnr(model: nn.Module) -> float:
        try:
            return score(Enlarger(model, scale)(small), large, scale)["psnr"]
        except Diverged:
            return -math.inf

    bicubic = psnr(Bicubic(scale))
    leads = {
        bounds: psnr(InRange(network, *bounds)) - bicubic
        for bounds in ([asked] if asked else USUAL_RANGES)
    }
    # A network without biases does alike in every range, and then the first one stays.
    best = next(bounds for bounds in leads if leads[bounds] >= max(leads.values()) - 0.1)
    lead, who = leads[best], "teacher" if is_teacher else "trained network"
    verdict = f"{abs(lead):.1f} dB {'over' if lead >= 0 else 'under'} bicubic on a test photograph"
    if asked or lead >= -TOLERATED_DB:
        return best, f"The {who}, in the range {best[0]:g}..{best[1]:g}, is {verdict}."
    if not is_teacher:
        return UNIT, f"The {who} is {verdict}, at best."
    raise DenseNASError(
        f"In 0..1, 0..255 and -1..1 the teacher is at best {verdict}. Check --weights.\n"
        "If they are right, give the values that it takes, as in --set 'range=[0, 1]'."
    )
