"""Replaces the layer at each site with a junction."""

import copy
from collections import Counter
from operator import getitem

import torch
from torch import fx, nn

from densenas.space.junction import Junction
from densenas.space.relaxing import runtime
from densenas.space.relaxing.sites import Site, concatenated, concatenation_axis
from densenas.space.relaxing.steps import Step


def insert_junctions(
    graph: fx.Graph, model: nn.Module, sites: list[Site], uses: Counter[int]
) -> dict[str, Junction]:
    """Rewrites `graph` to call the returned junctions. With no α yet, they are exact."""
    for cat in {cat for site in sites for cat in site.cats()}:
        _take_sizes_from_a_source(cat)
    planner = _Planner(graph, model, uses)
    # All are planned on the untouched graph, since sites share concatenations and steps.
    plans = [(site, *planner.plan(site)) for site in sites]
    for plan in plans:
        _connect(*plan)
    _erase_unread(graph, {step.node for site in sites for step in site.steps})
    return {site.name: junction for site, junction, _, _ in plans}


class _Planner:
    def __init__(self, graph: fx.Graph, model: nn.Module, uses: Counter[int]) -> None:
        self.model, self.uses = model, uses
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.writers: dict[fx.Node, list[fx.Node]] = {}
        for node in graph.nodes:
            for memory in node.meta.get("writes", ()):
                self.writers.setdefault(memory, []).append(node)

    def plan(self, site: Site) -> tuple[Junction, list[fx.Node], fx.Node | None]:
        """The junction, its sources, and the node to slice in their place."""
        staying = [i + 1 for i in range(len(site.steps)) if not self._can_move(site, i)]
        first = max(staying, default=0)
        chain = [site.cat, *(step.node for step in site.steps), site.reader]
        if any(self._is_disturbed(node, site.reader, chain) for node in chain[first:-1]):
            first = len(site.steps)
            staying.append(first)
        sources = self._sources(site.cat, site, chain)
        nodes = [node for node, _ in sources]
        names = _source_names(nodes, self.model)
        shape = chain[first].meta["call"].shape
        # After a flatten, one channel is several features.
        each = shape[site.axis] // sum(width for _, width in sources)
        widths = {name: width * each for name, (_, width) in zip(names, sources, strict=True)}
        layer = self.model.get_submodule(site.name)
        modules = [each for step in site.steps[first:] for each in _modules(step, layer.training)]
        dim = -1 if isinstance(layer, nn.Linear) and site.axis == len(shape) - 1 else site.axis
        junction = Junction(widths, layer, steps=modules, dim=dim, searched=False)  # type: ignore[arg-type]
        junction.training = junction.steps.training = layer.training
        return junction, nodes, chain[first] if staying else None

    def _can_move(self, site: Site, index: int) -> bool:
        step = site.steps[index]
        if step.modules is None or not step.private:
            return step.modules is not None
        if step.node.op == "call_module":
            module = self.model.get_submodule(str(step.node.target))
            vectors = [t for t in (*module.parameters(), *module.buffers()) if t.ndim]
            if any(self.uses[id(vector)] > 1 for vector in vectors):
                return False
        chain = {later.node for later in site.steps[index:]} | {site.reader}
        return all(
            _serves_only(user, chain) for node in chain - {site.reader} for user in node.users
        )

    def _sources(self, cat: fx.Node, site: Site, chain: list[fx.Node]) -> list[tuple[fx.Node, int]]:
        sources = []
        for node, shape in zip(concatenated(cat), cat.meta["call"].input_shapes, strict=True):
            nested = concatenation_axis(node) == site.axis
            if nested and not self._is_disturbed(node, site.reader, chain):
                sources += self._sources(node, site, chain)
            elif len(shape) > site.axis and shape[site.axis]:
                sources.append((node, shape[site.axis]))
        return sources

    def _is_disturbed(self, node: fx.Node, until: fx.Node, chain: list[fx.Node]) -> bool:
        """Whether something off the chain overwrites `node` or its inputs before `until`."""
        return any(
            self.position[node] < self.position[writer] < self.position[until]
            for memory in (node, *node.meta["reads"])
            for writer in self.writers.get(memory, ())
            if writer not in chain
        )


