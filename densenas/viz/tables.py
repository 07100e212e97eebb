"""Tables of layers: what shrinking kept of each, and what each costs."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

from densenas.space.changes import Change, spans
from densenas.viz import style
from densenas.viz.canvas import Canvas, Point, literal, text_width

SIZE = 10
ROW = 15
BAR = 56
GAP = 12
HEADING = 64
FEWEST_ROWS = 40
"""A table of more rows than this may run on in further columns."""
MOST_REASONS = 8

Kept = tuple[int, int]
"""How much there is now, and how much there was."""


class KeptLayer(Protocol):
    """As `shrinking` summarises a layer."""

    @property
    def name(self) -> str: ...
    @property
    def inputs(self) -> Kept: ...
    @property
    def outputs(self) -> Kept: ...
    @property
    def params(self) -> Kept: ...
    @property
    def multi_adds(self) -> Kept: ...
    @property
    def pointwise(self) -> int: ...
    @property
    def rank(self) -> int | None: ...
    @property
    def removed(self) -> bool: ...
    @property
    def moves(self) -> Sequence[str]: ...
    @property
    def pinned(self) -> str | None: ...


@dataclass(frozen=True)
class _Cell:
    text: str
    bar: tuple[float, float] | None = None
    """The lengths of what is kept and of what there was, from 0 to 1."""
    colour: str = style.INK


def draw_layers(
    canvas: Canvas, layers: Sequence[KeptLayer], totals: Mapping[str, Kept] | None = None
) -> Point:
    """Returns the size. `totals` has the whole network's `params` and `multi_adds`."""
    measures = {"params": "parameters", "multi_adds": "MACs"}
    costs: dict[str, list[Kept]] = {m: [getattr(x, m) for x in layers] for m in measures}
    totals = totals or {m: (sum(a for a, _ in c), sum(b for _, b in c)) for m, c in costs.items()}
    shown = [measure for measure in measures if totals[measure][1]]
    reasons = list(dict.fromkeys(layer.pinned for layer in layers if layer.pinned))
    largest = {measure: max(1, *map(max, costs[measure])) for measure in shown}
    shared, names = _shortened([layer.name for layer in layers])
    rows = []
    for place, (name, layer) in enumerate(zip(names, layers, strict=True)):
        ink = style.LAYERS["removed"]["fontcolor"] if layer.removed else style.INK
        widths = [(0 if layer.removed else a, b) for a, b in (layer.inputs, layer.outputs)]
        row = [_Cell(name, colour=ink)]
        row += [_Cell(f"{a}/{b}", (a / max(b, 1), 1), ink) for a, b in widths]
        for measure in shown:
            now, before = costs[measure][place]
            bar = now / largest[measure], before / largest[measure]
            row.append(_Cell(f"{now / before:.0%}" if before else "", bar, ink))
        rows.append([*row, _Cell(_remarks(layer, reasons), colour=style.MUTED)])
    kept = [
        f"{style.short_number(now, 3)} of {style.short_number(before, 3)} "
        f"{measures[measure]} ({now / before:.0%})"
        for measure in shown
        for now, before in [totals[measure]]
    ]
    notes = ["Blue is kept and grey is gone. Bars of cost are to one scale over all layers."]
    notes += [f"pinned {n}: {reason}" for n, reason in enumerate(reasons[:MOST_REASONS], 1)]
    if len(reasons) > MOST_REASONS:
        notes.append(f"The result's layers give {len(reasons) - MOST_REASONS} more reasons.")
    titles = [measures[measure][0].upper() + measures[measure][1:] for measure in shown]
    head = [shared or "Layer", "Inputs", "Outputs", *titles, ""]
    return _draw(canvas, 0, "What each layer kept", "  ·  ".join(kept), head, rows, notes)


def draw_changes(canvas: Canvas, changes: Mapping[str, Change], top: float = 0) -> Point:
    """For a genotype, which knows what is kept but not what there was. Returns the size."""
    texts = {name: text for name, change in changes.items() if (text := _described(change))}
    if not texts:
        return 0, 0
    shared, names = _shortened(list(texts))
    rows = [[_Cell(name), _Cell(text)] for name, text in zip(names, texts.values(), strict=True)]
    count = f"{len(rows)} layer{'s' * (len(rows) > 1)} changed"
    return _draw(canvas, top, "What each layer kept", count, [shared or "Layer", "Kept"], rows, [])


