"""Boxes, text and curves at exact places on a Graphviz graph. In points, with y upwards."""

import unicodedata
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import graphviz

from densenas.errors import DenseNASError, suggestion
from densenas.viz import style

Point = tuple[float, float]


class Canvas:
    """Graphviz routes no clean arcs over a row, so every position is given and it only renders."""

    def __init__(self) -> None:
        self.graph = graphviz.Digraph(
            "genotype",
            graph_attr={"layout": "nop2", "outputorder": "edgesfirst", "pad": "0.25"},
            node_attr={"shape": "box", "fixedsize": "shape", "fontname": style.FONT, "margin": "0"},
        )
        self._numbers = count(1)

    def box(
        self, centre: Point, size: Point, label: str = "", *, end: str = "", **attributes: str
    ) -> str:
        """Returns the new node's name, which never holds a user's text."""
        name = f"n{next(self._numbers)}"
        width, height = (f"{side / 72:.4f}" for side in size)
        text = graphviz.nohtml(literal(label) + end)
        self.graph.node(name, text, pos=_point(centre), width=width, height=height, **attributes)
        return name

    def text(
        self, start: Point, text: str, size: float, colour: str, *, bold: bool = False
    ) -> None:
        """One line, from `start` to the right."""
        if not text:  # Graphviz sometimes crashes as it frees an empty line.
            return
        width = text_width(text, size, bold=bold)
        self.box(
            (start[0] + width / 2, start[1]),
            (width, size * 1.5),
            text,
            end=r"\l",
            shape="plaintext",
            fixedsize="true",
            fontsize=f"{size:g}",
            fontcolor=colour,
            fontname=style.BOLD if bold else style.FONT,
        )

    def patch(self, start: Point, size: Point, colour: str, **attributes: str) -> None:
        """A filled rectangle, from the middle of its left side."""
        centre = start[0] + size[0] / 2, start[1]
        look = {"tooltip": " ", "penwidth": "0", "style": "filled", **attributes}
        self.box(centre, size, fillcolor=colour, color=colour, **look)

    def anchor(self, at: Point) -> str:
        return self.box(at, (1, 1), style="invis")

    def card(self, top_left: Point, size: Point) -> None:
        """A cluster, since only those are painted under the edges."""
        (left, top), (width, height) = top_left, size
        corner = self.anchor(top_left)
        with self.graph.subgraph(name=f"cluster_{corner}") as card:
            card.attr(bb=f"{_point((left, top - height))},{_point((left + width, top))}")
            card.attr(style="rounded,filled", color=style.RULE, fillcolor=style.PAPER, tooltip=" ")
            card.node(corner)

    def curve(
        self, tail: str, head: str, path: Sequence[Point], tip: Point | None, **attributes: str
    ) -> None:
        """Cubic Bézier segments along `path`, and an arrowhead from its end to `tip`."""
        points = " ".join(map(_point, path))
        if tip is None:
            self.graph.edge(tail, head, pos=points, dir="none", **attributes)
        else:
            self.graph.edge(tail, head, pos=f"e,{_point(tip)} {points}", **attributes)


def printable(text: str) -> str:
    """XML and Graphviz take no control characters."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def literal(text: str) -> str:
    """Graphviz reads backslash escapes and HTML entities even in quoted strings."""
    return graphviz.escape(printable(text).replace("&", "&amp;"))


def text_width(text: str, size: float, *, bold: bool = False) -> float:
    """A generous estimate, because the font is the viewer's."""
    return sum(map(_em_width, text)) * size * (1.13 if bold else 1)


def _em_width(character: str) -> float:
    if character in "mwMW%@" or unicodedata.east_asian_width(character) in "WF":
        return 1.0
    if character in " .,:·fijlrt":
        return 0.38
    return 0.76 if character.isupper() else 0.64


def _point(point: Point) -> str:
    return f"{point[0]:.2f},{point[1]:.2f}"


def picture_format(out: Path, formats: Sequence[str]) -> str:
    suffixes = [f".{format}" for format in formats]
    if out.is_dir():
        raise DenseNASError(f"'{out}' is a folder. Name a file, such as '{out / 'picture.svg'}'.")
    if out.suffix.lower() not in suffixes:
        hint = suggestion(out.suffix.lower(), suffixes)
        raise DenseNASError(f"'{out.name}' does not end in a picture format. {hint}")
    return out.suffix.lower()[1:]
