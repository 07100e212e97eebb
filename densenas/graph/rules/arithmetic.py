"""Rules for arithmetic on activations: pointwise, pooling, reductions and attention."""

import math

import numpy as np
import torch

from densenas.graph.channels import Channels, Labels
from densenas.graph.rules.registry import Unsupported, broadcast, dims_of, pinned_along, rule
from densenas.graph.tape import Op, Value

_POOLINGS = "max", "avg", "lp", "adaptive_max", "adaptive_avg"
_POOLS = [f"{kind}_pool{n}d" for kind in _POOLINGS for n in (1, 2, 3)]


@rule(
    "add radd iadd sub rsub isub mul rmul imul div truediv rtruediv itruediv rdiv pow rpow neg "
    "relu relu6 leaky_relu rrelu elu selu celu gelu silu mish hardtanh hardswish hardsigmoid "
    "softplus softsign log_sigmoid tanhshrink hardshrink softshrink threshold sigmoid tanh "
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout "
    "clone contiguous detach data to type type_as float double half bfloat16 cpu cuda "
    "where masked_fill clamp clip zeros_like ones_like full_like empty_like rand_like randn_like "
    "expand_as and or invert"
)
def pointwise(channels: Channels, op: Op) -> None:
    if not op.outputs or (op.name == "where" and len(op.args) == 1):
        raise Unsupported("hands its values to Python")
    # Activations first: a value keeps its labels, which tells that its channels passed through.
    inputs = sorted(op.inputs, key=lambda value: value.constant is not None)
    operands = [(value.shape, channels.of(value)) for value in inputs]
    for output in op.outputs:
        channels.set(output, broadcast(channels, op, output.shape, operands))


def if_pointwise(channels: Channels, op: Op) -> None:
    """The rule of last resort, for whatever PyTorch itself tags as pointwise."""
    overload = getattr(getattr(torch.ops.aten, op.name, None), "default", None)
    if overload is None or torch.Tag.pointwise not in overload.tags:
        raise Unsupported("has no rule")
    pointwise(channels, op)


@rule(" ".join(f"{name} {name}_with_indices" for name in _POOLS))
def pool(channels: Channels, op: Op) -> None:
    sides = int(op.name.partition("_pool")[2][0])
    labels = pinned_along(channels, op, op.inputs[0], range(-sides, 0))
    for output in op.outputs:
        channels.set(output, labels)


@rule("interpolate")
def interpolate(channels: Channels, op: Op) -> None:
    x = op.inputs[0]
    channels.set(op.outputs[0], pinned_along(channels, op, x, range(2, x.ndim)))


@rule("grid_sample")
def grid_sample(channels: Channels, op: Op) -> None:
    channels.pin_all(op.arg(1, "grid"), f"{op} takes it for coordinates")
    x = op.inputs[0]
    channels.set(op.outputs[0], pinned_along(channels, op, x, [0, *range(2, x.ndim)]))


