"""Crops of bicubic, the model and the truth, with maps of their errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from densenas.report.materials import Materials
from densenas.report.scores import set_names
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.cache import Cache
from densenas.tasks.sr.dataset import Dataset
from densenas.tasks.sr.distillation import ImageDistillation
from densenas.tasks.sr.evaluation import ScoringSet
from densenas.tasks.sr.metrics import luminance, score
from densenas.tasks.sr.pairs import Pair
from densenas.tasks.sr.tiling import Enlarger
from densenas.viz.sheet import Panel, error_map

SHOWN = 3
SIDE = 72
"""Of a crop, in pixels of the output."""
CONTEXT = 24
"""Input pixels that the model sees around a crop."""


@dataclass(frozen=True)
class Crops:
    rows: list[tuple[str, list[Panel]]]
    ceiling: float
    """The error in luminance, of 255, at which every map is brightest."""


def crops(materials: Materials, sets: Sequence[ScoringSet]) -> Crops | None:
    model, setup, teacher = materials.model, materials.setup, None
    if model is None or (scale := model.blueprint.scale) is None:
        return None
    if sets:
        each = math.ceil(SHOWN / len(sets))
        named = zip(sets, set_names([images.folder for images in sets]), strict=True)
        pairs = [(f"{name}/{p.name}", p) for s, name in named for p in _spread(s.pairs, each)]
    elif setup is not None:
        teacher = setup.task.teacher if isinstance(setup.task, ImageDistillation) else None
        data = setup.config.data
        held = Dataset(data, 1 if teacher else scale, 1, Cache(data.cache, None)).validation
        pairs = [(pair.name.removesuffix(" at 100%"), pair) for pair in _spread(held, SHOWN)]
    else:
        return None
    networks = {"bicubic": Bicubic(scale), "model": model.network}
    made = [
        _crop(pair, scale, networks | ({"teacher": teacher} if teacher else {}))
        for _, pair in pairs
    ]
    truth = "teacher" if teacher else "truth"
    errors = [{k: np.abs(luminance(c[k]) - luminance(c[truth])) for k in networks} for c in made]
    ceiling = max(math.ceil(max(np.percentile(own["bicubic"], 98) for own in errors)), 1)
    rows = []
    for (name, _), crop, error in zip(pairs, made, errors, strict=True):
        psnr = {k: score(crop[k], crop[truth], 0)["psnr"] for k in networks}
        panels = [Panel(k, f"{k.title()}, {psnr[k]:.2f} dB", crop[k]) for k in networks]
        panels.append(Panel(truth, truth.title(), crop[truth]))
        for k in networks:
            panels.append(Panel(f"{k}-error", f"{k.title()}'s error", error_map(error[k], ceiling)))
        rows.append((name, panels))
    return Crops(rows, ceiling)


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
