"""Crops as pictures: error maps, single panels, and one labelled sheet of them all."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image

from densenas.viz.canvas import printable
from densenas.viz.figure import encoded, styled

_ERRORS = colormaps["magma"]
_PANEL_PIXELS = 384
_SIDE, _GAP, _CAPTION, _MARGIN = 1.3, 0.06, 0.24, 0.24  # inches


@dataclass(frozen=True)
class SheetCell:
    name: str
    caption: str
    pixels: np.ndarray


def error_map(error: np.ndarray, ceiling: float) -> np.ndarray:
    return _ERRORS(np.minimum(error / ceiling, 1), bytes=True)[..., :3]


def error_colours(count: int = 9) -> list[str]:
    """From no error to the ceiling."""
    return [to_hex(colour) for colour in _ERRORS(np.linspace(0, 1, count))]


def png(pixels: np.ndarray) -> bytes:
    """With each pixel a square, so that no viewer smooths what is to be compared."""
    zoom = max(_PANEL_PIXELS // max(pixels.shape[:2]), 1)
    Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def sheet_pdf(rows: Sequence[tuple[str, Sequence[SheetCell]]], ceiling: float) -> bytes:
    """A row of panels for each named image, over the key to the error maps."""
    width = _MARGIN + max(len(panels) for _, panels in rows) * (_SIDE + _GAP)
    height = _GAP + len(rows) * (_SIDE + _CAPTION) + 0.25
    with styled(width, height, laid_out=False) as figure:
        page = figure.add_axes((0, 0, 1, 1))
        page.set_axis_off()

        def place(pixels: np.ndarray, left: float, top: float, size: tuple[float, float]) -> None:
            extent = (left, left + size[0], top + size[1], top)
            page.imshow(pixels, extent=extent, interpolation="none", aspect="auto")

        for row, (name, panels) in enumerate(rows):
            top = _GAP + row * (_SIDE + _CAPTION)
            label = printable(name if len(name) <= 22 else f"…{name[-21:]}")
            page.text(0.12, top + _SIDE / 2, label, size=7, rotation=90, ha="center", va="center")
            for column, panel in enumerate(panels):
                left = _MARGIN + column * (_SIDE + _GAP)
                place(panel.pixels, left, top, (_SIDE, _SIDE))
                page.text(left + _SIDE / 2, top + _SIDE + 0.14, panel.caption, size=7, ha="center")
        left, top = width - _SIDE - 0.3, height - 0.2
        place(error_map(np.linspace(0, 1, 256)[None], 1), left, top, (_SIDE, 0.1))
        page.text(left - 0.05, top + 0.09, "Error in luminance, of 255:  0", size=7, ha="right")
        page.text(left + _SIDE + 0.05, top + 0.09, f"{ceiling:g}", size=7)
        page.set(xlim=(0, width), ylim=(height, 0))
        return encoded(figure, ["pdf"])["pdf"]
