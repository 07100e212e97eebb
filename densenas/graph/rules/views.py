"""Rules for the operations that only move values: reshapes, splits, slices and concatenations."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from densenas.graph.channels import Channels, Labels
from densenas.graph.rules.registry import Unsupported, dims_of, pinned_along, rule
from densenas.graph.sized_calls import basic_index, given_shape
from densenas.graph.tape import Op, Value

MAX_MERGED = 2**20
"""A reshape that merges channels with more values than this pins them."""


@rule("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
def reshape(channels: Channels, op: Op) -> None:
    x, output = op.inputs[0], op.outputs[0]
    if math.prod(x.shape) != math.prod(output.shape) or 0 in x.shape:
        raise Unsupported("changes the type of its values")
    old, new = channels.of(x), list[Labels]([None] * output.ndim)
    for before, after in _matching_dims(x.shape, output.shape):
        size = math.prod(x.shape[dim] for dim in before)
        if all(old[dim] is None for dim in before):
            continue
        if size > MAX_MERGED:
            pinned_along(channels, op, x, before)
            continue
        whole = old[before[0]]
        if len(before) > 1 or whole is None:
            factors = [channels.labelled(x, d, f"{op} merges it with a fixed size") for d in before]
            channels.factorise(op, whole := channels.new(size), factors)
        parts = [whole] if len(after) == 1 else [channels.new(output.shape[d]) for d in after]
        if len(after) > 1:
            channels.factorise(op, whole, parts)
        for dim, part in zip(after, parts, strict=True):
            new[dim] = part
    if op.name.endswith("_as"):
        pairs = zip(new, channels.of(op.inputs[-1]), strict=True)
        new = [channels.tie(op, *pair) for pair in pairs]
    channels.set(output, new)
    if op.name in ("view", "reshape"):
        _hold_shape(channels, op, given_shape(op.args, op.kwargs), new)
    elif op.name == "unflatten":
        _hold_shape(channels, op, op.arg(2, "sizes"), new[op.arg(1, "dim") % x.ndim :])


def _hold_shape(channels: Channels, op: Op, sizes: Sequence[Any], labels: Sequence[Labels]) -> None:
    for size, axis in zip(sizes, labels, strict=False):
        channels.hold(op, size, axis)


def _matching_dims(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions, old and new, that hold the same values, without ones."""
    olds, news = ([dim for dim, size in enumerate(shape) if size > 1] for shape in (old, new))
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        while gap := math.prod(old[d] for d in before) - math.prod(new[d] for d in after):
            (after if gap > 0 else before).append((news if gap > 0 else olds).pop(0))
        yield before, after


