"""Crops of bicubic, the model and the truth, with maps of their errors."""

import math
from collections.abc import Sequence

import numpy as np
from torch import nn

from densenas.tasks.plugin import Panel, Picture
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.data.pairs import Pair
from densenas.tasks.sr.enlarging.tiling import Enlarger
from densenas.tasks.sr.scoring.evaluation import ScoringSet
from densenas.tasks.sr.scoring.luminance_metrics import luminance, score
from densenas.tasks.sr.task import SuperResolution
from densenas.text import short_names
from densenas.viz import sheet

SHOWN = 3
SIDE = 72
"""Of a crop, in pixels of the output."""
CONTEXT = 24
"""Input pixels that the model sees around a crop."""


def crops_panel(
    model: nn.Module, scale: int, task: SuperResolution, tests: Sequence[ScoringSet]
) -> Panel:
    """Of the test images, or else of the task's validation images."""
    teacher = None if tests else getattr(task, "teacher", None)
    if tests:
        each = math.ceil(SHOWN / len(tests))
        named = zip(tests, short_names([images.folder for images in tests]), strict=True)
        pairs = [(f"{name}/{p.name}", p) for s, name in named for p in _spread(s.pairs, each)]
    else:
        pairs = [(p.name.removesuffix(" at 100%"), p) for p in _spread(task.validation, SHOWN)]
    networks = {"bicubic": Bicubic(scale), "model": model}
    made = [
        _crop(pair, scale, networks | ({"teacher": teacher} if teacher else {}))
        for _, pair in pairs
    ]
    truth = "teacher" if teacher else "truth"
    errors = [{k: np.abs(luminance(c[k]) - luminance(c[truth])) for k in networks} for c in made]
    ceiling = max(
        math.ceil(max(np.percentile(by_network["bicubic"], 98) for by_network in errors)), 1
    )
    rows, pictures = [], {}
    for number, ((name, _), crop, error) in enumerate(zip(pairs, made, errors, strict=True), 1):
        psnr = {k: score(crop[k], crop[truth], 0)["psnr"] for k in networks}
        tiles = [sheet.SheetCell(k, f"{k.title()}, {psnr[k]:.2f} dB", crop[k]) for k in networks]
        tiles.append(sheet.SheetCell(truth, truth.title(), crop[truth]))
        for k in networks:
            colours = sheet.error_map(error[k], ceiling)
            tiles.append(sheet.SheetCell(f"{k}-error", f"{k.title()}'s error", colours))
        rows.append((name, tiles))
        pictures[name] = [
            Picture(f"crop-{number}-{t.name}.png", t.caption, sheet.png(t.pixels)) for t in tiles
        ]
    text = "The most detailed square of each image, chosen with no regard to the model."
    key = "Error in luminance, of 255: 0", sheet.error_colours(), f"{ceiling} or more"
    files = {"crops.pdf": sheet.sheet_pdf(rows, ceiling)}
    return Panel("crops", "Up close", f"{text} PSNR is that of the crop.", pictures, files, key)


def busiest(pixels: np.ndarray, side: int) -> tuple[int, int]:
    """The top and left of the square with the most detail. No model has a say in it.

    >>> pixels = np.zeros((40, 40, 3), np.uint8)
    >>> pixels[25:31:2, 5:11:2] = 255
    >>> busiest(pixels, 8)
    (24, 4)
    """
    grey = pixels[..., 1].astype(np.int16)
    detail = np.abs(np.diff(grey, axis=0))[:, :-1] + np.abs(np.diff(grey, axis=1))[:-1]
    step = max(side // 2, 1)
    tops, lefts = (range(0, length - side + 1, step) for length in grey.shape)
    corners = [(top, left) for top in tops for left in lefts]
    return max(corners, key=lambda at: detail[at[0] : at[0] + side, at[1] : at[1] + side].sum())


def _spread(pairs: Sequence[Pair], count: int) -> list[Pair]:
    """Evenly through the names, whatever the scores."""
    ordered, count = sorted(pairs, key=lambda pair: pair.name), min(count, len(pairs))
    return [ordered[(2 * n + 1) * len(ordered) // (2 * count)] for n in range(count)]


def _crop(pair: Pair, scale: int, networks: dict[str, nn.Module]) -> dict[str, np.ndarray]:
    side = min(SIDE // scale, pair.side)
    top, left = busiest(pair.small, side)
    above, before = min(top, CONTEXT), min(left, CONTEXT)
    seen = pair.small[top - above : top + side + CONTEXT, left - before : left + side + CONTEXT]

    def square(pixels: np.ndarray, top: int, left: int) -> np.ndarray:
        return pixels[top * scale : (top + side) * scale, left * scale : (left + side) * scale]

    made = {k: square(Enlarger(net, scale)(seen), above, before) for k, net in networks.items()}
    return made if "teacher" in made else made | {"truth": square(pair.large, top, left)}
