"""Finds the layers that read a concatenation, and tells which can become junctions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx, nn
from torch.nn.utils import parametrize

from densenas.graph.layer import PLAIN_LAYERS
from densenas.space.junction import Layer
from densenas.space.relaxing.recorder import CONCATENATIONS
from densenas.space.relaxing.steps import Step, as_step, has_hooks

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LAYERS = (*PLAIN_LAYERS, *_TRANSPOSED)
_FUNCTIONS = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "linear"), "it is a function, not a layer"),
    **dict.fromkeys(("group_norm", "layer_norm"), "it is not channel-wise"),
}


@dataclass
class Site:
    """A layer that reads a concatenation along `axis`, after some steps."""

    cat: fx.Node
    axis: int
    steps: list[Step]
    reader: fx.Node

    @property
    def name(self) -> str:
        return str(self.reader.target)

    def cats(self) -> set[fx.Node]:
        """The concatenation and those nested in it."""
        found, waiting = set(), [self.cat]
        while waiting:
            found.add(cat := waiting.pop())
            waiting += [node for node in concatenated(cat) if concatenation_axis(node) == self.axis]
        return found


def find_sites(
    graph: fx.Graph, root: nn.Module, uses: Counter[int]
) -> tuple[list[Site], dict[str, str]]:
    """The sites that can be junctions, and by name the reasons why other readers cannot."""
    sites: list[Site] = []
    skipped: dict[str, str] = {}
    for cat in graph.nodes:
        axis = concatenation_axis(cat)
        if axis:
            for site in _readers(cat, axis, [], root):
                if site.reader.op != "call_module":
                    skipped |= _functional_obstacle(site.reader)
                elif reason := _obstacle(site, root.get_submodule(site.name), uses):
                    skipped[site.name] = reason
                elif isinstance(root.get_submodule(site.name), Layer):
                    sites.append(site)
    return sites, skipped


def concatenation_axis(node: fx.Node) -> int | None:
    if node.target not in CONCATENATIONS or "out" in node.kwargs:
        return None
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis", 0))
    if not isinstance(dim, int) or not isinstance(concatenated(node), list | tuple):
        return None
    return dim % len(node.meta["call"].shape)


def concatenated(cat: fx.Node) -> list[fx.Node]:
    return cat.args[0] if cat.args else cat.kwargs["tensors"]  # type: ignore[return-value]


def _readers(cat: fx.Node, axis: int, steps: list[Step], root: nn.Module) -> Iterator[Site]:
    last = steps[-1].node if steps else cat
    for user in last.users:
        takes_it = "call" in user.meta and user.args[:1] == (last,)
        if takes_it and (step := as_step(user, root, axis)):
            yield from _readers(cat, axis, [*steps, step], root)
        else:
            yield Site(cat, axis, steps, user)


def _obstacle(site: Site, layer: nn.Module, uses: Counter[int]) -> str | None:
    if not isinstance(layer, LAYERS):
        if has_hooks(layer):
            return "it has hooks"
        mixes = isinstance(layer, nn.GroupNorm | nn.LayerNorm | nn.RMSNorm)
        if mixes or next(layer.children(), None) is None:
            return f"{type(layer).__name__} is not channel-wise, so the sources cannot be parted"
        return None
    rank = len(site.reader.meta["call"].input_shapes[0])
    if isinstance(layer, nn.Linear):
        along_channels = site.axis == rank - 1
    else:
        along_channels = site.axis == 1 and rank == layer.weight.ndim
    if not along_channels:
        return "its input is concatenated along another axis than its channels"
    if isinstance(layer, _TRANSPOSED):
        return "it is a transposed convolution"
    if getattr(layer, "groups", 1) != 1:
        return "it is a grouped convolution"
    if parametrize.is_parametrized(layer) or not isinstance(layer.weight, nn.Parameter):
        return "its weight is computed, as by weight norm or spectral norm"
    if _overrides_forward(layer):
        return f"{type(layer).__name__} has a forward of its own"
    if has_hooks(layer):
        return "it has hooks"
    if any(uses[id(parameter)] > 1 for parameter in layer.parameters()):
        return "its weights are shared, or it is called more than once"
    if not site.reader.users:
        return "its output is unused, or used only where tracing cannot follow"
    return None


def _overrides_forward(layer: nn.Module) -> bool:
    base = next(kind for kind in PLAIN_LAYERS if isinstance(layer, kind))
    return any(
        name in vars(layer) or getattr(type(layer), name, None) is not getattr(base, name, None)
        for name in ("forward", "_conv_forward")
    )


def _functional_obstacle(node: fx.Node) -> dict[str, str]:
    modules = [arg for arg in node.all_input_nodes if arg.op == "get_attr"]
    if "call" not in node.meta and modules:
        return {str(modules[0].target): "it runs only in one mode, or at some sizes"}
    name = getattr(node.target, "__name__", "")
    if name not in _FUNCTIONS:
        return {}
    call = node.meta["call"]
    return {f"{call.scope}.{name}".lstrip("."): f"{_FUNCTIONS[name]} ({call.where})"}
