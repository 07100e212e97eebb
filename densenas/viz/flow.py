"""Where a junction's sources come from: read from the network's outline, or else from names."""

from collections.abc import Container
from typing import Any

import networkx as nx

from densenas.space.genotype import Genotype, Outline
from densenas.viz.blocks import enclosing, parent, sibling


class NamesOnly:
    """For a genotype with no outline. A value is a name; fixed layers are unknown."""

    def __init__(self, genotype: Genotype) -> None:
        self.genotype = genotype
        removed = set(genotype.removed)
        kept = genotype.junctions.keys() - removed
        self.gone = _with_ancestors(removed) - _with_ancestors(kept)

    def members(self, searched: list[str], module: str) -> list[str]:
        """Each after the siblings that it reads, since an editor may have sorted the file."""
        reads = nx.DiGraph()
        reads.add_nodes_from(searched)
        for name in searched:
            siblings = (sibling(source, module) for source in self.genotype.junctions[name])
            reads.add_edges_from((other, name) for other in siblings if other in reads)
        if not nx.is_directed_acyclic_graph(reads):
            return searched
        return list(nx.lexicographical_topological_sort(reads, key=searched.index))

    def value(self, junction: str) -> Any:
        return "junction", junction

    def sources(self, junction: str) -> dict[str, Any]:
        return {source: ("source", source) for source in self.genotype.junctions[junction]}

    def time(self, value: Any) -> int:
        return 0  # Layers stay in the order in which they are first read.

    def origin(self, value: Any) -> Any:
        return value

    def feeds(self, value: Any, drawn: Container[Any]) -> set[Any]:
        return set()

    def is_removed(self, value: Any, path: str) -> bool:
        return path in self.gone


class OutlineFlow:
    """A value is the place of an operation in the genotype's outline."""

    def __init__(self, genotype: Genotype, outline: Outline) -> None:
        self.searched = genotype.junctions
        self.operations, self.removed = outline.operations, outline.removed
        self.places = {x.junction: i for i, x in enumerate(self.operations) if x.junction}

    def members(self, searched: list[str], module: str) -> list[str]:
        """`searched` and the fixed junctions directly in `module`, in running order."""
        return [
            name
            for name in self.places
            if name in searched or (name not in self.searched and parent(name) == module)
        ]

    def value(self, junction: str) -> Any:
        return self.places[junction]

    def sources(self, junction: str) -> dict[str, Any]:
        return self.operations[self.places[junction]].sources

    def time(self, value: Any) -> int:
        return value

    def origin(self, value: Any) -> Any:
        """The operation behind `value`, past activations and other steps that have no kernel."""
        while len((step := self.operations[value]).inputs) == 1 and not step.has_kernel:
            value = step.inputs[0]
        return value

    def feeds(self, value: Any, drawn: Container[Any]) -> set[Any]:
        """The nearest of the `drawn` operations that `value` is computed from."""
        found, seen, pending = set(), set(), [value]
        while pending:
            for place in self.operations[pending.pop()].inputs:
                if place in drawn:
                    found.add(place)
                elif place not in seen and not self.operations[place].reads_shape:
                    seen.add(place)
                    pending.append(place)
        return found

    def is_removed(self, value: Any, path: str) -> bool:
        return value in self.removed


Flow = NamesOnly | OutlineFlow


def _with_ancestors(names: set[str]) -> set[str]:
    return {path for name in names for path in (name, *enclosing(name))}
