"""Cutting batches of patches out of images."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import count, permutations

import numpy as np
import torch
from torch import Tensor

from densenas.tasks.sr.data.degradations import degraded
from densenas.tasks.sr.data.dithering import dither
from densenas.tasks.sr.data.pairs import Pair
from densenas.tasks.sr.data_settings import Degradation

_BATCHES_AHEAD = 4
_CHANNEL_ORDERS = np.array(list(permutations(range(3))))
_CPU = torch.device("cpu")
_CLEAN = Degradation()


@dataclass(frozen=True)
class Crops:
    """Rows of bytes as they lie in the images, and what is to become of each patch."""

    small: np.ndarray
    large: np.ndarray
    symmetries: np.ndarray
    colours: np.ndarray | None
    """The order of the three channels, and whether to take the negative."""
    is_dithered: np.ndarray | None

    def finished(self, device: torch.device = _CPU) -> tuple[Tensor, ...]:
        """N×3×H×W in 0..1, channels last, and then `is_dithered` if any may be.

        They are made on `device`: a host could not keep up with a GPU.
        """

        def sent(array: np.ndarray) -> Tensor:
            tensor = torch.from_numpy(array)
            return tensor if device == _CPU else tensor.pin_memory().to(device, non_blocking=True)

        symmetries = sent(self.symmetries)
        colours = None if self.colours is None else sent(self.colours)[:, None]

        def varied(patches: Tensor) -> Tensor:
            sources = _pixel_sources(patches.shape[1], device).index_select(0, symmetries)
            pixels = patches.flatten(1, 2)
            pixels = pixels.gather(1, sources[..., None].expand_as(pixels))
            if colours is not None:
                pixels = pixels.gather(2, colours[..., :3].expand_as(pixels))
                pixels ^= 255 * colours[..., 3:].byte()
            return pixels.view_as(patches).float().div_(255).permute(0, 3, 1, 2)

        marks = () if self.is_dithered is None else (sent(self.is_dithered),)
        return varied(sent(self.small)), varied(sent(self.large)), *marks


@dataclass(frozen=True)
class Patches:
    """Random crops, flipped and turned, with `share` of them taken from `generated`."""

    pairs: Sequence[Pair]
    scale: int
    side: int
    generated: Sequence[Pair] = ()
    share: float = 0
    recolour: float = 0
    degradation: Degradation = _CLEAN
    candidates: int = 1
    """Each patch is the most detailed of this many."""

    def cut(self, batch: int, random: np.random.Generator, dithered: float = 0) -> Crops:
        side, k = self.side, self.scale
        small, large = (np.empty((batch, n, n, 3), np.uint8) for n in (side, side * k))
        draws = random.random((batch, self.candidates, 5))
        for row, draw in enumerate(draws.tolist()):
            pool = self.generated if draw[0][0] < self.share else self.pairs
            crops = [self._crop(pool, which, down, across) for _, which, down, across, _ in draw]
            if len(crops) > 1:
                crops.sort(key=lambda crop: _detail(crop[0]))
            small[row], large[row] = crops[-1]
        symmetries = (draws[:, 0, 4] * 8).astype(np.int64)
        colours = self._colours(batch, random)
        for row in range(batch if self.degradation.degrades else 0):
            # JPEG treats luma and chroma differently, so colours must change before it.
            if colours is not None and (colours[row] != (0, 1, 2, 0)).any():
                for patches in (small, large):
                    patches[row] = patches[row][..., colours[row, :3]] ^ 255 * colours[row, 3]
            small[row] = degraded(small[row], large[row], self.degradation, random, is_patch=True)
        colours = None if self.degradation.degrades else colours
        if not dithered:
            return Crops(small, large, symmetries, colours, None)
        is_dithered = random.random(batch) < dithered
        for row in np.flatnonzero(is_dithered).tolist():
            dither(small[row], large[row], random)
        return Crops(small, large, symmetries, colours, is_dithered)

    def _crop(
        self, pool: Sequence[Pair], which: float, down: float, across: float
    ) -> tuple[np.ndarray, np.ndarray]:
        pair, side, k = pool[int(which * len(pool))], self.side, self.scale
        top = int(down * (pair.small.shape[0] - side + 1))
        left = int(across * (pair.small.shape[1] - side + 1))
        return (
            pair.small[top : top + side, left : left + side],
            pair.large[top * k : (top + side) * k, left * k : (left + side) * k],
        )

    def _colours(self, batch: int, random: np.random.Generator) -> np.ndarray | None:
        if not self.recolour:
            return None
        chosen = random.random(batch) < self.recolour
        orders = _CHANNEL_ORDERS[chosen * random.integers(6, size=batch)]
        return np.column_stack([orders, chosen * random.integers(2, size=batch)])


def _detail(patch: np.ndarray) -> int:
    """The size of green's mixed second difference, which plain edges along an axis do not raise."""
    return int(np.abs(np.diff(np.diff(patch[..., 1].astype(np.int16), axis=0), axis=1)).sum())


def cut_ahead(cut: Callable[[int], Crops], start: int) -> Iterator[Crops]:
    """Images that are not in memory are read from disk during the steps before."""
    pool = ThreadPoolExecutor(_BATCHES_AHEAD)  # its threads end when it is collected

    def begun(number: int) -> Callable[[], Crops]:
        try:
            return pool.submit(cut, number).result
        except RuntimeError:  # no pool takes work once the main thread has ended
            return partial(cut, number)

    coming = deque(begun(start + n) for n in range(_BATCHES_AHEAD))
    for number in count(start + _BATCHES_AHEAD):
        yield coming.popleft()()
        coming.append(begun(number))


@cache
def _pixel_sources(side: int, device: torch.device) -> Tensor:
    """For each of a square's eight symmetries, where each of its pixels comes from."""
    square = torch.arange(side * side, device=device).view(side, side)
    flips = torch.stack([square, square.flip(0), square.flip(1), square.flip(0, 1)])
    return torch.cat([flips, flips.mT]).flatten(1)