def _connect(site: Site, junction: Junction, sources: list[fx.Node], whole: fx.Node | None) -> None:
    reader, graph = site.reader, site.reader.graph
    if whole:
        widths = list(junction.sources.values())
        with graph.inserting_before(reader):
            parts = graph.call_function(torch.split, (whole, widths, junction.dim))
            parts.meta["reads"] = reader.meta["reads"]
            sources = [graph.call_function(getitem, (parts, i)) for i in range(len(widths))]
    else:
        reader.meta["reads"] = site.cat.meta["reads"]
        if site.steps:  # Where its last step was, so that dropout draws its random numbers in turn.
            site.steps[-1].node.append(reader)
    reader.args, reader.kwargs = (sources,), {}


def _erase_unread(graph: fx.Graph, steps: set[fx.Node]) -> None:
    """Layers whose output the original ignored stay: they may draw random numbers."""
    read_later: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in steps:
            needed = bool(node.meta["writes"] & read_later)
        else:
            needed = bool(node.meta.get("writes")) or _has_effects(node)
        if node.users or needed:
            read_later |= node.meta.get("reads", set())
        else:
            graph.erase_node(node)


def _take_sizes_from_a_source(cat: fx.Node) -> None:
    """Otherwise, asking a concatenation for its size would keep every source alive."""
    shape, axis, source = cat.meta["call"].shape, concatenation_axis(cat), cat
    while concatenation_axis(source) == axis:
        shapes = zip(concatenated(source), source.meta["call"].input_shapes, strict=True)
        source = next(node for node, other in shapes if len(other) == len(shape))
    for user in list(cat.users):
        if user.target == "size" and isinstance(user.args[1], int):
            if user.args[1] % len(shape) == axis:
                user.replace_all_uses_with(shape[axis])
            user.replace_input_with(cat, source)


def _modules(step: Step, training: bool) -> list[nn.Module]:
    modules = copy.deepcopy(step.modules or [])
    return modules if step.node.op == "call_module" else [m.train(training) for m in modules]


def _serves_only(node: fx.Node, chain: set[fx.Node]) -> bool:
    """Whether `node` is on the chain, or is a size that only the chain reads."""
    is_number = "call" in node.meta and node.meta["call"].shape is None and not _has_effects(node)
    return node in chain or (is_number and all(_serves_only(user, chain) for user in node.users))


def _has_effects(node: fx.Node) -> bool:
    if node.op in ("placeholder", "output") or node.target is runtime.when:
        return True
    is_random = "rand" in str(node.target) or "dropout" in str(node.target)
    return is_random or ("call" in node.meta and node.op == "call_module")


def _source_names(sources: list[fx.Node], root: nn.Module) -> list[str]:
    """Names each source after the layer or argument that made it."""
    seen: Counter[str] = Counter()
    names = []
    for source in sources:
        name = _name(source, root)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def _name(node: fx.Node, root: nn.Module) -> str:
    if node.op in ("placeholder", "get_attr"):
        return str(node.target)
    if node.op == "call_module":
        weights = root.get_submodule(str(node.target)).parameters()
        if any(weight.ndim > 1 for weight in weights):
            return str(node.target)
    if "call" not in node.meta:  # A choice, such as between a tensor and the same, padded.
        options = [option for option in node.all_input_nodes if _is_tensor(option)]
        return _name(options[0], root) if options else "choice"
    whole = node.args[0] if node.args else None
    if node.target is getitem and isinstance(whole, fx.Node):
        part = f"[{node.args[1]}]" if isinstance(node.args[1], int | str) else ""
        return _name(whole, root) + part
    tensors = [argument for argument in node.all_input_nodes if _is_tensor(argument)]
    if len(tensors) == 1:
        return _name(tensors[0], root)
    if node.op == "call_module":
        return str(node.target)
    operation = getattr(node.target, "__name__", str(node.target)).strip("_")
    return f"{node.meta['call'].scope}.{operation}".lstrip(".")


def _is_tensor(node: fx.Node) -> bool:
    if "call" not in node.meta:
        return any(map(_is_tensor, node.all_input_nodes))
    return node.meta["call"].shape is not None and node.op != "get_attr"
