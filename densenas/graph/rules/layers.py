"""Rules for the functions that apply parameters: convolutions, linear maps and norms."""

import numpy as np

from densenas.graph.channels import Channels, Labels
from densenas.graph.rules.arithmetic import product
from densenas.graph.rules.registry import Unsupported, pinned_along, rule
from densenas.graph.tape import WEIGHT_POSITIONS, Op, Value

FIXED_INPUT = "its input has a fixed width"


def applies_weight(op: Op) -> bool:
    return op.name in WEIGHT_POSITIONS and op.place.ordinal == 0


def operands(op: Op) -> tuple[Value, Value, Value | None]:
    """The input, the weight and the bias of a call of a weight."""
    if op.name == "addmm":
        return op.args[1], op.args[2], op.args[0]
    return op.arg(0, "input"), op.arg(1, "weight"), op.arg(2, "bias")


def _per_channel(channels: Channels, op: Op, labels: Labels, *vectors: Value | None) -> Labels:
    return channels.tie(op, labels, *(channels.of(v)[0] for v in vectors if v and v.shape != (1,)))


@rule("linear matmul addmm")
def linear(channels: Channels, op: Op) -> None:
    x, weight, bias = operands(op)
    if not applies_weight(op) or weight.ndim != 2 or (bias and bias.ndim != 1):
        if op.name != "matmul":
            raise Unsupported("computes its weight as it runs")
        product(channels, op)
        return
    reads, writes = (1, 0) if op.name == "linear" else (0, 1)
    inputs = channels.labelled(weight, reads, "it is one channel wide")
    channels.tie(op, inputs, channels.labelled(x, -1, FIXED_INPUT))
    channels.inputs[op] = inputs
    outputs = channels.labelled(weight, writes, "it is one channel wide")
    channels.set(op.outputs[0], [*channels.of(x)[:-1], _per_channel(channels, op, outputs, bias)])


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(channels: Channels, op: Op) -> None:
    x, weight, bias = operands(op)
    if not applies_weight(op):
        raise Unsupported("computes its weight as it runs")
    if x.ndim != weight.ndim:
        raise Unsupported("is given no batch dimension")
    groups, transposed = op.arg(6, "groups", 1), "transpose" in op.name
    pinned_along(channels, op, weight, range(2, weight.ndim))
    labels = pinned_along(channels, op, x, range(2, x.ndim))
    # A weight's first dimension spans all groups, and its second spans one.
    across, within = (channels.labelled(weight, d, "it is one channel wide") for d in (0, 1))
    inputs = channels.labelled(x, 1, FIXED_INPUT)
    spread, share = within, across
    each = len(across) // groups
    if groups > 1 and (min(each, len(within)) == 1 or groups >= max(each, len(within))):
        # Many small groups go whole.
        whole = channels.new(int(groups))
        channels.hold(op, groups, whole)
        channels.tie(op, across, whole.repeat(each))
        spread, share = whole.repeat(len(within)), channels.new(each)
        channels.pin(np.concatenate([within, share]), "its groups go whole")
    elif groups > 1:
        # A few large ones each lose the same channels.
        spread, share = np.tile(within, groups), across[:each]
        channels.tie(op, across, np.tile(share, groups))
    channels.tie(op, inputs, across if transposed else spread)
    channels.inputs[op] = share if transposed else within
    labels[1] = _per_channel(channels, op, spread if transposed else across, bias)
    channels.set(op.outputs[0], labels)


@rule("embedding")
def embedding(channels: Channels, op: Op) -> None:
    indices, table = op.arg(0, "input"), op.arg(1, "weight")
    width = pinned_along(channels, op, table, [0])[1]
    channels.pin_all(indices, f"{op} takes it for indices")
    channels.set(op.outputs[0], [*[None] * indices.ndim, width])


@rule("batch_norm instance_norm prelu group_norm")
def channel_norm(channels: Channels, op: Op) -> None:
    x, *vectors = op.inputs
    if x.ndim < 2:
        raise Unsupported("is given no batch dimension")
    labels = pinned_along(channels, op, x, [0, *range(2, x.ndim)])
    labels[1] = _per_channel(channels, op, labels[1], *vectors)
    if op.name == "group_norm" and labels[1] is not None:
        # Whole groups go, so that the statistics of the others stay as they were.
        groups = labels[1].reshape(op.arg(1, "num_groups"), -1)
        channels.tie(op, labels[1], np.repeat(groups[:, 0], groups.shape[1]))
        channels.hold(op, op.arg(1, "num_groups"), groups[:, 0])
        if len(groups) == 1:
            channels.pin(labels[1], f"{op} has a single group")
    channels.set(op.outputs[0], labels)


@rule("layer_norm rms_norm")
def layer_norm(channels: Channels, op: Op) -> None:
    (x, *vectors), shape = op.inputs, op.arg(1, "normalized_shape")
    if len(shape) != 1:
        raise Unsupported("normalises over several dimensions")
    labels = channels.of(x)
    labels[-1] = _per_channel(channels, op, labels[-1], *vectors)
    channels.hold(op, shape[0], labels[-1])
    if labels[-1] is not None:
        channels.normalised[op] = x.ndim - 1
    channels.set(op.outputs[0], labels)


@rule("multi_head_attention_forward")
def packed_attention(channels: Channels, op: Op) -> None:
    raise Unsupported("needs its heads to fill its whole width")
