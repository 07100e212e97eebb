"""Draws the manual's pictures from the shipped models: python docs/pictures.py"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import skimage
from PIL import Image

from densenas.cli.app import execute
from densenas.models.cards import cards
from densenas.tasks.sr.bicubic import crop_to_multiple, reduce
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
    ours = {c.name: (c.params, c.psnr["Set5"]) for c in cards() if c.name in ("x2", "x2-tiny")}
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
    original, window = crop_to_multiple(skimage.data.astronaut(), scale), np.s_[12:332, 84:404]
    with TemporaryDirectory() as folder:
        small, big = Path(folder, "photo.jpg"), Path(folder, "big.png")
        Image.fromarray(reduce(original, scale)).save(small, quality=85)
        execute(["upscale", str(small), f"--out={big}", f"--scale={scale}"])
        lanczos = Image.open(small).resize(original.shape[1::-1], Image.Resampling.LANCZOS)
        panels = {
            f"A JPEG, Lanczos ×{scale}": np.array(lanczos),
            f"densenas ×{scale}": np.array(Image.open(big)),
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
