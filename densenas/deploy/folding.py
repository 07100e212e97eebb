"""Folds constant factors, such as CRDN's residual scale, into the layers before them."""

import operator
from collections import Counter

import torch
from torch import fx, nn

_LINEAR = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


@torch.no_grad()
def fold_scales(model: nn.Module) -> nn.Module:
    """Changes `model` in place. It is for inference only: the factors steady training."""
    if not isinstance(model, fx.GraphModule):
        return model
    calls = Counter(node.target for node in model.graph.nodes)
    holders = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    for node in model.graph.find_nodes(op="call_function", target=operator.mul):
        scaled, factor = node.args if isinstance(node.args[0], fx.Node) else node.args[::-1]
        if not isinstance(factor, int | float) or scaled.op != "call_module":
            continue
        layer = model.get_submodule(scaled.target)
        private = calls[scaled.target] == 1 and all(holders[id(p)] == 1 for p in layer.parameters())
        if type(layer) in _LINEAR and private and len(scaled.users) == 1:
            for parameter in layer.parameters():
                parameter.mul_(factor)
            node.replace_all_uses_with(scaled)
            model.graph.erase_node(node)
    model.recompile()
    return model
