"""Running a model over an image of any size, in tiles that leave no seams."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from densenas.deploy.inference import for_inference
from densenas.deploy.runtimes.onnx import in_onnx_runtime
from densenas.errors import Diverged
from densenas.graph.running import MemoryFormat, placed_like
from densenas.tasks.sr.data.cache import Progress
from densenas.tasks.sr.enlarging import probing
from densenas.tasks.sr.enlarging.probing import ODD_SIDE, Cuts, evaluating, noise, rounded_up
from densenas.tasks.sr.formats.reading import white_of

_WHOLE_PIXELS = 384**2
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

_UNSEEN = 1 / 16
"""The share of a level that a cut may change in noise. The margin is for harsher pictures."""

_FADE = probing.MAX_REACH // 2
"""No overlap is enough for a model that pools its whole tile, so tiles are blended over this."""

_TORCH_TILE = 256
_ONNX_TILE = 144
"""Its activations stay in the CPU's cache, which saves more than the extra overlap costs."""

_WORTH_TRACING = 8e10
"""Pixels × parameters, about the MACs, from which ONNX Runtime repays its start on one
thread. More threads hasten the network and not the start."""

Network = Callable[[np.ndarray], np.ndarray]
"""From 1×3×H×W to 1×3×sH×sW, both float32 in 0..1."""


class Enlarger:
    """Applies an RGB model to grey or RGB pixels of 8 or 16 bits, in bounded memory.

    Args:
        tile: the side of a tile without its overlap. It is best left to follow from the overlap.
        frozen: the model will not change, so a faster copy of it may run instead.
    """

    def __init__(
        self, model: nn.Module, scale: int, tile: int | None = None, *, frozen: bool = False
    ) -> None:
        self.scale = scale
        self.tile = tile
        with evaluating(model):
            self.multiple = probing.size_multiple(model, scale)
        example = placed_like(model, noise(ODD_SIDE * self.multiple))
        self.model = for_inference(model, example) if frozen else model
        self._layout = MemoryFormat(self.model, (example,), modes=[False])
        self.channels_last = self._layout.channels_last
        self._network: Network = self._in_torch
        self._side = _TORCH_TILE
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        may_trace = frozen and parameters and example.is_cpu and example.dtype == torch.float32
        worth = _WORTH_TRACING * min(torch.get_num_threads(), 4)
        self._pixels_before_tracing = worth / parameters if may_trace else math.inf

    def expect(self, pixels: int) -> None:
        """Moves the model to ONNX Runtime once all the pixels announced so far repay that."""
        self._pixels_before_tracing -= pixels
        if self._pixels_before_tracing <= 0:
            self._pixels_before_tracing = math.inf
            example, check = (noise(side * self.multiple) for side in (ODD_SIDE, 22))
            check = check[..., : 17 * self.multiple].contiguous()
            if network := in_onnx_runtime(self.model, example, check):
                self._network, self._side = network, _ONNX_TILE

    def overlap(self, white: int = 255) -> int:
        """How far a cut shows, in pictures whose levels go up to `white`."""
        shown = (n for n, error in enumerate(self._cuts.errors, 1) if not error < _UNSEEN / white)
        return rounded_up(max(shown, default=0), self._cuts.grid)

    @cached_property
    def _cuts(self) -> Cuts:
        with evaluating(self.model):
            return probing.cuts(self.model, self.scale, self.multiple)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        height, width, channels = pixels.shape
        out = np.empty((height * self.scale, width * self.scale, channels), pixels.dtype)
        top = 0
        for band in self.bands(pixels):
            out[top : top + len(band)] = band
            top += len(band)
        return out

    def bands(self, pixels: np.ndarray, progress: Progress | None = None) -> Iterator[np.ndarray]:
        """The result from top to bottom, a row of tiles at a time."""
        height, width, channels = pixels.shape
        self.expect(height * width)
        white = white_of(pixels)
        whole = self.tile is None and height * width <= _WHOLE_PIXELS
        rows, columns = (self._spans(length, whole, white) for length in (height, width))
        held = np.empty((0, width * self.scale, channels), pixels.dtype)
        for row, (read_rows, keep_rows, write_rows) in enumerate(rows):
            band = np.empty((write_rows.stop - write_rows.start, *held.shape[1:]), pixels.dtype)
            written = 0
            for done, (read, keep, write) in enumerate(columns, row * len(columns) + 1):
                output = self._network(self._images(pixels[read_rows, read], white))
                earlier, written = band[:, write.start : written].copy(), write.stop
                _store(output[0, :, keep_rows, keep], white, band[:, write])
                _fade_in(band[:, write].swapaxes(0, 1), earlier.swapaxes(0, 1), self.scale)
                if progress:
                    progress(done, len(rows) * len(columns))
            _fade_in(band, held, self.scale)
            next_top = rows[row + 1][2].start if row + 1 < len(rows) else write_rows.stop
            finished, held = np.split(band, [next_top - write_rows.start])
            yield finished

    def _spans(self, length: int, whole: bool, white: int) -> list[tuple[slice, slice, slice]]:
        """Along one axis: what a tile reads, what is kept of its result, and where that goes."""
        overlap, grid = (0, 1) if whole else (self.overlap(white), self._cuts.grid)
        longest = length if whole else self.tile or min(max(4 * overlap, self._side), 512)
        step = rounded_up(math.ceil(length / math.ceil(length / longest)), grid)  # All alike.
        fade = _FADE if overlap >= probing.MAX_REACH else 0
        spans = []
        for start, stop in pairwise([*range(0, length, step), length]):
            first, last = max(start - overlap, 0), min(stop + fade, length)
            keep = slice((start - first) * self.scale, (last - first) * self.scale)
            write = slice(start * self.scale, last * self.scale)
            spans.append((slice(first, stop + overlap), keep, write))
        return spans

    def _images(self, pixels: np.ndarray, white: int) -> np.ndarray:
        below, right = (-side % self.multiple for side in pixels.shape[:2])
        if below or right:
            pixels = np.pad(pixels, ((0, below), (0, right), (0, 0)), "edge")
        images = np.empty((1, 3, *pixels.shape[:2]), np.float32)
        return np.divide(pixels.transpose(2, 0, 1), white, out=images, dtype=np.float32)

    def _in_torch(self, images: np.ndarray) -> np.ndarray:
        with evaluating(self.model):
            output = self.model(self._layout(placed_like(self.model, torch.from_numpy(images))))
        return output.float().cpu().numpy()


def _fade_in(new: np.ndarray, old: np.ndarray, scale: int) -> None:
    """The first rows of `new` become a linear blend, from `old` to themselves."""
    for number, row in enumerate(old):
        share = (number + 0.5) / (_FADE * scale)
        new[number] = np.rint(share * new[number] + (1 - share) * row)


def _store(colour: np.ndarray, white: int, out: np.ndarray) -> None:
    """Rounds 3×H×W in 0..1 to H×W×C levels. In NumPy: torch's threads would spin on afterwards."""
    if not np.isfinite(colour).all():
        raise Diverged("The model's output is not finite. Train it again at a lower rate.")
    colour = colour.clip(0, 1)
    if out.shape[2] == 1:
        colour = (colour * _LUMA[:, None, None]).sum(axis=0, keepdims=True)
    colour *= white
    for channel, plane in enumerate(np.rint(colour, out=colour)):
        out[..., channel] = plane
