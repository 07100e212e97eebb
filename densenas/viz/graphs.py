"""Pictures of a genotype, and of what a derivation kept."""

import math
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.space.genotype import Genotype
from densenas.viz import style
from densenas.viz.blocks import find_block, group_junctions, names_within
from densenas.viz.canvas import Canvas, Point, picture_format
from densenas.viz.diagram import diagrams
from densenas.viz.grid import draw_blocks
from densenas.viz.render import render, render_all
from densenas.viz.tables import Kept, KeptLayer, draw_changes, draw_layers

FORMATS = ("svg", "png", "pdf", "dot")
DPI = 192
PAGE_PIXELS = 2400
"""A PNG is no wider than this, while its text stays legible."""
MAX_PIXELS = 20e6
MAX_SIDE = 16_000


class Plottable(Protocol):
    """A `Derivation`."""

    @property
    def layers(self) -> Sequence[KeptLayer]: ...
    @property
    def genotype(self) -> Genotype: ...
    @property
    def cost(self) -> Any: ...
    @property
    def dense_cost(self) -> Any: ...


class Svg(str):
    """An `<svg>` element, which a notebook displays."""

    def _repr_svg_(self) -> str:
        return self


def plot(
    subject: Genotype | Plottable,
    out: str | PathLike[str] | None = None,
    block: str | int | None = None,
) -> Svg | None:
    """Draws a genotype or a `Derivation` as .svg, .png, .pdf or .dot, whichever `out` ends in.

    A `Derivation` is a table of its layers: the channels that each kept, and its cost.

    In a genotype's blocks, layers stand in a row in the order in which they run. Full connections
    are solid and arc above it, pointwise ones are dashed and arc below, and cut ones are faint. The
    larger a connection's share, the thicker its line. A long block is a grid instead.

    Args:
        out: without, the picture is returned as SVG text.
        block: one block's name, the end of its name, or its number from 1. In a table, a module's
            path. Without, all are drawn.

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
    canvas = Canvas()
    if isinstance(subject, Genotype):
        size = _draw_genotype(canvas, subject, block)
    else:
        size = _draw_result(canvas, subject, block)
    if out is not None:
        picture = _encode(canvas.graph.source, size, picture_format(Path(out), FORMATS))
        with atomic(Path(out)) as partial:
            partial.write_bytes(picture)
        return None
    document = render(canvas.graph.source, "svg").decode()
    return Svg(document[document.index("<svg") :])


def each_and_all(genotype: Genotype) -> tuple[list[bytes], bytes]:
    """An SVG of each block, and one PDF of them all."""
    drawn = diagrams(genotype, group_junctions(genotype))
    canvases = [Canvas() for _ in range(len(drawn) + 1)]
    for canvas, shown in zip(canvases, [*([diagram] for diagram in drawn), drawn], strict=True):
        draw_blocks(canvas, shown)
    *blocks, whole = _svgs_and_pdf(canvases[:-1], canvases[-1])
    return blocks, whole


def layers_picture(
    layers: Sequence[KeptLayer], totals: Mapping[str, Kept] | None = None
) -> dict[str, bytes]:
    """What each layer kept, as `svg` and `pdf`. `totals` is as for `draw_layers`."""
    draw_layers(canvas := Canvas(), layers, totals)
    return dict(zip(("svg", "pdf"), _svgs_and_pdf([canvas], canvas), strict=True))


def _svgs_and_pdf(svgs: Sequence[Canvas], pdf: Canvas) -> list[bytes]:
    wanted = [(canvas.graph.source, "svg") for canvas in svgs]
    *pictures, last = render_all([*wanted, (pdf.graph.source, "pdf")])
    # Undated, so that the same graph gives the same bytes. Spaces keep the PDF's offsets right.
    return [*pictures, re.sub(rb"/CreationDate \(.*?\)", lambda date: b" " * len(date[0]), last)]


def _draw_genotype(canvas: Canvas, genotype: Genotype, block: str | int | None) -> Point:
    blocks, changes = group_junctions(genotype), genotype.changes
    if block is not None and blocks:
        module = find_block(block, blocks)
        blocks, changes = {module: blocks[module]}, {}
    elif block is not None:
        changes = {name: changes[name] for name in names_within(block, changes)}
    width, height = draw_blocks(canvas, diagrams(genotype, blocks)) if blocks else (0, 0)
    table = draw_changes(canvas, changes, -height)
    if not height + table[1]:
        canvas.text((0, 0), "Every layer is kept whole.", 14, style.INK)
    return max(width, table[0], 200), max(height + table[1], 20)


def _draw_result(canvas: Canvas, result: Plottable, block: str | int | None) -> Point:
    if not hasattr(result, "layers"):
        kind = type(result).__name__
        raise DenseNASError(f"plot takes a genotype, or what shrink or derive gave, not a {kind}.")
    if not result.layers:
        return _draw_genotype(canvas, result.genotype, block)
    if block is None:
        measures = "params", "multi_adds"
        totals = {m: (getattr(result.cost, m), getattr(result.dense_cost, m)) for m in measures}
        return draw_layers(canvas, result.layers, totals)
    names = names_within(block, [layer.name for layer in result.layers])
    return draw_layers(canvas, [layer for layer in result.layers if layer.name in names])


def _encode(dot: str, size: Point, format: str) -> bytes:
    if format == "dot":
        return dot.encode()
    if format != "png":
        return render(dot, format)
    width, height = (side / 72 for side in size)
    dpi = min(DPI, max(DPI / 2, PAGE_PIXELS / width))
    dpi = min(dpi, math.sqrt(MAX_PIXELS / (width * height)), MAX_SIDE / max(width, height))
    return render(dot, format, dpi)
