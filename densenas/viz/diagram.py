"""What the picture of a block shows: its layers in order, and the links between them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from densenas.space.genotype import Genotype, State
from densenas.viz.blocks import ancestors, relative, title
from densenas.viz.flow import Flow, NamesOnly, TracedFlow

Role = Literal["input", "searched", "fixed", "unit"]
"""`fixed` is a junction that is not searched; `unit` is any other layer, or group of layers."""
LinkKind = State | Literal["fixed", "feed"]
"""`fixed` is a source of a fixed junction; `feed` is what a unit reads."""


@dataclass(frozen=True)
class Layer:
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


@dataclass
class Diagram:
    title: str
    layers: list[Layer] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)


def diagrams(genotype: Genotype, blocks: dict[str, list[str]]) -> list[Diagram]:
    flow = NamesOnly(genotype) if genotype.wiring is None else TracedFlow(genotype)
    return [_Builder(genotype, flow, *block).build() for block in blocks.items()]


class _Builder:
    def __init__(self, genotype: Genotype, flow: Flow, module: str, searched: list[str]) -> None:
        self.genotype, self.flow, self.module = genotype, flow, module
        self.junctions = flow.with_fixed(searched, module)
        self.diagram = Diagram(title(module))
        self.places: dict[object, int] = {}
        """The place in the row of each junction and each source's value met so far."""
        self.by_path: dict[str, int] = {}
        self.held = Counter(outer for name in self.junctions for outer in ancestors(name))

    def build(self) -> Diagram:
        for name in self.junctions:
            self._add_junction(name)
        return self.diagram

    def _add_junction(self, name: str) -> None:
        sources = {s: self._place(s, value) for s, value in self.flow.sources(name).items()}
        states, shares = self.genotype.junctions.get(name), self.genotype.shares.get(name, {})
        path, value = self._layer_path(name), self.flow.value(name)
        role: Role = "fixed" if states is None else "searched"
        place = self.by_path[path] = self._add_layer(path, role, value)
        for source, origin in sources.items():
            share = shares.get(source)
            gate = 1.0 if share is None else share * len(sources)
            kind: LinkKind = "fixed" if states is None else states[source]
            self.diagram.links.append(Link(origin, place, kind, share, gate))

    def _layer_path(self, name: str) -> str:
        """A junction stands for the largest module that it has to itself: `denselayer3`."""
        around = (self.module, *ancestors(self.module))
        own = [m for m in ancestors(name) if self.held[m] == 1 and m not in around]
        return own[-1] if own else name

    def _place(self, source: str, value: object) -> int:
        """The place of the layer that a source comes from, which is added if it is new."""
        if value not in self.places:
            place = self._earlier_junction(source, value)
            self.places[value] = self._add_unit(source, value) if place is None else place
        return self.places[value]

    def _earlier_junction(self, source: str, value: object) -> int | None:
        if (origin := self.flow.origin(value)) in self.places:
            return self.places[origin]
        paths = [p for name in (self._sibling(source), source) for p in (name, *ancestors(name))]
        return next((self.by_path[path] for path in paths if path in self.by_path), None)

    def _add_unit(self, source: str, value: object) -> int:
        feeds = sorted({self.places[read] for read in self.flow.feeds(value, self.places)})
        place = self._add_layer(source, "unit" if self.diagram.layers else "input", value)
        self.diagram.links += [Link(origin, place, "feed") for origin in feeds]
        return place

    def _add_layer(self, path: str, role: Role, value: object) -> int:
        removed = self.flow.is_removed(value, self._sibling(path))
        self.places[value] = len(self.diagram.layers)
        self.diagram.layers.append(Layer(relative(path, self.module), role, removed))
        return self.places[value]

    def _sibling(self, source: str) -> str:
        return f"{self.module}.{source}" if self.module else source
