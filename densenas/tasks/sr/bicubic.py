"""Bicubic resizing as MATLAB's `imresize` does it, which is how the benchmarks were made."""

import numpy as np
import torch
from torch import Tensor, nn

_COLUMNS_AT_ONCE = 256


def reduce(pixels: np.ndarray, scale: int) -> np.ndarray:
    """An 8-bit H×W×C image made `scale` times smaller, after `crop_to_multiple`."""
    height, width = pixels.shape[0] // scale, pixels.shape[1] // scale
    return resize(crop_to_multiple(pixels, scale), height, width)


def crop_to_multiple(pixels: np.ndarray, scale: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    return pixels[: height - height % scale, : width - width % scale]


def resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes an 8-bit H×W×C image: height first, rounded and clamped after each pass."""
    tall = _resize_rows(pixels, height)
    return np.ascontiguousarray(_resize_rows(tall.swapaxes(0, 1), width).swapaxes(0, 1))


def zoomed(pixels: np.ndarray, zoom: float) -> np.ndarray:
    height, width = (round(side * zoom) for side in pixels.shape[:2])
    return resize(pixels, height, width)


class Bicubic(nn.Module):
    """Bicubic enlargement as a model: the baseline that every network should beat.

    Like MATLAB, it rounds and clamps after each pass, to the levels of an image of `bits` bits.

    >>> Bicubic(3)(torch.rand(1, 3, 4, 5)).shape
    torch.Size([1, 3, 12, 15])
    """

    def __init__(self, scale: int, bits: int = 8) -> None:
        super().__init__()
        self.scale = scale
        self.white = 2**bits - 1

    def forward(self, images: Tensor) -> Tensor:
        levels = (images * self.white).round()
        return self._enlarge_rows(self._enlarge_rows(levels).mT).mT / self.white

    def _enlarge_rows(self, images: Tensor) -> Tensor:
        rows, weights = _taps(images.shape[-2], images.shape[-2] * self.scale)
        shares = torch.from_numpy(weights).to(images)
        enlarged = images[..., rows[:, 0], :] * shares[:, :1]
        for tap in range(1, rows.shape[1]):
            enlarged += images[..., rows[:, tap], :] * shares[:, tap, None]
        return (enlarged + 0.5).floor().clamp(0, self.white)


def _resize_rows(pixels: np.ndarray, count: int) -> np.ndarray:
    from scipy import sparse  # Here, since `upscale` never needs it.

    rows, weights = _taps(len(pixels), count)
    starts = np.arange(count + 1) * rows.shape[1]
    matrix = sparse.csr_array((weights.ravel(), rows.ravel(), starts), (count, len(pixels)))
    resized = np.empty((count, *pixels.shape[1:]), np.uint8)
    for left in range(0, pixels.shape[1], _COLUMNS_AT_ONCE):
        columns = np.s_[:, left : left + _COLUMNS_AT_ONCE]
        exact = matrix @ pixels[columns].reshape(len(pixels), -1)
        # Casting truncates, so halves round up as in MATLAB, and not to even as in NumPy.
        resized[columns] = (exact + 0.5).clip(0, 255).reshape(resized[columns].shape)
    return resized


def _taps(before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `after` new rows, the old rows that it is made of, and their weights."""
    stretch = max(before / after, 1)  # A wider kernel is what antialiases a reduction.
    centres = (np.arange(after)[:, None] + 0.5) * before / after - 0.5
    rows = np.floor(centres - 2 * stretch).astype(int) + 1 + np.arange(int(np.ceil(4 * stretch)))
    weights = _cubic(np.abs(centres - rows) / stretch)
    rows %= 2 * before
    mirrored = np.minimum(rows, 2 * before - 1 - rows)
    return mirrored, weights / weights.sum(axis=1, keepdims=True)


def _cubic(distance: np.ndarray) -> np.ndarray:
    """Keys' kernel with a = −0.5."""
    near = 1.5 * distance**3 - 2.5 * distance**2 + 1
    far = -0.5 * distance**3 + 2.5 * distance**2 - 4 * distance + 2
    return np.select([distance <= 1, distance < 2], [near, far])
