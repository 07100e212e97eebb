"""The geometry of one block: a row of boxes on y = 0, with arcs above and below it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from densenas.viz.canvas import Point, text_width
from densenas.viz.diagram import Diagram, Link

FONT_SIZE = 11
BOX_HEIGHT = 28
GAP = 30
CELL = 14
ABOVE, BELOW = 1, -1
ROUND = 0.552
"""How far the handles of a Bézier segment reach, to make a quarter of a circle."""


@dataclass(frozen=True)
class Route:
    path: list[Point]
    tip: Point | None
    pen: float
    arrow: float
    """The length of the arrowhead."""


class Grid:
    """The extent of a block as a triangle of cells, all of it below y = 0."""

    def __init__(self, diagram: Diagram) -> None:
        labels = enumerate(layer.label for layer in diagram.layers)
        self.width = max(CELL * place + text_width(label, FONT_SIZE) for place, label in labels)
        self.above, self.below = 0.0, float(CELL * len(diagram.layers))


class Row:
    """Neighbours are joined straight. Of the rest, pointwise links arc below and others above."""

    def __init__(self, diagram: Diagram) -> None:
        self.widths = [max(54, text_width(x.label, FONT_SIZE) + 16) for x in diagram.layers]
        lefts = accumulate((width + GAP for width in self.widths), initial=0.0)
        self.centres = [left + width / 2 for left, width in zip(lefts, self.widths, strict=False)]
        self.width = sum(self.widths) + GAP * (len(self.widths) - 1)
        self._even_pen = min(1.9, 13 / math.sqrt(len(diagram.links) + 1))
        self._ports: dict[tuple[int, int, bool], list[Link]] = defaultdict(list)
        arcs = [link for link in diagram.links if _span(link) > 1 and link.kind != "fixed"]
        # The longest arc of a box is the nearest to its centre, so that its arcs do not cross.
        for link in sorted(arcs, key=_span, reverse=True):
            self._ports[link.source, _side(link), True].append(link)
            self._ports[link.reader, _side(link), False].append(link)
        self.routes = {link: self._arc(link) for link in arcs}
        self.above, self.below = self._reach(arcs, ABOVE), self._reach(arcs, BELOW)
        rails: dict[int, float] = {}
        for link in diagram.links:
            if _span(link) == 1:
                self.routes[link] = self._straight(link)
            elif link.kind == "fixed":
                if link.reader not in rails:
                    self.below = rails[link.reader] = max(self.below + 12, BOX_HEIGHT + 8)
                self.routes[link] = self._rail(link, -rails[link.reader])

    def _straight(self, link: Link) -> Route:
        start = self.centres[link.source] + self.widths[link.source] / 2
        pen, arrow = self._pen(link)
        path = line((start, 0), (start + GAP - arrow, 0))
        return Route(path, (start + GAP, 0) if arrow else None, pen, arrow)

    def _arc(self, link: Link) -> Route:
        side, (pen, arrow) = _side(link), self._pen(link)
        start, end = self._port(link, link.source, True), self._port(link, link.reader, False)
        edge = side * BOX_HEIGHT / 2
        # Two quarters of an ellipse.
        middle, top = (start + end) / 2, edge + side * _rise(end - start)
        across, upright = ROUND * (end - middle), edge + ROUND * (top - edge)
        path = [(start, edge), (start, upright), (middle - across, top), (middle, top)]
        path += [
            (middle + across, top),
            (end, upright + side * arrow / 2),
            (end, edge + side * arrow),
        ]
        return Route(path, (end, edge) if arrow else None, pen, arrow)

    def _rail(self, link: Link, y: float) -> Route:
        """The sources of a fixed junction share one line, which keeps them in the background."""
        start, end = self.centres[link.source], self.centres[link.reader]
        (pen, arrow), edge, bend = self._pen(link), -BOX_HEIGHT / 2, 10
        path = line((start, edge), (start, y + bend))
        path += [(start, y + bend / 2), (start + bend / 2, y)]
        path += line((start + bend, y), (end - bend, y))
        path += [(end - bend / 2, y), (end, y + bend / 2)]
        path += line((end, y + bend), (end, edge - arrow))
        return Route(path, (end, edge), pen, arrow)

    def _port(self, link: Link, layer: int, leaving: bool) -> float:
        """Arcs leave from the right half of a box, and arrive on the left half."""
        links = self._ports[layer, _side(link), leaving]
        offset = (self.widths[layer] / 2 - 3) * (links.index(link) + 0.8) / (len(links) + 0.6)
        return self.centres[layer] + (offset if leaving else -offset)

    def _pen(self, link: Link) -> tuple[float, float]:
        """The width of the line and the length of its arrowhead."""
        if link.kind == "cut":
            return 0.7, 0
        if link.kind in ("fixed", "feed"):
            return 1.0, 6
        pen = self._even_pen * min(max(link.gate, 0.35), 2.2)
        return pen, 3 + 1.5 * pen

    def _reach(self, arcs: list[Link], side: int) -> float:
        paths = [self.routes[link].path for link in arcs if _side(link) == side]
        return BOX_HEIGHT / 2 + max((_rise(p[-1][0] - p[0][0]) for p in paths), default=0)


def line(start: Point, end: Point) -> list[Point]:
    """A straight Bézier segment."""
    (x0, y0), (x1, y1) = start, end
    return [(x0 + (x1 - x0) * step / 3, y0 + (y1 - y0) * step / 3) for step in range(4)]


def _span(link: Link) -> int:
    return link.reader - link.source


def _side(link: Link) -> int:
    return BELOW if link.kind == "pointwise" else ABOVE


def _rise(distance: float) -> float:
    return 0.62 * distance**0.8
