"""Upscalers: the shipped models, model files, run folders, and checkpoints that spandrel knows."""

import itertools
import math
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor, nn

from densenas.sources.data import SampledData
from densenas.sources.source import (
    BATCH_SIZE,
    LazyBatches,
    ModelSource,
    grouped,
    in_unit_range,
    opened,
)

CROP = 64
"""The side of a sample. Most upscalers are trained on this, and windows of attention divide it."""


class UpscalerSource(ModelSource):
    expects = "float32 N×3×H×W: RGB in 0..1, at any size."

    def __init__(self, name: str, model: nn.Module, space: str | None) -> None:
        self.name, self.model, self._space = name, model, space

    def preprocess(self, items: list[Any]) -> Tensor:
        return in_unit_range(items)

    def picture_batches(self, data: SampledData) -> LazyBatches:
        """A few pictures give many samples."""
        each = math.ceil(data.wanted / len(data.items))
        return LazyBatches(
            grouped(data.items, math.ceil(BATCH_SIZE / each)),
            lambda paths: self.preprocess(
                [x for file in paths for x in _crops(opened(file), each)]
            ),
        )

    def loading_code(self, out: Path) -> str:
        return f"densenas.load({str(out)!r}{f', {self._space!r}' * bool(self._space)})"


def _crops(picture: Image.Image, most: int) -> list[Image.Image]:
    """They never overlap, so that one which judges the result shares no pixel with another."""
    if min(picture.size) < CROP:
        picture = ImageOps.fit(picture, (CROP, CROP))
    corners = list(itertools.product(*(range(0, side - CROP + 1, CROP) for side in picture.size)))
    chosen = random.Random(picture.tobytes()[:4096]).sample(corners, min(most, len(corners)))
    return [picture.crop((left, top, left + CROP, top + CROP)) for left, top in chosen]
