"""Rewrites that do the same sums in less work, or by operators that have quick integer kernels.

Each takes a node, and does nothing unless its pattern starts there.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript.optimizer import optimize_ir

from densenas.deploy.flat_model import Feed
from densenas.deploy.rewrites.editing import (
    append,
    attribute,
    constant,
    graph_bytes,
    insert,
    note_shapes,
    operands,
    replace,
    same_outputs,
    set_input,
    shape,
    sole_reader,
    substitute,
    tidy,
)
from densenas.deploy.rewrites.weighted_nodes import WeightedNode, is_padded
from densenas.deploy.serialised import editable, weights_folder

Rewrite = Callable[[ir.Node], None]

ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Erf", "Gelu", "Tanh", "Sigmoid"}
    | {"Relu", "LeakyRelu", "Clip", "HardSwish", "HardSigmoid"}
)


def prepared(graph: bytes, feed: Feed) -> ir.Model:
    """With constants and norms folded, and its shapes noted at `feed`."""
    optimize_ir(model := editable(graph))
    ClearMetadataAndDocStringPass()(model)
    note_shapes(model, feed)
    return model


def simplified(graph: bytes, feed: Feed) -> ir.Model:
    return rewritten(prepared(graph, feed), LESS_WORK, feed)


def with_less_work(graph: bytes, feed: Feed) -> bytes:
    """A float graph, rewritten if it has one of the patterns that are faster in any precision."""
    nodes = () if weights_folder(graph) else editable(graph).graph
    if not any(x.op_type == "AveragePool" or _reads_one_token(x) for x in nodes):
        return graph
    with suppress(Exception):  # It may be meant for another runtime.
        return graph_bytes(simplified(graph, feed))
    return graph


def rewritten(model: ir.Model, rewrites: Iterable[Rewrite], feed: Feed) -> ir.Model:
    """A copy that shares the weights. It is unchanged unless it gives the same for `feed`."""
    changed = model.clone()
    for rewrite in rewrites:
        for node in list(changed.graph):
            rewrite(node)
        tidy(changed)
    return changed if same_outputs(changed, model, feed) else model.clone()


def pool_before_pointwise(pool: ir.Node) -> None:
    """An average and a 1×1 commute, and the 1×1 then has a quarter of the positions."""
    if pool.op_type != "AveragePool" or is_padded(pool):
        return
    between = operands(pool)[0]
    layer = WeightedNode.of(between.producer())
    if not (layer and layer.is_convolution and sole_reader(between, "AveragePool")):
        return
    strides = attribute(layer.node, "strides", ())
    if math.prod((*layer.stored_shape[2:], *strides)) == 1 and not is_padded(layer.node):
        options = {name: each.value for name, each in pool.attributes.items()}
        pooled = insert(layer.node, "AveragePool", layer.input, **options)
        pooled.type = between.type
        pooled.meta["shape"] = (*shape(layer.input)[:2], *shape(pool.outputs[0])[2:])
        set_input(layer.node, 0, pooled)
        between.shape = None
        replace(pool.outputs[0], between)
        pool_before_pointwise(pooled.producer())  # A low-rank 1×1 is two of them.


def chain_concatenations(node: ir.Node) -> None:
    """cat(a, b, c) becomes cat(cat(a, b), c) where cat(a, b) exists: longer runs to copy."""
    if node.op_type != "Concat" or len(shape(node.outputs[0])) < 3:
        return
    for other in operands(node)[0].consumers():
        head, sources = operands(other), operands(node)
        is_alike = other.op_type == "Concat" and other.graph is node.graph
        is_alike &= attribute(other, "axis") == attribute(node, "axis")
        if is_alike and 1 < len(head) < len(sources) and head == sources[: len(head)]:
            sources[: len(head)] = other.outputs
            node.resize_inputs(len(sources))
            for index, source in enumerate(sources):
                node.replace_input_with(index, source)
            chain_concatenations(node)
            break


def compute_only_the_token_read(gather: ir.Node) -> None:
    """Where only the first or last token is read, what treats each token alone needs only that."""
    index = constant(gather.inputs[1]) if _reads_one_token(gather) else None
    if index is None or index.tolist() not in (0, -1) or len(shape(operands(gather)[0])) != 3:
        return
    assert gather.graph is not None
    narrowed = {gather}
    for node in reversed(gather.graph):
        output = node.outputs[0]
        is_private = not output.is_graph_output() and narrowed.issuperset(output.consumers())
        if is_private and output.uses() and _is_tokenwise(node):
            narrowed.add(node)
    if not any(map(WeightedNode.of, narrowed)):
        return
    for node in [node for node in gather.graph if node in narrowed and node is not gather]:
        output = node.outputs[0]
        output.shape, output.meta["shape"] = None, (shape(output)[0], 1, shape(output)[2])
        for place, x in enumerate(operands(node)):
            is_weight = place > 0 and node.op_type == "MatMul"
            if len(shape(x)) > 1 and not is_weight and x.producer() not in narrowed:
                token = insert(node, "Gather", x, index[None], axis=-2)
                token.type, token.meta["shape"] = x.type, (*shape(x)[:-2], 1, shape(x)[-1])
                set_input(node, place, token)


def norm_as_convolution(norm: ir.Node) -> None:
    """A batch norm that follows no layer becomes a depthwise 1×1, which has an integer kernel."""
    if norm.op_type != "BatchNormalization" or len(shape(x := operands(norm)[0])) < 3:
        return
    gain, offset, mean, variance = map(constant, norm.inputs[1:])
    if gain is None or offset is None or mean is None or variance is None:
        return
    gain = gain / np.sqrt(variance + np.float32(attribute(norm, "epsilon", 1e-5)))
    weight = gain.reshape(-1, *[1] * (len(shape(x)) - 1))
    substitute(norm, "Conv", x, weight, offset - gain * mean, group=len(gain))


def centre_pooled_source(node: ir.Node) -> None:
    """A stem's ReLU leaves it half the range that it shares with the signed sources beside it.

    Behind a depthwise 1×1 that changes nothing, its channels can be given offsets as theirs are.
    """
    if node.op_type != "Concat" or attribute(node, "axis") != 1 or len(node.inputs) != 2:
        return
    source, other = operands(node)
    if [getattr(x.producer(), "op_type", "") for x in (source, other)] == ["MaxPool", "Conv"]:
        ones = np.ones((shape(source)[1], *[1] * (len(shape(source)) - 1)), np.float32)
        same = insert(node, "Conv", source, ones, group=len(ones))
        same.type, same.meta["shape"] = source.type, shape(source)
        set_input(node, 0, same)


def pooling_as_convolution(pool: ir.Node) -> None:
    """ONNX Runtime's integer average pooling is ten times slower than its depthwise kernel."""
    if pool.op_type != "AveragePool" or attribute(pool, "ceil_mode"):
        return
    if is_padded(pool) and not attribute(pool, "count_include_pad"):
        return
    x, kernel = operands(pool)[0], attribute(pool, "kernel_shape")
    weight = np.full((shape(x)[1], 1, *kernel), 1 / math.prod(kernel), np.float32)
    shared = ("auto_pad", "dilations", "pads", "strides")
    options = {name: attribute(pool, name) for name in shared if name in pool.attributes}
    substitute(pool, "Conv", x, weight, group=len(weight), **options)