def _described(change: Change) -> str:
    def count(kept: str | None) -> int:
        return sum(end - start for start, end in spans(kept))

    if change.removed:
        return "removed"
    parts = [
        f"{name} "
        + " × ".join("all" if kept is None else str(count(kept)) for kept in [*dims, None][:2])
        for name, dims in change.keep.items()
        if len(dims) > 1  # norms and biases only follow their layers
    ]
    if change.full or change.pointwise:
        parts.append(f"{count(change.full)} inputs in full, {count(change.pointwise)} pointwise")
    return ", ".join(parts + [f"rank {change.rank}"] * bool(change.rank))


def _remarks(layer: KeptLayer, reasons: list[str]) -> str:
    if layer.removed:
        return "removed"
    parts = ["fewer heads"] * ("heads" in layer.moves)
    parts += [f"{layer.pointwise} pointwise"] * bool(layer.pointwise)
    parts += [f"rank {layer.rank}"] * bool(layer.rank)
    if layer.pinned:
        parts.append(f"pinned {reasons.index(layer.pinned) + 1}")
    return ", ".join(parts)


def _shortened(names: list[str]) -> tuple[str, list[str]]:
    """The modules that all of `names` are in, and the names without them."""
    paths = [name.split(".") for name in names]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    while shared and any(path[shared].isdecimal() for path in paths):  # no bare index
        shared -= 1
    return ".".join(paths[0][:shared]), [".".join(path[shared:]) or "network" for path in paths]


def _draw(
    canvas: Canvas,
    top: float,
    title: str,
    subtitle: str,
    head: list[str],
    rows: list[list[_Cell]],
    notes: list[str],
) -> Point:
    def cell_width(cell: _Cell) -> float:
        return text_width(cell.text, SIZE) + (BAR + 4) * bool(cell.bar)

    widths = [
        GAP + max(text_width(name, SIZE, bold=True), *map(cell_width, cells))
        for name, cells in zip(head, zip(*rows, strict=True), strict=True)
    ]
    width = sum(widths) + GAP
    columns = min(
        range(1, math.ceil(len(rows) / FEWEST_ROWS) + 1),
        key=lambda n: abs(math.log(n * width / (HEADING + ROW * len(rows) / n))),
    )
    length = math.ceil(len(rows) / columns)
    canvas.text((4, top - 14), title, 16, style.INK, bold=True)
    canvas.text((4, top - 35), subtitle, 11, style.MUTED)
    for column in range(columns):
        lefts = [4 + column * width + sum(widths[:n]) for n in range(len(widths))]
        for left, name in zip(lefts, head, strict=True):
            canvas.text((left, top - HEADING), name, SIZE, style.MUTED, bold=True)
        for place, row in enumerate(rows[column * length : (column + 1) * length], 1):
            y = top - HEADING - ROW * place - 2
            if place % 2:
                canvas.patch((lefts[0] - 4, y), (width - GAP, ROW), style.STRIPE)
            for left, cell in zip(lefts, row, strict=True):
                _draw_cell(canvas, cell, (left, y), row[0].text)
    bottom = top - HEADING - ROW * (length + 0.5)
    letters = max(60, int(columns * width / (0.6 * SIZE)))
    for line in (line for note in notes for line in textwrap.wrap(note, letters, max_lines=3)):
        bottom -= ROW
        canvas.text((4, bottom), line, SIZE, style.MUTED)
    return max(columns * width, text_width(subtitle, 11)), top - bottom + ROW


def _draw_cell(canvas: Canvas, cell: _Cell, start: Point, name: str) -> None:
    left, y = start
    if cell.bar is not None:
        kept, before = cell.bar
        for share, colour, kind in [(before, style.FAINT, "was"), (kept, style.BLUE, "kept")]:
            if share:
                look = {"tooltip": literal(f"{name}: {cell.text}"), "class": kind}
                canvas.patch(start, (max(BAR * share, 0.5), 8), colour, **look)
        left += BAR + 4
    canvas.text((left, y), cell.text, SIZE, cell.colour)
