"""Rules for whole modules: which attributes hold their sizes, and what an opaque one does."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from densenas.errors import DenseNASError
from densenas.graph.channels import Channels
from densenas.graph.rules.registry import Unsupported, pinned_along, rule
from densenas.graph.tape import Op


@dataclass(frozen=True)
class LayerRule:
    """How a layer that treats each channel alone is narrowed. See `register_rule`.

    Args:
        dim: the dimension of its input and output that holds the channels.
        tensors: its parameters and buffers that have an entry for each channel, by name, each
            with the dimension of those entries.
        inputs: the attributes that hold the number of channels that it reads.
        outputs: likewise, for those that it writes.

    >>> import densenas
    >>> densenas.LayerRule(tensors={"weight": 0, "bias": 0}, inputs=("num_features",)).dim
    1
    """

    dim: int = 1
    tensors: Mapping[str, int] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


SEEN_THROUGH: dict[type[nn.Module], LayerRule] = {
    _ConvNd: LayerRule(inputs=("in_channels",), outputs=("out_channels",)),
    nn.Linear: LayerRule(-1, inputs=("in_features",), outputs=("out_features",)),
    nn.Embedding: LayerRule(-1, outputs=("embedding_dim",)),
    _NormBase: LayerRule(inputs=("num_features",)),
    nn.GroupNorm: LayerRule(inputs=("num_channels",)),
    nn.PReLU: LayerRule(inputs=("num_parameters",)),
}
"""The functions that these call have rules, so only their attributes need naming."""

OPAQUE: dict[type[nn.Module], LayerRule] = {}


def register_rule(kind: type[nn.Module], layer_rule: LayerRule) -> None:
    """Tells `shrink` that layers of this class treat each channel alone, and how to narrow them.

    Most layers need none, since densenas follows the torch functions that they call. It is for
    those that call something else, such as a compiled kernel.

    >>> import torch, densenas
    >>> class Gain(torch.nn.Module):
    ...     def __init__(self, channels):
    ...         super().__init__()
    ...         self.channels, self.gain = channels, torch.nn.Parameter(torch.ones(channels))
    ...     def forward(self, x):
    ...         return x @ self.gain.diag()
    >>> rule = densenas.LayerRule(dim=-1, tensors={"gain": 0}, inputs=("channels",))
    >>> densenas.register_rule(Gain, rule)
    """
    OPAQUE[kind] = layer_rule


def rule_for(module: nn.Module) -> LayerRule | None:
    known = SEEN_THROUGH | OPAQUE
    return next((known[kind] for kind in type(module).__mro__ if kind in known), None)


@rule("module")
def opaque_module(channels: Channels, op: Op) -> None:
    given, x = rule_for(op.func), op.inputs[0]  # type: ignore[arg-type]
    assert given is not None
    widths = [value.shape[given.dim] for value in op.outputs]
    if len(op.args) != 1 or widths != [x.shape[given.dim]]:
        raise Unsupported("has a rule, but does not map one tensor to one of the same width")
    dim = given.dim % x.ndim
    labels = pinned_along(channels, op, x, [other for other in range(x.ndim) if other != dim])
    for name, along in given.tensors.items():
        if name not in op.kwargs:
            raise DenseNASError(f"The rule for '{op.module}' names '{name}', which it lacks.")
        channels.tie(op, labels[dim], channels.of(op.kwargs[name])[along])
    (output,) = op.outputs
    channels.set(output, [labels[dim] if d == dim else None for d in range(output.ndim)])
