"""Pictures of a genotype's blocks."""

import math
import re
from os import PathLike
from pathlib import Path

from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.space.genotype import Genotype
from densenas.viz.blocks import find_block, group_junctions
from densenas.viz.canvas import picture_format
from densenas.viz.diagram import diagrams
from densenas.viz.page import Page, draw_page
from densenas.viz.render import render, render_all

FORMATS = ("svg", "png", "pdf", "dot")
DPI = 192
MAX_PIXELS = 20e6
MAX_SIDE = 16_000


class Svg(str):
    """An `<svg>` element, which a notebook displays."""

    def _repr_svg_(self) -> str:
        return self


def plot(
    genotype: Genotype, out: str | PathLike[str] | None = None, block: str | int | None = None
) -> Svg | None:
    """Draws a genotype as .svg, .png, .pdf or .dot, whichever `out` ends in.

    Layers stand in a row in the order in which they run. Full connections are solid and arc above
    it, pointwise ones are dashed and arc below, and cut ones are faint. The larger a connection's
    share, the thicker its line.

    Args:
        out: without, the picture is returned as SVG text.
        block: one block's name, the end of its name, or its number from 1. Without, all are drawn.

    >>> import pathlib, tempfile, densenas
    >>> genotype = densenas.Genotype({
    ...     "block.layer1": {"input": "full"},
    ...     "block.layer2": {"input": "pointwise", "layer1": "full"},
    ...     "block.layer3": {"input": "cut", "layer1": "full", "layer2": "full"},
    ... })
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     out = pathlib.Path(folder, "block.svg")
    ...     densenas.plot(genotype, out)
    ...     "5 of 6 connections kept" in out.read_text(encoding="utf-8")
    True
    """
    page = _page(genotype, block)
    if out is not None:
        picture = _encode(page, picture_format(Path(out), FORMATS))
        with atomic(Path(out)) as partial:
            partial.write_bytes(picture)
        return None
    document = _encode(page, "svg").decode()
    return Svg(document[document.index("<svg") :])


def each_and_all(genotype: Genotype) -> tuple[list[bytes], bytes]:
    """An SVG of each block, and one PDF of them all."""
    drawn = diagrams(genotype, group_junctions(genotype))
    each = [(draw_page([diagram]).dot, "svg") for diagram in drawn]
    *blocks, whole = render_all([*each, (draw_page(drawn).dot, "pdf")])
    # Undated, so that the same graph gives the same bytes. Spaces keep the PDF's offsets right.
    return blocks, re.sub(rb"/CreationDate \(.*?\)", lambda date: b" " * len(date[0]), whole)


def _page(genotype: Genotype, block: str | int | None) -> Page:
    blocks = group_junctions(genotype)
    if not blocks:
        raise DenseNASError("The genotype has no junctions, so there is nothing to draw.")
    if block is not None:
        module = find_block(block, blocks)
        blocks = {module: blocks[module]}
    return draw_page(diagrams(genotype, blocks))


def _encode(page: Page, format: str) -> bytes:
    if format == "dot":
        return page.dot.encode()
    if format != "png":
        return render(page.dot, format)
    width, height = (side / 72 for side in page.size)
    dpi = min(DPI, math.sqrt(MAX_PIXELS / (width * height)), MAX_SIDE / max(width, height))
    return render(page.dot, format, dpi)
