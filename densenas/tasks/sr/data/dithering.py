"""Checks, stripes and dithering, as in screenshots and print.

No reduction of a photograph makes them, so a network that never saw one paints it in false colours.
"""

import numpy as np
from PIL import Image

_LEAST_CONTRAST = 48
"""In levels. Photographs have fainter patterns of their own, which must still be sharpened."""
_BAYER = np.array([[0, 2], [3, 1]])


def dither(small: np.ndarray, large: np.ndarray, random: np.random.Generator) -> None:
    """Paints a rectangle of both square patches in place: the same pixels, larger in `large`."""
    side, scale = len(small), len(large) // len(small)
    starts = random.integers(-side // 2, side // 2, 2).clip(0)
    ends = (starts + random.integers(side // 4, 3 * side // 2, 2, endpoint=True)).clip(0, side)
    area = tuple(map(slice, starts, ends))
    small[area] = _inks(random)[_pattern(small[..., 1], random).astype(int)][area]
    large[tuple(map(slice, scale * starts, scale * ends))] = (
        small[area].repeat(scale, 0).repeat(scale, 1)
    )


def _inks(random: np.random.Generator) -> np.ndarray:
    """Black and white, two greys, or two colours."""
    kind = random.random()
    if kind < 0.4:
        return np.array([[0] * 3, [255] * 3])
    levels = np.sort(random.integers(256 - _LEAST_CONTRAST, size=(2, 1 if kind < 0.85 else 3)), 0)
    return (levels + np.array([[0], [_LEAST_CONTRAST]])).repeat(3 // levels.shape[1], 1)


def _pattern(picture: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Where the second ink goes."""
    side = len(picture)
    down, across = np.indices(picture.shape) + random.integers(8, size=(2, 1, 1))
    left, right = random.uniform(0, 255, 2)
    ramp = np.linspace(left, right, side)[None].repeat(side, 0)
    tones = [picture, ramp, ramp * 0 + ramp[0, 0]][random.integers(3)]
    match random.choice(["checks", "stripes", "tiles", "ordered", "diffused", "noise"]):
        case "checks":
            height, width = random.choice([1, 1, 1, 1, 2], 2)
            return (down // height + across // width) % 2
        case "stripes":
            return (across + random.integers(2) * down) % random.choice([2, 2, 3, 4]) == 0
        case "tiles":
            tile = random.integers(2, size=random.integers(2, 5, 2))
            return tile[down % len(tile), across % tile.shape[1]]
        case "ordered":
            ranks = [_BAYER[(down >> n) % 2, (across >> n) % 2] / 4 ** (n + 1) for n in range(3)]
            return tones > 255 * sum(ranks[: random.integers(1, 4)])
        case "diffused":
            return np.asarray(Image.fromarray(tones.astype(np.uint8)).convert("1"))
    return tones > random.uniform(0, 255, picture.shape)