@rule("pad")
def pad(channels: Channels, op: Op) -> None:
    padded = {-1 - at // 2 for at, margin in enumerate(op.arg(1, "pad")) if margin}
    channels.set(op.outputs[0], pinned_along(channels, op, op.inputs[0], padded))


@rule("softmax log_softmax cumsum flip roll normalize")
def along(channels: Channels, op: Op) -> None:
    """Keeps the shape, and mixes along some dimensions."""
    x = op.inputs[0]
    if op.name == "normalize":
        dims = op.arg(2, "dim", 1)
    elif op.name == "roll":
        dims = op.arg(2, "dims")
    else:
        dims = op.args[1:] if len(op.args) > 2 and op.name == "flip" else op.arg(1, "dim")
    labels = pinned_along(channels, op, x, dims_of(op.kwargs.get("dims", dims), x.ndim))
    channels.set(op.outputs[0], labels)


@rule("sum mean amax amin max min var std logsumexp norm linalg_norm linalg_vector_norm")
def reduce(channels: Channels, op: Op) -> None:
    if len(op.inputs) == 2:  # the larger or smaller of two
        pointwise(channels, op)
        return
    x, output = op.inputs[0], op.outputs[0]
    given = op.kwargs.get("axis", op.arg(2 if op.name.endswith("norm") else 1, "dim"))
    dims = dims_of(None if isinstance(given, bool) else given, x.ndim) if x.ndim else []
    keeps_dims = output.ndim == x.ndim
    if op.name in ("mean", "var", "std") and keeps_dims and len(dims) == 1:  # a norm, written out
        labels = channels.of(x)
        if labels[dims[0]] is not None:
            channels.normalised[op] = dims[0]
        labels[dims[0]] = None
    else:
        labels = pinned_along(channels, op, x, dims)
    for output in op.outputs:
        channels.set(output, [axis for d, axis in enumerate(labels) if keeps_dims or d not in dims])


@rule("glu")
def glu(channels: Channels, op: Op) -> None:
    labels, dim = channels.of(op.inputs[0]), op.arg(1, "dim", -1)
    if (whole := labels[dim]) is not None:
        labels[dim] = channels.tie(op, *np.split(whole, 2))
    channels.set(op.outputs[0], labels)


@rule("bmm mm baddbmm")
def product(channels: Channels, op: Op) -> None:
    """A batched matrix product of two activations."""
    *added, left, right = [arg for arg in (*op.args, *op.kwargs.values()) if isinstance(arg, Value)]
    if min(left.ndim, right.ndim) < 2:
        raise Unsupported("multiplies by a vector")
    output = op.outputs[0]
    rows, columns = pinned_along(channels, op, left, [-1]), pinned_along(channels, op, right, [-2])
    operands = [((*left.shape[:-1], 1), rows), ((*right.shape[:-2], 1, right.shape[-1]), columns)]
    operands += [(value.shape, channels.of(value)) for value in added]
    _finish_product(channels, op, broadcast(channels, op, output.shape, operands), left.shape[-1])


@rule("scaled_dot_product_attention")
def attention(channels: Channels, op: Op) -> None:
    query, key, value = (op.arg(at, name) for at, name in enumerate(["query", "key", "value"]))
    output, operands = op.outputs[0], []
    for each in op.inputs:
        shape, labels = list(each.shape), pinned_along(channels, op, each, [-2, -1])
        if each in (key, value) and each.ndim > 2 and op.kwargs.get("enable_gqa"):
            shared = channels.labelled(each, -3, f"{op} has keys of a fixed number")
            shape[-3], labels[-3] = query.shape[-3], shared.repeat(query.shape[-3] // shape[-3])
        operands.append((shape[:-2], labels[:-2]))
    labels = [*broadcast(channels, op, output.shape[:-2], operands), None, None]
    _finish_product(channels, op, labels, key.shape[-2] * (1 + key.shape[-1] / value.shape[-1]))


@rule("einsum")
def einsum(channels: Channels, op: Op) -> None:
    equation, *rest = op.args
    if not isinstance(equation, str) or "->" not in equation or "..." in equation:
        raise Unsupported("does not name all its dimensions")
    terms, result = equation.replace(" ", "").split("->")
    operands = rest[0] if isinstance(rest[0], list | tuple) else rest
    found: dict[str, list[Labels]] = {}
    sizes: dict[str, int] = {}
    for term, value in zip(terms.split(","), operands, strict=True):
        summed = [dim for dim, letter in enumerate(term) if letter not in result]
        labels = pinned_along(channels, op, value, summed)
        for letter, size, axis in zip(term, value.shape, labels, strict=True):
            if size > 1:
                sizes[letter] = size
                found.setdefault(letter, []).append(axis)
    depth = math.prod(size for letter, size in sizes.items() if letter not in result)
    labels = [channels.tie(op, *found.get(letter, [])) for letter in result]
    _finish_product(channels, op, labels, depth if len(operands) > 1 else 0)


def _finish_product(channels: Channels, op: Op, labels: list[Labels], depth: float) -> None:
    """`depth` is the MACs for each value of the output."""
    channels.set(op.outputs[0], labels)
    channels.multi_adds[op] = round(depth * math.prod(op.outputs[0].shape))
    channels.heads += [axis for axis in labels[:-2] if axis is not None]
