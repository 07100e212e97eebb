"""What the picture of a block shows: its layers in order, and the links between them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import networkx as nx

from densenas.graph.paths import ancestors
from densenas.space.genotype import Genotype, Operation, Outline, State
from densenas.viz.blocks import enclosing, parent, relative, sibling, title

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
    removed, found = _removed_modules(genotype), []
    for module, searched in blocks.items():
        outline = genotype.outline or _outline_from_names(genotype, module, searched, removed)
        found.append(_Block(genotype, outline, module, searched).diagram())
    return found


class _Block:
    """Finds the layers of one block. A value is the place of an operation in the outline."""

    def __init__(
        self, genotype: Genotype, outline: Outline, module: str, searched: list[str]
    ) -> None:
        self.genotype, self.outline, self.module = genotype, outline, module
        self.junctions = {
            name: value
            for value, operation in enumerate(outline.operations)
            if (name := operation.junction) is not None
            and (name in searched or (name not in genotype.junctions and parent(name) == module))
        }
        """`searched` and the fixed junctions directly in `module`, in running order."""
        self.layers: dict[int, DiagramLayer] = {}
        self.paths: dict[int, str] = {}
        self.drawn_as: dict[int, int] = {}
        """The layer that stands for each junction, and for each value that a junction reads."""
        self.by_path: dict[str, int] = {}
        self.held = Counter(outer for name in self.junctions for outer in enclosing(name))
        for name, value in self.junctions.items():
            self._add_junction(name, value)

    def diagram(self) -> Diagram:
        row = sorted(self.layers)
        places = {value: row.index(layer) for value, layer in self.drawn_as.items()}
        links = [link for name in self.junctions for link in self._connections(name, places)]
        for value in row[1:]:
            if self.layers[value].role == "unit":
                feeds = {places[read] for read in self._feeds(value)}
                links += [Link(place, places[value], "feed") for place in sorted(feeds)]
        reads = Counter(link.reader for link in links)
        first, *rest = self._named_apart(row)
        # A block that starts with layers side by side has no one input.
        has_peer = any(x.role == "unit" and not reads[n] for n, x in enumerate(rest, 1))
        if first.role == "unit" and not first.removed and (first.label == "input" or not has_peer):
            first = replace(first, role="input")
        return Diagram(title(self.module), [first, *rest], links)

    def _named_apart(self, row: list[int]) -> list[DiagramLayer]:
        """Layers with the same short name get their whole path, and then a number."""
        labels = Counter(self.layers[value].label for value in row)
        layers, seen = [], Counter[str]()
        for value in row:
            layer = self.layers[value]
            label = self.paths[value] if labels[layer.label] > 1 else layer.label
            seen[label] += 1
            layers.append(replace(layer, label=label + f" ({seen[label]})" * (seen[label] > 1)))
        return layers

    def _connections(self, name: str, places: dict[int, int]) -> Iterator[Link]:
        states, shares = self.genotype.junctions.get(name), self.genotype.shares.get(name, {})
        junction = self.junctions[name]
        sources = self.outline.operations[junction].sources
        for source, value in sources.items():
            kind: LinkKind = "fixed" if states is None else states[source]
            share = shares.get(source)
            gate = 1.0 if share is None else share * len(sources)
            yield Link(places[value], places[junction], kind, share, gate)

    def _feeds(self, value: int) -> Iterator[int]:
        """The nearest drawn operations that `value` is computed from."""
        operations, seen, pending = self.outline.operations, set(), [value]
        while pending:
            for read in operations[pending.pop()].inputs:
                if read in self.drawn_as:
                    yield read
                elif read not in seen and not operations[read].reads_shape:
                    seen.add(read)
                    pending.append(read)

    def _add_junction(self, name: str, junction: int) -> None:
        path = self._own_module(name, holding=1)
        for source, value in self.outline.operations[junction].sources.items():
            if value in self.drawn_as:
                continue
            if (earlier := self._earlier_layer(source, value)) is not None:
                self.drawn_as[value] = earlier
            else:
                inside = path in enclosing(source)
                label = relative(source, path) if inside else self._unit_label(source)
                self._add(value, label, "unit", source)
        role: Role = "searched" if name in self.genotype.junctions else "fixed"
        self._add(junction, relative(path, self.module), role, name)
        self.by_path[path] = junction

    def _add(self, value: int, label: str, role: Role, path: str) -> None:
        self.layers[value] = DiagramLayer(label, role, value in self.outline.removed)
        self.drawn_as[value], self.paths[value] = value, path

    def _earlier_layer(self, source: str, value: int) -> int | None:
        """Found past activations and other steps that have no kernel, or else by name."""
        while len((step := self.outline.operations[value]).inputs) == 1 and not step.has_kernel:
            value = step.inputs[0]
        if value in self.drawn_as:
            return self.drawn_as[value]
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


def _outline_from_names(
    genotype: Genotype, module: str, searched: list[str], removed: set[str]
) -> Outline:
    """Of one block, whose fixed layers are unknown. A source stands where it is first read."""
    steps: list[tuple[str, Operation]] = []
    values: dict[str, int] = {}
    for name in _running_order(genotype, module, searched):
        for source in genotype.junctions[name]:
            if source not in values:
                values[source] = len(steps)
                steps.append((sibling(source, module), Operation(inputs=())))
        sources = {source: values[source] for source in genotype.junctions[name]}
        steps.append((name, Operation(tuple(sources.values()), name, sources)))
    paths, operations = zip(*steps, strict=True)
    return Outline(operations, frozenset(n for n, path in enumerate(paths) if path in removed))


def _running_order(genotype: Genotype, module: str, searched: list[str]) -> list[str]:
    """Each after the siblings that it reads, since an editor may have sorted the file."""
    reads = nx.DiGraph()
    reads.add_nodes_from(searched)
    for name in searched:
        siblings = (sibling(source, module) for source in genotype.junctions[name])
        reads.add_edges_from((other, name) for other in siblings if other in reads)
    if not nx.is_directed_acyclic_graph(reads):
        return searched
    return list(nx.lexicographical_topological_sort(reads, key=searched.index))


def _removed_modules(genotype: Genotype) -> set[str]:
    """The removed junctions, and the modules that hold no others."""
    kept = genotype.junctions.keys() - genotype.removed
    around_kept = {path for name in kept for path in ancestors(name)}
    return {path for name in genotype.removed for path in ancestors(name)} - around_kept
