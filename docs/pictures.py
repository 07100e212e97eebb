"""Draws the manual's pictures from the shipped models: python docs/pictures.py"""

from pathlib import Path

import numpy as np
import skimage

import densenas
from densenas.cli.app import execute
from densenas.models.cards import cards
from densenas.tasks.sr.bicubic import Bicubic, crop_to_multiple, reduce
from densenas.tasks.sr.tiling import Enlarger
from densenas.viz.figure import chart, describe, note
from densenas.viz.style import BLUE, MUTED, short_number

DOCS = Path(__file__).parent

PUBLISHED = {
    "FSRCNN": (12_000, 37.00),
    "SRCNN": (57_000, 36.66),
    "SMFANet": (186_000, 38.04),
    "PAN": (261_000, 38.00),
    "ASDCN": (364_000, 37.91),
    "CARN-M": (412_000, 37.53),
    "VDSR": (665_000, 37.53),
}
"""Parameters and PSNR on Set5 at ×2, as their authors give them."""


def field() -> None:
    ours = {card.name: (card.params, card.psnr["Set5"]) for card in cards() if card.scale == 2}
    with chart(DOCS / "field.png", 6.4, 3.8) as figure:
        axes = figure.subplots()
        for label, points, colour in [("published", PUBLISHED, MUTED), ("densenas", ours, BLUE)]:
            axes.plot(*zip(*points.values(), strict=True), "o", color=colour, label=label)
            for name, point in points.items():
                note(axes, name, point, (-10 if name == "SMFANet" else 0, 10), colour)
        axes.set(xscale="log", xlim=(8_000, 1_000_000), ylim=(36.5, 38.25))
        axes.xaxis.set_major_formatter(lambda value, _: short_number(value))
        describe(axes, "", "Parameters", "PSNR on Set5 at ×2 (dB)")
        axes.legend(loc="upper left")


def before_and_after(scale: int = 4) -> None:
    """NASA's portrait of Eileen Collins is in the public domain, and trained no shipped model."""
    original = crop_to_multiple(skimage.data.astronaut(), scale)
    small, window = reduce(original, scale), np.s_[12:332, 84:404]
    panels = {
        f"Bicubic ×{scale}": Enlarger(Bicubic(scale), scale)(small),
        f"densenas ×{scale}": Enlarger(densenas.load(f"x{scale}"), scale)(small),
        "Original": original,
    }
    with chart(DOCS / "before-after.png", 5.4, 2.15) as figure:
        figure.set_layout_engine("constrained", h_pad=0.03, w_pad=0.02, wspace=0)
        for axes, (title, pixels) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            axes.imshow(pixels[window], interpolation="nearest")
            axes.set_title(title, size=9, pad=4)
            axes.set_axis_off()


if __name__ == "__main__":
    field()
    before_and_after()
    execute(["plot", "--model=x2", "--block=1", f"--out={DOCS / 'searched.png'}", "--overwrite"])