def mean_as_pooling(mean: ir.Node) -> None:
    """A mean over height and width has an integer kernel only as a global pooling."""
    if mean.op_type != "ReduceMean" or len(shape(x := operands(mean)[0])) != 4:
        return
    axes = constant(mean.inputs[1]) if len(mean.inputs) > 1 else attribute(mean, "axes")
    if axes is not None and sorted(axis % 4 for axis in axes) == [2, 3]:
        pooled = substitute(mean, "GlobalAveragePool", x)
        if not attribute(mean, "keepdims", 1):
            append(pooled, "Flatten")
            pooled.shape, pooled.meta["shape"] = None, (*shape(x)[:2], 1, 1)


def _reads_one_token(node: ir.Node) -> bool:
    return node.op_type == "Gather" and attribute(node, "axis") in (1, -2)


def _is_tokenwise(node: ir.Node) -> bool:
    if len(shape(node.outputs[0])) != 3 or len(node.outputs) != 1 or None in node.inputs:
        return False
    if node.op_type == "LayerNormalization":
        return attribute(node, "axis", -1) in (-1, 2)
    return node.op_type in ELEMENTWISE or (node.op_type == "MatMul" and bool(WeightedNode.of(node)))


LESS_WORK = (pool_before_pointwise, compute_only_the_token_read)
"""Faster in any precision."""

FOR_INTEGERS = (
    chain_concatenations,
    centre_pooled_source,
    norm_as_convolution,
    mean_as_pooling,
    pooling_as_convolution,
)
