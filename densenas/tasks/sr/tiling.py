"""Running a model over an image of any size, in tiles that leave no seams."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.errors import Diverged
from densenas.graph.running import placed_like
from densenas.tasks.sr.cache import Progress
from densenas.tasks.sr.probing import evaluating, reach, size_multiple, takes_channels_last

_WHOLE_PIXELS = 384**2
_LUMA = (0.299, 0.587, 0.114)


class Enlarger:
    """Applies an RGB model to grey or RGB pixels of 8 or 16 bits, in bounded memory.

    `tile` is the side of a tile without its overlap. It is best left to follow from the overlap.
    """

    def __init__(self, model: nn.Module, scale: int, tile: int | None = None) -> None:
        self.model = model
        self.scale = scale
        self.tile = tile
        with evaluating(model):
            self.multiple = size_multiple(model, scale)
            self.channels_last = takes_channels_last(model, self.multiple)
        # A strided model may take any size, and still give other values when shifted off its grid.
        self.grid = math.lcm(self.multiple, 8)

    @cached_property
    def overlap(self) -> int:
        with evaluating(self.model):
            return self._on_grid(reach(self.model, self.scale, self.grid))

    def __call__(
        self, pixels: np.ndarray, out: np.ndarray | None = None, progress: Progress | None = None
    ) -> np.ndarray:
        height, width, channels = pixels.shape
        if out is None:
            out = np.empty((height * self.scale, width * self.scale, channels), pixels.dtype)
        whole = self.tile is None and height * width <= _WHOLE_PIXELS
        tiles = list(product(self._spans(height, whole), self._spans(width, whole)))
        with evaluating(self.model):
            for done, (rows, columns) in enumerate(tiles, 1):
                read, keep, write = zip(rows, columns, strict=True)
                out[write] = self._enlarged(pixels[read], keep)
                if progress:
                    progress(done, len(tiles))
        return out

    def _spans(self, length: int, whole: bool) -> Iterator[tuple[slice, slice, slice]]:
        """Along one axis: what a tile reads, what is kept of its result, and where that goes."""
        overlap = 0 if whole else self.overlap
        step = length if whole else self._on_grid(self.tile or min(max(4 * overlap, 256), 512))
        for start in range(0, length, step):
            stop, first = min(start + step, length), max(start - overlap, 0)
            yield (
                slice(first, stop + overlap),
                slice((start - first) * self.scale, (stop - first) * self.scale),
                slice(start * self.scale, stop * self.scale),
            )

    def _enlarged(self, pixels: np.ndarray, keep: tuple[slice, ...]) -> np.ndarray:
        white = np.iinfo(pixels.dtype).max
        images = torch.from_numpy(np.divide(pixels, white, dtype=np.float32))[None]
        images = images.expand(-1, -1, -1, 3).contiguous().permute(0, 3, 1, 2)
        images = self._padded(placed_like(self.model, images))
        output = self.model(images if self.channels_last else images.contiguous())
        colour = output[0].permute(1, 2, 0)[keep].float()
        if not colour.sum().isfinite():
            raise Diverged("The model's output is not finite. Train it again at a lower rate.")
        colour = colour.clamp(0, 1)
        if pixels.shape[2] == 1:
            colour = (colour * colour.new_tensor(_LUMA)).sum(dim=2, keepdim=True)
        return colour.mul_(white).round_().cpu().numpy()

    def _padded(self, images: Tensor) -> Tensor:
        below, right = (-side % self.multiple for side in images.shape[2:])
        return (
            functional.pad(images, (0, right, 0, below), "replicate") if below or right else images
        )

    def _on_grid(self, length: int) -> int:
        return -(-length // self.grid) * self.grid
