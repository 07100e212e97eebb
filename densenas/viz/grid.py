"""Lays blocks out as cards in a grid, with a legend, and draws them."""

import math
from collections import Counter
from collections.abc import Sequence

from densenas.viz import style
from densenas.viz.canvas import Canvas, Point, literal, text_width
from densenas.viz.diagram import Diagram, DiagramLayer, Link
from densenas.viz.routing import BOX_HEIGHT, CELL, FONT_SIZE, Grid, Row, line

PADDING = 20
HEADER = 60
SPACING = 16
ASPECT = 1.5
WIDEST_ROW = 1100
"""A longer block is drawn as a grid of its connections."""


def draw_blocks(canvas: Canvas, diagrams: Sequence[Diagram]) -> Point:
    """Returns the size. The top left corner is at the origin."""
    shapes = [row if (row := Row(d)).width <= WIDEST_ROW else Grid(d) for d in diagrams]
    width = 2 * PADDING + max(map(_inner_width, diagrams, shapes))
    columns = _columns(len(shapes), width, max(_height([shape]) for shape in shapes))
    top = 0.0
    if len(diagrams) > 1:
        canvas.text((4, -12), f"{len(diagrams)} blocks", 20, style.INK, bold=True)
        canvas.text((4, -36), summary(diagrams), 12, style.MUTED)
        top = -HEADER
    for first in range(0, len(shapes), columns):
        shelf = shapes[first : first + columns]
        height, above = _height(shelf), max(shape.above for shape in shelf)
        for column, (diagram, shape) in enumerate(zip(diagrams[first:], shelf, strict=False)):
            left = column * (width + SPACING)
            canvas.card((left, top), (width, height))
            canvas.text((left + PADDING, top - 24), diagram.title, 14, style.INK, bold=True)
            canvas.text((left + PADDING, top - 42), summary([diagram]), 10.5, style.MUTED)
            origin = left + (width - shape.width) / 2, top - HEADER - above
            if isinstance(shape, Row):
                _draw_row(canvas, diagram, shape, origin)
            else:
                _draw_grid(canvas, diagram, (origin[0], top - HEADER))
        top -= height + SPACING
    _draw_legend(canvas, diagrams, (PADDING, top - 4))
    if any(isinstance(shape, Grid) for shape in shapes):
        top -= 20
        key = "In a grid, a layer reads the squares to its left; each stands under its source."
        canvas.text((PADDING, top - 4), key, 10.5, style.MUTED)
    return columns * (width + SPACING), 40 - top


def summary(diagrams: Sequence[Diagram]) -> str:
    kinds = Counter(link.kind for diagram in diagrams for link in diagram.links)
    kept = kinds["full"] + kinds["pointwise"]
    parts = [f"{kept} of {kept + kinds['cut']} connections kept"]
    if kinds["pointwise"]:
        parts.append(f"{kinds['full']} full, {kinds['pointwise']} pointwise")
    layers = [layer for diagram in diagrams for layer in diagram.layers]
    if removed := sum(layer.removed and layer.role == "searched" for layer in layers):
        parts.append(f"{removed} layer{'s' * (removed > 1)} removed")
    return "  ·  ".join(parts)


def _inner_width(diagram: Diagram, row: Row | Grid) -> float:
    heading = text_width(diagram.title, 14, bold=True)
    return max(row.width, heading, text_width(summary([diagram]), 10.5))


def _height(shelf: Sequence[Row | Grid]) -> float:
    rows = [shape for shape in shelf if isinstance(shape, Row)]
    arcs = max(row.above for row in rows) + max(row.below for row in rows) if rows else 0
    return HEADER + max(arcs, *(shape.above + shape.below for shape in shelf)) + PADDING


def _columns(cards: int, width: float, height: float) -> int:
    """The grid that is nearest to `ASPECT` and leaves few places empty."""

    def misfit(columns: int) -> float:
        shelves = math.ceil(cards / columns)
        aspect = columns * width / (shelves * height)
        return abs(math.log(aspect / ASPECT)) + 3 * (1 - cards / (columns * shelves))

    return min(range(1, cards + 1), key=misfit)