@rule("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def permute(channels: Channels, op: Op) -> None:
    x = op.inputs[0]
    # Distinct sizes show where each dimension goes.
    moved = op.func(torch.empty(tuple(range(x.ndim)), device="meta"), *op.args[1:], **op.kwargs)
    channels.set(op.outputs[0], [channels.of(x)[dim] for dim in moved.shape])


@rule("expand broadcast_to repeat tile")
def repeat(channels: Channels, op: Op) -> None:
    x, output = op.inputs[0], op.outputs[0]
    old = [*[None] * (output.ndim - x.ndim), *channels.of(x)]
    pairs = zip(old, output.shape, strict=True)
    new = [None if axis is None else np.tile(axis, size // len(axis)) for axis, size in pairs]
    channels.set(output, new)
    if op.name == "expand":
        _hold_shape(channels, op, given_shape(op.args, op.kwargs), new)


@rule("repeat_interleave")
def repeat_interleave(channels: Channels, op: Op) -> None:
    times, dim = op.arg(1, "repeats"), op.arg(2, "dim")
    if not isinstance(times, int) or dim is None:
        raise Unsupported("repeats unevenly")
    labels = channels.of(op.inputs[0])
    labels[dim] = None if (axis := labels[dim]) is None else axis.repeat(times)
    channels.set(op.outputs[0], labels)


@rule("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(channels: Channels, op: Op) -> None:
    x, output = op.inputs[0], op.outputs[0]
    labels = pinned_along(channels, op, x, [-2, -1])
    if (axis := labels[-3]) is not None and op.name == "pixel_unshuffle":
        labels[-3] = axis.repeat(output.shape[-3] // len(axis))
    elif axis is not None:
        labels[-3] = channels.tie(op, *axis.reshape(output.shape[-3], -1).T)
    channels.set(output, labels)


@rule("channel_shuffle")
def channel_shuffle(channels: Channels, op: Op) -> None:
    labels, groups = channels.of(op.inputs[0]), op.arg(1, "groups")
    if (axis := labels[1]) is not None:
        parts = axis.reshape(groups, -1)
        channels.tie(op, *parts)
        labels[1] = parts.T.flatten()
    channels.set(op.outputs[0], labels)


@rule("cat concat concatenate stack")
def concatenate(channels: Channels, op: Op) -> None:
    output = op.outputs[0]
    dim = op.kwargs.get("axis", op.arg(1, "dim", 0)) % output.ndim
    parts: list[Value] = [part for part in op.arg(0, "tensors") if part.shape != (0,)]
    each = [channels.of(part) for part in parts]
    if op.name == "stack":
        each = [[*labels[:dim], None, *labels[dim:]] for labels in each]
    by_dim = enumerate(zip(*each, strict=True))
    new = [None if d == dim else channels.tie(op, *axes) for d, axes in by_dim]
    if op.name != "stack":
        if output.shape[dim] > MAX_MERGED:
            raise Unsupported("is too long to follow")
        joined = np.concatenate([channels.labelled(x, dim, "its width is fixed") for x in parts])
        new[dim] = channels.tie(op, channels.new(len(joined)), joined)
    channels.set(output, new)


@rule("split split_with_sizes chunk")
def split(channels: Channels, op: Op) -> None:
    labels, dim = channels.of(op.inputs[0]), op.arg(2, "dim", 0)
    whole, start = labels[dim], 0
    sizes = op.args[1] if len(op.args) > 1 and op.name != "chunk" else None
    for at, part in enumerate(op.outputs):
        if whole is not None:
            labels[dim], start = whole[start : start + part.shape[dim]], start + part.shape[dim]
        channels.set(part, labels)
        channels.hold(op, sizes[at] if isinstance(sizes, Sequence) else sizes, labels[dim])


@rule("unbind select")
def unbind(channels: Channels, op: Op) -> None:
    x = op.inputs[0]
    (dim,) = dims_of(op.arg(1, "dim", 0), x.ndim)
    labels = pinned_along(channels, op, x, [dim])
    for output in op.outputs:
        channels.set(output, labels[:dim] + labels[dim + 1 :])


@rule("narrow")
def narrow(channels: Channels, op: Op) -> None:
    dim, start, length = op.arg(1, "dim"), op.arg(2, "start"), op.arg(3, "length")
    labels = channels.of(op.inputs[0])
    if (whole := labels[dim]) is not None:
        if not isinstance(start, int):
            raise Unsupported("starts where a tensor says")
        labels[dim] = whole[start:][:length]
        channels.hold(op, start, whole[:start])
        channels.hold(op, length, labels[dim])
    channels.set(op.outputs[0], labels)


@rule("getitem")
def getitem(channels: Channels, op: Op) -> None:
    x, output = op.args[0], op.outputs[0]
    rows = op.args[1]
    if isinstance(rows, Value) and not rows.floating and rows.ndim == output.ndim - x.ndim + 1:
        channels.pin_all(rows, f"{op} takes it for indices")
        channels.set(output, [*[None] * rows.ndim, *pinned_along(channels, op, x, [0])[1:]])
        return
    index = basic_index(op.args[1], x.ndim)
    if index is None:
        raise Unsupported("picks by a tensor or a list")
    old, new = iter(channels.of(x)), list[Labels]()
    for item in index:
        labels = None if item is None else next(old)
        if labels is not None and (isinstance(item, int) or item.step not in (None, 1)):
            channels.pin(labels, f"{op} picks from it by position")
            labels = None
        if labels is not None:
            channels.hold(op, item.start, labels[: item.start or 0])
            channels.hold(op, item.stop, labels[: item.stop])
        if not isinstance(item, int):
            new.append(None if labels is None else labels[item])
    channels.set(output, new)
