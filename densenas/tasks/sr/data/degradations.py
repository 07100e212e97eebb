"""What happens to real pictures: other reductions, blur, noise and JPEG, in that order."""

import io
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from densenas.errors import DenseNASError
from densenas.settings import SettingError
from densenas.tasks.sr.data.pairs import Pair
from densenas.tasks.sr.data_settings import Degradation, Kernel

_PILLOW_CHROMA = {444: "4:4:4", 422: "4:2:2", 420: "4:2:0"}
_JPEG_GRID = 16
"""Pixels between the edges of JPEG's blocks of subsampled chroma."""


def named(name: str) -> Degradation:
    """Parts joined by `+`: a kernel, `blur-σ`, `noise-σ`, `jpeg-QUALITY`, `chroma-444`.

    >>> named("lanczos+jpeg-75").jpeg
    (75, 75)
    """
    values: dict[str, Any] = {}
    for part in name.lower().split("+"):
        kind, _, amount = part.strip().partition("-")
        if kind in get_args(Kernel) and not amount:
            kind, amount = "kernels", kind
        elif kind not in ("blur", "noise", "jpeg", "chroma") or not amount:
            kind = ""
        if not kind or kind in values:
            raise DenseNASError(
                f"'{name}' is no degradation. Join with + at most one each of: a kernel "
                f"({', '.join(get_args(Kernel))}), blur-0.5, noise-3, jpeg-75 and chroma-444."
            )
        values[kind] = int(amount) if amount.isdecimal() else amount
    if "chroma" in values and "jpeg" not in values:
        raise DenseNASError(f"'{name}' is no degradation: chroma goes with a part such as jpeg-75.")
    try:
        return Degradation(**values)
    except SettingError as error:
        raise DenseNASError(f"'{name}' is no degradation: {error}") from None


def degraded_pair(pair: Pair, settings: Degradation) -> Pair:
    """For scoring: the draw is seeded by the picture, so every model meets the same input."""
    if not settings.degrades:
        return pair
    random = np.random.default_rng(int(pair.digest, 16))
    return replace(pair, small=degraded(pair.small, pair.large, settings, random))


def degraded(
    small: np.ndarray,
    large: np.ndarray,
    settings: Degradation,
    random: np.random.Generator,
    *,
    is_patch: bool = False,
) -> np.ndarray:
    """One draw from `settings`. `small` is the clean reduction of `large`; both are 8-bit H×W×3.

    A patch gets JPEG's blocks at a random offset, or a network would learn to find them by
    counting from the edge, which it cannot see from inside a picture.
    """
    kernel = settings.kernels[random.integers(len(settings.kernels))]
    if kernel != "bicubic":
        resampling = Image.Resampling[kernel.upper()]
        small = np.asarray(Image.fromarray(large).resize(small.shape[1::-1], resampling))
    if settings.blur and random.random() < settings.blur_share:
        sigma = random.uniform(*settings.blur)
        small = _levels(gaussian_filter(small, sigma, output=np.float32, axes=(0, 1)))
    if settings.noise and random.random() < settings.noise_share:
        sigma = random.uniform(*settings.noise)
        small = _levels(small + sigma * random.standard_normal(small.shape, np.float32))
    if settings.jpeg and random.random() < settings.jpeg_share:
        quality = int(random.integers(*settings.jpeg, endpoint=True))
        chroma = settings.chroma[random.integers(len(settings.chroma))]
        top, left = random.integers(_JPEG_GRID, size=2) if is_patch else (0, 0)
        shifted = np.pad(small, [(top, 0), (left, 0), (0, 0)], "symmetric")
        small = _through_jpeg(shifted, quality, chroma)[top:, left:]
    return small


def _levels(values: np.ndarray) -> np.ndarray:
    return values.round().clip(0, 255).astype(np.uint8)


def _through_jpeg(pixels: np.ndarray, quality: int, chroma: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling=_PILLOW_CHROMA[chroma])
    return np.array(Image.open(file, formats=["JPEG"]))
