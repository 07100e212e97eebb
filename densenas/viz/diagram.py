"""What the picture of a block shows: its layers in order, and the links between them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from densenas.space.genotype import Genotype, State
from densenas.viz.blocks import enclosing, relative, sibling, title
from densenas.viz.flow import Flow, NamesOnly, OutlineFlow

Role = Literal["input", "searched", "fixed", "unit"]
"""`fixed` is a junction that is not searched; `unit` is any other layer, or group of layers."""
LinkKind = State | Literal["fixed", "feed"]
"""`fixed` is a source of a fixed junction; `feed` is what a unit reads."""


@dataclass(frozen=True)
class DiagramLayer:
    label: str
    role: Role
    removed: bool = False


@dataclass(frozen=True)
class Link:
    """From one of a diagram's layers to a later one, by their places in the row."""

    source: int
    reader: int
    kind: LinkKind
    share: float | None = None
    gate: float = 1.0
    """The share over an even one."""


@dataclass(frozen=True)
class Diagram:
    title: str
    layers: list[DiagramLayer]
    links: list[Link]


def diagrams(genotype: Genotype, blocks: dict[str, list[str]]) -> list[Diagram]:
    flow = OutlineFlow(genotype, genotype.outline) if genotype.outline else NamesOnly(genotype)
    return [_Block(genotype, flow, *block).diagram() for block in blocks.items()]


class _Block:
    """Finds the layers of one block. Each is known by the flow's value for it."""

    def __init__(self, genotype: Genotype, flow: Flow, module: str, searched: list[str]) -> None:
        self.genotype, self.flow, self.module = genotype, flow, module
        self.junctions = flow.members(searched, module)
        self.layers: dict[Any, DiagramLayer] = {}
        self.paths: dict[Any, str] = {}
        self.drawn_as: dict[Any, Any] = {}
        """The layer that stands for each junction, and for each value that a junction reads."""
        self.by_path: dict[str, Any] = {}
        self.held = Counter(outer for name in self.junctions for outer in enclosing(name))
        for name in self.junctions:
            self._add_junction(name)

    def diagram(self) -> Diagram:
        row = sorted(self.layers, key=self.flow.time)
        places = {value: row.index(layer) for value, layer in self.drawn_as.items()}
        links = [link for name in self.junctions for link in self._connections(name, places)]
        for value in row[1:]:
            if self.layers[value].role == "unit":
                feeds = {places[read] for read in self.flow.feeds(value, places)}
                links += [Link(place, places[value], "feed") for place in sorted(feeds)]
        reads = Counter(link.reader for link in links)
        first, *rest = self._named_apart(row)
        # A block that starts with layers side by side has no one input.
        has_peer = any(x.role == "unit" and not reads[n] for n, x in enumerate(rest, 1))
        if first.role == "unit" and not first.removed and (first.label == "input" or not has_peer):
            first = replace(first, role="input")
        return Diagram(title(self.module), [first, *rest], links)

    def _named_apart(self, row: list[Any]) -> list[DiagramLayer]:
        """Layers with the same short name get their whole path, and then a number."""
        labels = Counter(self.layers[value].label for value in row)
        layers, seen = [], Counter[str]()
        for value in row:
            layer = self.layers[value]
            label = self.paths[value] if labels[layer.label] > 1 else layer.label
            seen[label] += 1
            layers.append(replace(layer, label=label + f" ({seen[label]})" * (seen[label] > 1)))
        return layers

    def _connections(self, name: str, places: dict[Any, int]) -> Iterator[Link]:
        states, shares = self.genotype.junctions.get(name), self.genotype.shares.get(name, {})
        sources, reader = self.flow.sources(name), places[self.flow.value(name)]
        for source, value in sources.items():
            share = shares.get(source)
            gate = 1.0 if share is None else share * len(sources)
            yield Link(
                places[value], reader, "fixed" if states is None else states[source], share, gate
            )

    def _add_junction(self, name: str) -> None:
        path, junction = self._own_module(name, holding=1), self.flow.value(name)
        for source, value in self.flow.sources(name).items():
            if value in self.drawn_as:
                continue
            if (earlier := self._earlier_junction(source, value)) is not None:
                self.drawn_as[value] = earlier
            else:
                inside = path in enclosing(source)
                label = relative(source, path) if inside else self._unit_label(source)
                self._add(value, label, "unit", sibling(source, self.module))
                self.paths[value] = source
        role: Role = "searched" if name in self.genotype.junctions else "fixed"
        self._add(junction, relative(path, self.module), role, name)
        self.by_path[path], self.paths[junction] = junction, name

    def _add(self, value: Any, label: str, role: Role, path: str) -> None:
        self.layers[value] = DiagramLayer(label, role, self.flow.is_removed(value, path))
        self.drawn_as[value] = value

    def _earlier_junction(self, source: str, value: Any) -> Any:
        if (origin := self.flow.origin(value)) in self.drawn_as:
            return self.drawn_as[origin]
        names = sibling(source, self.module), source
        paths = [path for name in names for path in (name, *enclosing(name))]
        return next((self.by_path[path] for path in paths if path in self.by_path), None)

    def _unit_label(self, source: str) -> str:
        inside = self.module and self.module in enclosing(source)
        return relative(self._own_module(source, holding=0) if inside else source, self.module)

    def _own_module(self, path: str, *, holding: int) -> str:
        """The largest module around `path` with no other junction: `denselayer3`, for its conv."""
        around = (self.module, *enclosing(self.module))
        exclusive = [m for m in enclosing(path) if self.held[m] == holding and m not in around]
        return exclusive[-1] if exclusive else path
