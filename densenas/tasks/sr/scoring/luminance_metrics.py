"""PSNR, SSIM and L∞ on luminance, as the super-resolution literature measures them."""

from collections.abc import Collection, Iterator
from statistics import fmean

import numpy as np

PERFECT_PSNR = 100.0
"""The ceiling, so that a perfect image leaves a mean finite."""

_SSIM_WINDOW = 11
_PIXELS_AT_ONCE = 2**20


def smallest_side(scale: int) -> int:
    """The smallest image that still holds SSIM's window once its border is dropped."""
    return -(-_SSIM_WINDOW // scale) * scale + 2 * scale


def score(made: np.ndarray, truth: np.ndarray, border: int) -> dict[str, float]:
    """Compares two 8-bit H×W×3 images, leaving out `border` pixels at each edge."""
    from skimage.metrics import structural_similarity  # Here, since `upscale` never needs it.

    inner = np.s_[border : truth.shape[0] - border, border : truth.shape[1] - border]
    made, truth = made[inner], truth[inner]
    squares = largest = similarity = 0.0
    for ours, theirs in _luminance_strips(made, truth, overlap=0):
        error = np.abs(ours - theirs)
        squares += np.square(error).sum()
        largest = max(largest, error.max())
    overlap = _SSIM_WINDOW - 1
    for ours, theirs in _luminance_strips(made, truth, overlap):
        similarity += (len(ours) - overlap) * structural_similarity(
            ours, theirs, data_range=255, gaussian_weights=True, use_sample_covariance=False
        )
    relative = squares / (truth.shape[0] * truth.shape[1]) / 255**2
    return {
        "psnr": float(-10 * np.log10(max(relative, 10 ** (-PERFECT_PSNR / 10)))),
        "ssim": float(similarity / (len(truth) - overlap)),
        "linf": float(largest / 255),
    }


def mean_scores(scores: Collection[dict[str, float]]) -> dict[str, float]:
    return {key: fmean(each[key] for each in scores) for key in ("psnr", "ssim", "linf")}


def luminance(pixels: np.ndarray) -> np.ndarray:
    """Y of ITU-R BT.601, from 16 to 235, unrounded."""
    return 16 + pixels @ (np.array([65.481, 128.553, 24.966]) / 255)


def _luminance_strips(
    made: np.ndarray, truth: np.ndarray, overlap: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """SSIM holds a dozen float64 copies of what it is given, so it is given strips."""
    step = max(_PIXELS_AT_ONCE // truth.shape[1], 1)
    for top in range(0, len(truth) - overlap, step):
        rows = slice(top, top + step + overlap)
        yield luminance(made[rows]), luminance(truth[rows])
