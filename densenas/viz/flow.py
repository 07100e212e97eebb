"""Where a junction's sources come from: read from the traced network, or else from names."""

from collections.abc import Container
from typing import Any

import networkx as nx

from densenas.space.genotype import Genotype
from densenas.viz.blocks import ancestors, parent, sibling


class NamesOnly:
    """All that a genotype file tells. A value is a name, and nothing fixed is known."""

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


class TracedFlow:
    """A value is a node of the traced graph."""

    def __init__(self, genotype: Genotype) -> None:
        # Imported late, so that a genotype file draws without torch.
        from densenas.space.junction import Junction

        assert genotype.wiring is not None
        self.wiring = genotype.wiring
        self.alive = self.wiring.alive(genotype.junctions)
        self.order = {node: index for index, node in enumerate(self.wiring.module.graph.nodes)}
        self.junctions = {
            str(node.target): (node, layer)
            for node in self.order
            if isinstance(layer := self.wiring.layer(node), Junction)
        }

    def members(self, searched: list[str], module: str) -> list[str]:
        """`searched` and the fixed junctions directly in `module`, in running order."""
        return [
            name
            for name, (_, junction) in self.junctions.items()
            if name in searched or (not junction.searched and parent(name) == module)
        ]

    def value(self, junction: str) -> Any:
        return self.junctions[junction][0]

    def sources(self, junction: str) -> dict[str, Any]:
        from densenas.space.wiring import junction_inputs

        node, layer = self.junctions[junction]
        return dict(zip(layer.sources, junction_inputs(node), strict=True))

    def time(self, value: Any) -> int:
        return self.order[value]

    def origin(self, value: Any) -> Any:
        """The node behind `value`, past activations and other steps that have no kernel."""
        while len(value.all_input_nodes) == 1 and not self._has_kernel(value):
            value = value.all_input_nodes[0]
        return value

    def feeds(self, value: Any, drawn: Container[Any]) -> set[Any]:
        """The nearest of the `drawn` nodes that `value` is computed from."""
        found, seen, pending = set(), set(), [value]
        while pending:
            for node in pending.pop().all_input_nodes:
                if node in drawn:
                    found.add(node)
                elif node not in seen and not _reads_shape(node):
                    seen.add(node)
                    pending.append(node)
        return found

    def is_removed(self, value: Any, path: str) -> bool:
        return value not in self.alive

    def _has_kernel(self, node: Any) -> bool:
        layer = self.wiring.layer(node)
        return layer is not None and any(weight.ndim > 1 for weight in layer.parameters())


Flow = NamesOnly | TracedFlow


def _reads_shape(node: Any) -> bool:
    return node.target is getattr or (node.op == "call_method" and node.target in ("size", "dim"))


def _with_ancestors(names: set[str]) -> set[str]:
    return {path for name in names for path in (name, *ancestors(name))}
