"""Turns a weight that a module computes on each call, as under weight norm, into a parameter."""

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from densenas.graph.running import mode

_HOOKS = (WeightNorm, SpectralNorm, prune.BasePruningMethod)


def computes_weights(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    return parametrize.is_parametrized(module) or any(isinstance(hook, _HOOKS) for hook in hooks)


@torch.no_grad()
def bake(module: nn.Module) -> None:
    """In place. The weights are those of eval mode, and train if what computed them did."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, _HOOKS):
            name = hook._tensor_name if isinstance(hook, prune.BasePruningMethod) else hook.name
            parts = [x for n, x in module.named_parameters(recurse=False) if n.startswith(name)]
            hook.remove(module)
            getattr(module, name).requires_grad_(any(part.requires_grad for part in parts))
            del module._forward_pre_hooks[key]
    if parametrize.is_parametrized(module):
        # Torch's own removal edits a class that the model shares with all its copies.
        with mode(module, training=False):
            recipes = dict(module.get_submodule("parametrizations").named_children())
            values = {name: getattr(module, name).clone() for name in recipes}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, value in values.items():
            if flags := [part.requires_grad for part in recipes[name].parameters()]:
                module.register_parameter(name, nn.Parameter(value, any(flags)))
            else:
                module.register_buffer(name, value)
    # They convert the keys of what is now gone, and weight norm's cannot be pickled.
    module._load_state_dict_pre_hooks.clear()
    module._state_dict_hooks.clear()
