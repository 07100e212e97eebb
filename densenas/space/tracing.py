"""A search space as a `torch.fx` graph whose junctions are leaves."""

import copy

from torch import fx, nn

from densenas.errors import DenseNASError
from densenas.graph.running import mode
from densenas.space.junction import Junction
from densenas.space.origin import mark_origin, origin_of


def trace(model: nn.Module) -> fx.GraphModule:
    """The graph of `model`, over the same layers."""
    if isinstance(model, fx.GraphModule):
        return model
    root = copy.copy(model)  # tracing stores constants on its root
    try:
        traced = fx.GraphModule(root, _graph(root), type(model).__name__)
    except Exception as error:
        raise DenseNASError(
            f"{type(model).__name__} cannot be traced: {error}\n"
            "Move that code into a submodule that holds no junction."
        ) from error
    mark_origin(traced, origin_of(model))
    return traced


def _graph(model: nn.Module) -> fx.Graph:
    """Traces in both modes, since a graph would freeze anything that reads `self.training`."""
    graphs = []
    for training in (True, False):
        with mode(model, training=training):
            graphs.append(_Tracer().trace(copy.copy(model) if training else model))
    if str(graphs[0]) != str(graphs[1]):
        raise ValueError("its forward reads self.training.")
    return graphs[1]


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if isinstance(m, Junction):
            return True
        if any(isinstance(child, Junction) for child in m.modules()):
            return False
        # A module with no junction that cannot be opened up runs as the Python that it is.
        return super().is_leaf_module(m, module_qualified_name) or not _traceable(m)


def _traceable(module: nn.Module) -> bool:
    try:
        _graph(copy.copy(module))
    except Exception:
        return False
    return True
