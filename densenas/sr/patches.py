"""Cutting batches of patches out of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from densenas.sr.pairs import Pair

_CHANNEL_ORDERS = np.array(list(permutations(range(3))))
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Patches:
    """Random crops, flipped and turned, with `share` of them taken from `generated`."""

    pairs: Sequence[Pair]
    scale: int
    side: int
    generated: Sequence[Pair] = ()
    share: float = 0
    recolour: float = 0

    def draw(
        self, count: int, random: np.random.Generator, device: torch.device = _CPU
    ) -> tuple[Tensor, Tensor]:
        """Small and large patches as N×3×H×W in 0..1, channels last.

        The host only copies rows of bytes. All else is done on `device`, so that a GPU never waits.
        """
        draws = random.random((count, 5))
        looks = np.zeros((count, 5), np.int64)  # symmetry, order of the channels, negative
        recoloured = random.random(count) < self.recolour
        looks[:, 0] = draws[:, 4] * 8
        looks[:, 1:4] = _CHANNEL_ORDERS[recoloured * random.integers(6, size=count)]
        looks[:, 4] = recoloured * random.integers(2, size=count)
        pinned = device.type == "cuda"
        host = [*self._cut(draws, pinned), torch.from_numpy(looks)]
        small, large, how = (
            (x.pin_memory() if pinned else x).to(device, non_blocking=pinned) for x in host
        )
        return self._varied(small, how), self._varied(large, how)

    def _cut(self, draws: np.ndarray, pinned: bool) -> list[Tensor]:
        side, k = self.side, self.scale
        batches = [
            torch.empty(len(draws), n, n, 3, dtype=torch.uint8, device=_CPU, pin_memory=pinned)
            for n in (side, side * k)
        ]
        small, large = (batch.numpy() for batch in batches)
        for row, (kind, which, down, across, _) in enumerate(draws.tolist()):
            pool = self.generated if kind < self.share else self.pairs
            pair = pool[int(which * len(pool))]
            top = int(down * (pair.small.shape[0] - side + 1))
            left = int(across * (pair.small.shape[1] - side + 1))
            small[row] = pair.small[top : top + side, left : left + side]
            large[row] = pair.large[top * k : (top + side) * k, left * k : (left + side) * k]
        return batches

    def _varied(self, patches: Tensor, looks: Tensor) -> Tensor:
        sources = _symmetries(patches.shape[1], patches.device).index_select(0, looks[:, 0])
        pixels = patches.flatten(1, 2)
        pixels = pixels.gather(1, sources[:, :, None].expand_as(pixels))
        if self.recolour:
            pixels = pixels.gather(2, looks[:, None, 1:4].expand_as(pixels))
            pixels = torch.where(looks[:, 4, None, None].bool(), 255 - pixels, pixels)
        return pixels.view_as(patches).float().div_(255).permute(0, 3, 1, 2)


@cache
def _symmetries(side: int, device: torch.device) -> Tensor:
    """For each of a square's eight symmetries, where each of its pixels comes from."""
    square = torch.arange(side * side, device=device).view(side, side)
    flips = torch.stack([square, square.flip(0), square.flip(1), square.flip(0, 1)])
    return torch.cat([flips, flips.mT]).flatten(1)
