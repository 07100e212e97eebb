"""What lies around a layer on a tape: the concatenation or pooling before, and the sum after."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from densenas.graph.channels import Channels
from densenas.graph.layer import Epilogue, Join, Layer, channel_rows
from densenas.graph.nested import tree_map_only
from densenas.graph.rules.layers import operands
from densenas.graph.sized_calls import KINDS
from densenas.graph.tape import Op, Place, Value

_RESHAPES = {"flatten", "view", "reshape", "squeeze"}
_AVERAGES = {"mean", *(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3))}
_SUMS = {"add", "radd", "iadd"}
_AFFINE = {"batch_norm", "mul", "rmul", "imul", "sub", "clone", "contiguous", *_SUMS}


def _back_from(layer: Layer, channels: Channels) -> Iterator[tuple[Op, int]]:
    """The operations before a layer, last first, for as long as they keep its channels apart.

    Each comes with the dimension of the channels in its output.
    """
    value = operands(layer.calls[0])[0]
    dim = layer.dim % value.ndim
    while len(layer.calls) == 1 and (op := value.producer):
        yield op, dim
        if len(op.activations) != 1 or op in channels.normalised:
            return
        labels, (before,) = channels.of(value)[dim], op.activations
        same = [d for d, axis in enumerate(channels.of(before)) if axis is labels is not None]
        flattens = op.name in _RESHAPES and value.ndim == 2 and before.shape[0] == value.shape[0]
        if not same and not flattens:
            return
        value, dim = before, same[0] if same else 1


def _joins_along(op: Op | None, dim: int) -> bool:
    if op is None or KINDS.get(op.name) != "cat":
        return False
    return bool(op.kwargs.get("axis", op.arg(1, "dim", 0)) % op.outputs[0].ndim == dim)


def concatenation(
    layer: Layer, channels: Channels, *, nested: bool
) -> tuple[list[tuple[Value, int]], Join | None]:
    """The parts that a layer reads side by side, with their widths. Nothing if it reads no join.

    With `nested`, a part that is itself a concatenation counts as its own parts.
    """
    steps: list[Op] = []
    for op, dim in _back_from(layer, channels):
        if not _joins_along(op, dim):
            steps.append(op)
            continue
        given = op.arg(0, "tensors")
        parts = [part for each in given for part in (_parts(each, dim) if nested else [each])]
        if any(part.ndim != op.outputs[0].ndim for part in parts):
            break
        each = len(layer.inputs) // op.outputs[0].shape[dim]
        is_private = each == 1 and len(parts) == len(given)
        join = _private_join(op, dim, steps, channels) if is_private else None
        return [(part, part.shape[dim] * each) for part in parts], join
    return [], None


def _parts(value: Value, dim: int) -> list[Value]:
    if value.producer is None or not _joins_along(value.producer, dim):
        return [value]
    return [part for each in value.producer.arg(0, "tensors") for part in _parts(each, dim)]


def _private_join(op: Op, dim: int, steps: list[Op], channels: Channels) -> Join | None:
    sized = {size.op for size in channels.sizes}
    if any(len(each.outputs[0].consumers) > 1 or each in sized for each in [op, *steps]):
        return None
    tensors: dict[str, int] = {}
    waiting = [value for step in steps for value in step.inputs if value.constant is not None]
    while waiting:
        value = waiting.pop()
        waiting += value.producer.inputs if value.producer else []
        if len(value.consumers) > 1:
            return None
        if value.name and math.prod(value.shape) > 1:
            if math.prod(value.shape) != max(value.shape):
                return None
            tensors[value.name] = value.shape.index(max(value.shape))
    return Join(op, dim, steps, tensors)


def global_average(layer: Layer, channels: Channels) -> tuple[Place, int] | None:
    for op, dim in _back_from(layer, channels):
        if op.name in _AVERAGES and layer.taps == 1:
            (before,), after = op.activations, op.outputs[0]
            labels = channels.of(after)[dim]
            dims = [d for d, axis in enumerate(channels.of(before)) if axis is labels is not None]
            if dims and math.prod(after.shape) == before.shape[0] * len(layer.inputs):
                return op.place, dims[0]
        if op.name not in _RESHAPES:
            break
    return None


def next_norm(layer: Layer) -> Value | None:
    """The running mean of a batch norm that alone reads the layer."""
    readers = [op for call in layer.calls for op in call.outputs[0].consumers]
    if len(readers) != 1 or readers[0].name != "batch_norm":
        return None
    mean = readers[0].arg(1, "running_mean")
    fits = layer.dim % readers[0].outputs[0].ndim == 1
    return mean if fits and mean and mean.name and len(mean.consumers) == 1 else None


@torch.no_grad()
def epilogue(layer: Layer) -> Epilogue | None:
    call = layer.calls[0]
    value, bias, weight = call.outputs[0], operands(call)[2], layer.weight.constant
    if len(layer.calls) > 1 or weight is None or (bias and bias.constant is None):
        return None
    view = _only_reader(value) if call.name == "addmm" else None
    if view and view.name == "view" and view.outputs[0].shape[-1] == value.shape[-1]:
        value = view.outputs[0]  # it takes only matrices, so its rows are given their shape back
    # The affine steps are run again on an output of all zeros, and on one of all ones.
    shape = [n if d == layer.dim % value.ndim else 1 for d, n in enumerate(value.shape)]
    start = weight.new_zeros(shape) + (bias.constant.view(shape) if bias else 0)  # type: ignore[union-attr]
    probes = [start.expand(value.shape) + level for level in (0, 1)]
    while (op := _only_reader(value)) and _is_affine(op, value):
        probes, value = [_replayed(op, value, probe) for probe in probes], op.outputs[0]
    intercept, one = (channel_rows(probe, layer.dim) for probe in probes)
    if not (intercept.allclose(intercept[:1]) and one.allclose(one[:1])):
        return None
    shortcut, is_summed = None, False
    if op and op.name in _SUMS and len(op.activations) == 2 and not op.kwargs:
        (other,) = set(op.activations) - {value}
        is_summed = other.shape == value.shape
        made = other.producer
        if is_summed and made and made.index < call.index and len(made.outputs) == 1:
            shortcut, op = made.place, _only_reader(op.outputs[0])
    is_rectified = op is not None and op.name == "relu"
    slope = one[0] - intercept[0]
    return Epilogue(slope.float(), intercept[0].float().clone(), is_summed, shortcut, is_rectified)


def _only_reader(value: Value) -> Op | None:
    return value.consumers[0] if len(value.consumers) == 1 else None


def _is_affine(op: Op, value: Value) -> bool:
    uses = sum(arg is value for arg in op.args)
    if op.activations != [value] or uses != 1 or [v.shape for v in op.outputs] != [value.shape]:
        return False
    if op.name == "batch_norm":
        return not op.arg(5, "training")
    return op.name in _AFFINE or (op.name in ("div", "truediv") and op.args[0] is value)


def _replayed(op: Op, value: Value, x: Tensor) -> Tensor:
    def real(each: Value) -> Any:
        return x if each is value else each.constant.clone()  # type: ignore[union-attr]

    args, kwargs = tree_map_only(Value, real, (op.args, op.kwargs))
    return op.func(*args, **kwargs)
