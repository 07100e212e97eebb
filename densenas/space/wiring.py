"""The graph behind a supernet: what reads what, and what falls away."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import networkx as nx
from torch import fx, nn

from densenas.errors import DenseNASError, suggestion
from densenas.space.aliasing import mutates_input, protect_sources
from densenas.space.genotype import STATES, Genotype, GenotypeError, Operation, Outline, States
from densenas.space.junction import Junction
from densenas.space.surgery import narrowed_supernet
from densenas.space.tracing import trace
from densenas.stored import JsonFile

RESULT = "result"
ALWAYS = 0


class Wiring:
    """The data flow of a model with junctions.

    `flow` has the nodes of the traced graph, and `RESULT`. An edge u → v says that v needs u; its
    key is the source's name where it is a connection, and otherwise `ALWAYS`. What has no path to
    `RESULT` falls away. The model is shared, not copied.
    """

    def __init__(self, model: nn.Module) -> None:
        self.module = trace(model)
        protect_sources(self.module)
        self.junctions: dict[str, Junction] = {}
        """The searched junctions, in the order in which they run."""
        self.nodes: dict[str, fx.Node] = {}
        self.flow = nx.MultiDiGraph()
        for node in self.module.graph.nodes:
            self._add(node)
        if not self.junctions:
            raise DenseNASError(
                f"{type(model).__name__} has no searched junction. "
                "Build it with densenas.Junction, or pass it through densenas.relax."
            )

    def layer(self, node: fx.Node) -> nn.Module | None:
        return self.module.get_submodule(str(node.target)) if node.op == "call_module" else None

    def sources(self, name: str) -> dict[str, fx.Node]:
        """The node behind each source of a searched junction."""
        edges = self.flow.in_edges(self.nodes[name], keys=True)
        nodes = {source: node for node, _, source in edges}
        return {source: nodes[source] for source in self.junctions[name].sources}

    def dense(self) -> Genotype:
        junctions = self.junctions.items()
        return self.genotype({name: dict.fromkeys(j.sources, "full") for name, j in junctions})

    def genotype(
        self, junctions: Mapping[str, States], shares: Mapping[str, dict[str, float]] | None = None
    ) -> Genotype:
        """These states, checked, with the junctions that nothing reads marked as removed."""
        self._check(junctions)
        alive = self.alive(junctions)
        result: dict[str, States] = {}
        for name, junction in self.junctions.items():
            read = self.nodes[name] in alive
            result[name] = {s: junctions[name][s] if read else "cut" for s in junction.sources}
            if read and set(result[name].values()) == {"cut"}:
                problem = f"Every source of '{name}' is cut, but another layer reads it. Keep one."
                raise GenotypeError(problem, name)
        dead = frozenset(i for i, node in enumerate(self.module.graph.nodes) if node not in alive)
        return Genotype(result, dict(shares or {}), Outline(self._operations, dead))

    def checked(self, genotype: Genotype) -> Genotype:
        """As `genotype` does for its states, with its other changes kept."""
        changes = genotype.changes
        wiring = Wiring(narrowed_supernet(self.module, changes)) if changes else self
        return replace(wiring.genotype(genotype.junctions, genotype.shares), changes=changes)

    def load_genotype(self, path: Path) -> Genotype:
        """From a file, whose line is named if it does not fit."""
        stored = Genotype.load(path)
        try:
            return self.checked(stored)
        except GenotypeError as error:
            raise JsonFile(path, "genotype").error(["junctions", *error.keys], str(error)) from None

    def shares(self) -> dict[str, dict[str, float]]:
        return {name: junction.shares() for name, junction in self.junctions.items()}

    def alive(self, junctions: Mapping[str, States]) -> set[Hashable]:
        """The nodes of `flow` that the result still needs."""

        def kept(_: Hashable, reader: Any, source: Any) -> bool:
            return source == ALWAYS or junctions[reader.target][source] != "cut"

        return nx.ancestors(nx.subgraph_view(self.flow, filter_edge=kept), RESULT)

    @cached_property
    def _operations(self) -> tuple[Operation, ...]:
        places = {node: place for place, node in enumerate(self.module.graph.nodes)}

        def operation(node: fx.Node) -> Operation:
            layer, inputs = self.layer(node), tuple(map(places.__getitem__, node.all_input_nodes))
            if isinstance(layer, Junction):
                sources = zip(layer.sources, junction_inputs(node), strict=True)
                return Operation(inputs, str(node.target), {s: places[x] for s, x in sources}, True)
            if layer is not None:
                return Operation(inputs, has_kernel=any(w.ndim > 1 for w in layer.parameters()))
            return Operation(inputs, reads_shape=node.target in (getattr, "size", "dim"))

        return tuple(map(operation, places))

    def _add(self, node: fx.Node) -> None:
        self.flow.add_node(node)
        layer = self.layer(node)
        if isinstance(layer, Junction) and layer.searched:
            self._add_junction(node, layer)
            return
        for needed in node.all_input_nodes:
            self._needs(node, needed)
        if mutates_input(node) and node.all_input_nodes:
            self._needs(node.all_input_nodes[0] if node.users else RESULT, node)
        elif node.op in ("placeholder", "output") or (layer is None and not node.users):
            self._needs(RESULT, node)  # a call that nothing reads is an assertion

    def _add_junction(self, node: fx.Node, junction: Junction) -> None:
        name, sources = str(node.target), junction_inputs(node)
        if name in self.junctions:
            raise DenseNASError(f"The junction '{name}' is called twice. Give each call its own.")
        if len(sources) != len(junction.sources):
            raise DenseNASError(
                f"The junction '{name}' has {len(junction.sources)} sources, "
                f"but is called with {len(sources)}."
            )
        self.junctions[name], self.nodes[name] = junction, node
        for source, needed in zip(junction.sources, sources, strict=True):
            self.flow.add_edge(needed, node, key=source)

    def _needs(self, reader: Hashable, needed: Hashable) -> None:
        self.flow.add_edge(needed, reader, key=ALWAYS)

    def _check(self, junctions: Mapping[str, States]) -> None:
        _same_names("junction", junctions, self.junctions)
        for name, junction in self.junctions.items():
            _same_names(f"source of '{name}' named", junctions[name], junction.sources, name)
            for source, state in junctions[name].items():
                if state not in STATES:
                    problem = f"{state!r} is no state. {suggestion(str(state), STATES)}"
                    raise GenotypeError(problem, name, source)
                if state == "pointwise" and not junction.has_pointwise:
                    raise GenotypeError(
                        f"'{source}' of '{name}' cannot be pointwise: that needs an odd kernel "
                        "above 1. Make it full or cut.",
                        name,
                        source,
                    )


def junction_inputs(node: fx.Node) -> list[fx.Node]:
    sources = node.args[0] if node.args else node.kwargs["sources"]
    if not isinstance(sources, list | tuple):
        raise DenseNASError(f"Call the junction '{node.target}' with a list of its sources.")
    return list(sources)


def _same_names(
    what: str, given: Mapping[str, Any], known: Mapping[str, Any], *within: str
) -> None:
    for name in given:
        if name not in known:
            raise GenotypeError(
                f"The genotype does not fit this network, which has no {what} '{name}'. "
                f"{suggestion(name, known)}",
                *within,
                name,
            )
    for name in known:
        if name not in given:
            raise GenotypeError(
                f"The genotype does not fit this network: it lacks the {what} '{name}'. "
                "Use the space and options that it was made for.",
                *within,
            )
