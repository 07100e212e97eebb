"""Tiny versions of images, by which a picture is known in another size or encoding."""

import numpy as np

from densenas.tasks.sr.bicubic import resize

_SIDE = 12

_RELATED = 0.9
"""Blur, noise and JPEG leave more correlation than this, and unrelated photographs have less."""

_FLAT_LEVELS = 2


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    return resize(pixels[..., 1:2], _SIDE, _SIDE).ravel()


def patterns(thumbnails: list[np.ndarray]) -> np.ndarray:
    """Rows whose products are the thumbnails' correlations."""
    rows = np.array(thumbnails, np.float32)
    rows -= rows.mean(axis=1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-6)
    return rows


def related(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two thumbnails bear out names which say that one is a reduction of the other."""
    # Flat pictures correlate with nothing, so their levels are compared too.
    close = np.abs(first.astype(int) - second).mean() <= _FLAT_LEVELS
    return bool(close or np.dot(*patterns([first, second])) > _RELATED)