def _draw_row(canvas: Canvas, diagram: Diagram, row: Row, origin: Point) -> None:
    def moved(point: Point) -> Point:
        return origin[0] + point[0], origin[1] + point[1]

    boxes = [
        _draw_layer(canvas, layer, moved((centre, 0)), (width, BOX_HEIGHT))
        for layer, centre, width in zip(diagram.layers, row.centres, row.widths, strict=True)
    ]
    for link in diagram.links:
        route = row.routes[link]
        look = {"class": link.kind, "tooltip": _tooltip(diagram, link), **style.LINKS[link.kind]}
        look |= {"penwidth": f"{route.pen:.2f}", "arrowsize": f"{route.arrow / 14:.2f}"}
        if diagram.layers[link.reader].removed:
            look |= style.LINKS["cut"]
        path, tip = [moved(point) for point in route.path], route.tip and moved(route.tip)
        canvas.curve(boxes[link.source], boxes[link.reader], path, tip, **look)


def _draw_grid(canvas: Canvas, diagram: Diagram, corner: Point) -> None:
    """Layers run down the diagonal. A pointwise connection is the smaller square."""

    def at(column: int, row: int, size: float = 0) -> Point:
        return corner[0] + CELL * (column + 0.5) - size / 2, corner[1] - CELL * (row + 0.5)

    for link in diagram.links:
        size = CELL - 2 if link.kind in ("full", "cut") else CELL / 2
        colour = style.RULE if link.kind == "cut" else style.LINKS[link.kind]["color"]
        look = {"class": link.kind, "tooltip": _tooltip(diagram, link)}
        canvas.patch(at(link.source, link.reader, size), (size, size), colour, **look)
    for place, layer in enumerate(diagram.layers):
        colour = style.LAYERS["removed" if layer.removed else "unit"]["fontcolor"]
        canvas.text(at(place, place, CELL - 4), layer.label, FONT_SIZE - 1, colour)


def _tooltip(diagram: Diagram, link: Link) -> str:
    source, reader = diagram.layers[link.source], diagram.layers[link.reader]
    share = "" if link.share is None else f", share {link.share:.0%}"
    return literal(f"{source.label} → {reader.label}: {link.kind}{share}")


def _draw_layer(canvas: Canvas, layer: DiagramLayer, centre: Point, size: Point) -> str:
    look = "removed" if layer.removed else layer.role
    attributes = {"style": "rounded,filled", "class": look, **style.LAYERS[look]}
    if layer.role == "unit":
        attributes["style"] = attributes["style"].replace("rounded,", "")
    return canvas.box(centre, size, layer.label, fontsize=str(FONT_SIZE), **attributes)


def _draw_legend(canvas: Canvas, diagrams: Sequence[Diagram], start: Point) -> None:
    """Only what the picture holds."""
    links = [link for diagram in diagrams for link in diagram.links]
    kinds = {"fixed" if link.kind == "feed" else link.kind for link in links}
    x, y = start

    def caption(left: float, text: str) -> float:
        canvas.text((left, y), text, 10.5, style.MUTED)
        return left + text_width(text, 10.5) + 18

    for kind, pen in [("full", 2), ("pointwise", 2), ("cut", 1), ("fixed", 1)]:
        if kind in kinds:
            ends = canvas.anchor((x, y)), canvas.anchor((x + 26, y))
            tip = None if kind == "cut" else (x + 28, y)
            path, look = line((x, y), (x + (22 if tip else 28), y)), style.LINKS[kind]
            canvas.curve(*ends, path, tip, penwidth=str(pen), arrowsize="0.43", **look)
            x = caption(x + 35, kind)
    if any(layer.removed for diagram in diagrams for layer in diagram.layers):
        canvas.box((x + 13, y), (26, 14), **style.LAYERS["removed"])
        x = caption(x + 33, "removed")
    if any(link.share is not None for link in links):
        caption(x, "thickness: share within its layer")
