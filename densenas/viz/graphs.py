"""Pictures of a genotype, and of what a derivation kept."""

import fnmatch
import math
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import densenas
from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.space.genotype import Genotype
from densenas.viz import style
from densenas.viz.blocks import find_block, group_junctions, names_within
from densenas.viz.canvas import Canvas, Point, picture_format
from densenas.viz.diagram import diagrams
from densenas.viz.grid import draw_blocks
from densenas.viz.render import render
from densenas.viz.tables import draw_changes, draw_layers

FORMATS = ("svg", "png", "pdf", "dot")
DPI = 192
PAGE_PIXELS = 2400
"""A PNG is no wider than this, while its text stays legible."""
MAX_PIXELS = 20e6
MAX_SIDE = 16_000


class Svg(str):
    """An `<svg>` element, which a notebook displays."""

    def _repr_svg_(self) -> str:
        return self


def plot(
    subject: "Genotype | densenas.Derivation",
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
    if out is None:
        document = _encode(canvas.graph.source, size, "svg").decode()
        return Svg(document[document.index("<svg") :])
    picture = _encode(canvas.graph.source, size, picture_format(Path(out), FORMATS))
    with atomic(Path(out)) as partial:
        partial.write_bytes(picture)
    return None


def block_pictures(genotype: Genotype) -> dict[str, bytes]:
    """One PDF of all blocks and an SVG of each, by their file names."""
    drawn = diagrams(genotype, group_junctions(genotype))
    shown = {"blocks.pdf": drawn} | {f"block-{n}.svg": [one] for n, one in enumerate(drawn, 1)}
    canvases = {name: Canvas() for name in shown}
    for name, canvas in canvases.items():
        draw_blocks(canvas, shown[name])
    return _undated(canvases)


def layer_pictures(result: "densenas.Derivation") -> dict[str, bytes]:
    """What each layer kept, as SVG and PDF, by their file names."""
    _draw_result(canvas := Canvas(), result, None)
    return _undated({"layers.svg": canvas, "layers.pdf": canvas})


def _undated(canvases: Mapping[str, Canvas]) -> dict[str, bytes]:
    """So that the same graph gives the same bytes. Spaces keep a PDF's offsets right."""
    files = render({name: canvas.graph.source for name, canvas in canvases.items()})
    for name in fnmatch.filter(files, "*.pdf"):
        files[name] = re.sub(rb"/CreationDate \(.*?\)", lambda m: b" " * len(m[0]), files[name])
    return files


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


def _draw_result(canvas: Canvas, result: "densenas.Derivation", block: str | int | None) -> Point:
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
    dpi = _dpi(*(side / 72 for side in size)) if format == "png" else 72
    name = f"picture.{format}"
    return render({name: dot}, dpi)[name]


def _dpi(width: float, height: float) -> float:
    """For a PNG of this many inches."""
    legible = min(DPI, max(DPI / 2, PAGE_PIXELS / width))
    return min(legible, math.sqrt(MAX_PIXELS / (width * height)), MAX_SIDE / max(width, height))
