"""Cutting batches of patches out of images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from densenas.sr.pairs import Pair

_PIXEL = np.dtype("V3")
"""Moving a pixel as one item makes flips several times quicker."""


@dataclass(frozen=True)
class Patches:
    """Random crops, flipped and turned, with `share` of them taken from `generated`."""

    pairs: Sequence[Pair]
    scale: int
    side: int
    generated: Sequence[Pair] = ()
    share: float = 0

    def draw(self, count: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Small and large patches as N×3×H×W in 0..1, channels last."""
        side, scale = self.side, self.scale
        small = np.empty((count, side, side, 3), np.uint8)
        large = np.empty((count, side * scale, side * scale, 3), np.uint8)
        for row, (kind, which, down, across, turn) in enumerate(random.random((count, 5)).tolist()):
            pool = self.generated if kind < self.share else self.pairs
            pair = pool[int(which * len(pool))]
            top = int(down * (pair.small.shape[0] - side + 1))
            left = int(across * (pair.small.shape[1] - side + 1))
            _cut(pair.small, top, left, int(turn * 8), into=small[row])
            _cut(pair.large, top * scale, left * scale, int(turn * 8), into=large[row])
        return _as_floats(small), _as_floats(large)


def _cut(image: np.ndarray, top: int, left: int, symmetry: int, into: np.ndarray) -> None:
    patch = image[top : top + len(into), left : left + len(into)].view(_PIXEL)
    patch = patch[:: -1 if symmetry & 1 else 1, :: -1 if symmetry & 2 else 1]
    into.view(_PIXEL)[:] = patch.swapaxes(0, 1) if symmetry & 4 else patch


def _as_floats(patches: np.ndarray) -> Tensor:
    return torch.from_numpy(np.divide(patches, 255, dtype=np.float32)).permute(0, 3, 1, 2)
