"""Folds constant factors, such as CRDN's residual scale, into the layers before them."""

import operator

import torch
from torch import fx, nn

from densenas.graph.layer import PLAIN_LAYERS
from densenas.space.aliasing import private_layers

_PRODUCTS = (operator.mul, torch.mul, "mul")


@torch.no_grad()
def fold_scales(model: nn.Module) -> nn.Module:
    """Changes `model` in place. It is for inference only: the factors steady training."""
    if not isinstance(model, fx.GraphModule):
        return model
    layers = private_layers(model)

    def terms(node: fx.Node) -> list[fx.Node]:
        """A junction with full and pointwise connections is a sum of two layers."""
        is_sum = node.target == "add_" and len(node.all_input_nodes) == 2 and not node.kwargs
        return node.all_input_nodes if is_sum and len(node.users) == 1 else [node]

    for node in list(model.graph.nodes):
        numbers = [arg for arg in node.args if isinstance(arg, int | float)]
        if node.target not in _PRODUCTS or node.op == "call_module" or len(numbers) != 1:
            continue
        scaled = node.all_input_nodes[0]
        if all(type(layers.get(t)) in PLAIN_LAYERS and len(t.users) == 1 for t in terms(scaled)):
            for term in terms(scaled):
                for parameter in layers[term].parameters():
                    parameter.mul_(numbers[0])
            node.replace_all_uses_with(scaled)
            model.graph.erase_node(node)
    model.recompile()
    return model
