"""What a file says of its lossy compression, and what its pixels show whatever it says."""

import io
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from scipy.fft import dct

_SIDE, _PATCHES = 56, 5
"""Blocks are taken from a grid of 5×5 patches, so that a large picture costs no more."""
_LEVELS = 3.0
"""A coefficient under this counts as nearly zero, as after a later save at a high quality."""
_DCT = dct(np.eye(8, dtype=np.float32), axis=0, norm="ortho")[1:]
"""Without its constant row: a long straight edge, as in a diagram, would pass for a grid."""


def jpeg_quality(path: Path) -> int | None:
    """From 1 to 100: the libjpeg quality whose luma table is nearest to the file's.

    None unless the file is a JPEG with a readable header, whatever its suffix.
    """
    try:
        with JpegImageFile(path) as jpeg:
            *_, table = jpeg.layer[0]
            steps = np.maximum(jpeg.quantization[table], 1)
    except (OSError, SyntaxError, ValueError, LookupError):
        return None
    # Cameras and editors have tables of their own. Most of a picture is in the low frequencies.
    frequencies = np.add.outer(range(8), range(8)).ravel()
    distances = np.square(np.log(_libjpeg_tables() / steps)) @ (1 / (1 + frequencies))
    return int(distances.argmin()) + 1


@cache
def _libjpeg_tables() -> np.ndarray:
    """100×64: the luma quantisation steps of each quality."""
    tables = []
    for quality in range(1, 101):
        Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
        file.seek(0)
        tables.append(JpegImageFile(file).quantization[0])
    return np.array(tables)


def jpeg_grid_strength(rgb: np.ndarray) -> float:
    """From 0 to 1: how much sparser the 8×8 DCT is at its best offset than at the others.

    JPEG zeroes coefficients on its grid alone, and a crop only moves that grid. It is 0 for a
    picture that is too small or too flat to tell.
    """
    if min(rgb.shape[:2]) < _SIDE + 7:
        return 0
    windows = sliding_window_view(rgb, (_SIDE + 7, _SIDE + 7), (0, 1))
    starts = (np.linspace(0, n - 1, _PATCHES, dtype=int) // 8 * 8 for n in windows.shape[:2])
    windows = windows[np.ix_(*map(np.unique, starts))]
    luma = np.einsum("abcyx,c->abyx", windows, np.array([0.299, 0.587, 0.114], np.float32))
    coefficients = sliding_window_view(sliding_window_view(luma, 8, 3) @ _DCT.T, 8, 2) @ _DCT.T
    detail = np.log1p(np.square(coefficients / _LEVELS)).mean((-2, -1))
    detail = detail.reshape(-1, 8, _SIDE // 8, 8)
    # Drawings have grids too. On theirs most blocks are flat, or four pixels on is as good.
    counts = (detail > 1e-3).sum((0, 2))
    if counts.min() < max(16, np.median(counts) / 3):
        return 0
    by_offset = detail.sum((0, 2)) / counts
    best = by_offset.argmin()
    others = min(np.median(by_offset), np.roll(by_offset, (4, 4), (0, 1)).flat[best])
    return float(1 - by_offset.flat[best] / others)


def bytes_as_jpeg(rgb: np.ndarray, quality: int = 90) -> int:
    Image.fromarray(rgb).save(file := io.BytesIO(), "JPEG", quality=quality, optimize=True)
    return file.tell()
