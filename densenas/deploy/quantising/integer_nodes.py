"""The standard operators that stand for a rounded tensor, layer or table.

QuantizeLinear and DequantizeLinear around a float operator say that it may run in integers, and
runtimes fuse them into one kernel.
"""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from densenas.deploy.quantising.ranges import Range
from densenas.deploy.quantising.rounding import Rounded
from densenas.deploy.rewrites.editing import attribute, constant, insert, replace, set_input
from densenas.deploy.rewrites.weighted_nodes import WeightedNode


def write_activation(x: ir.Value, extent: Range, only_for: Collection[ir.Node] | None) -> None:
    """Rounds `x` to uint8, for all that read it or `only_for` some."""
    step, zero = extent.grid()
    levels = insert(x.producer() or x.consumers()[0], "QuantizeLinear", x, step, np.uint8(zero))
    quantise = levels.producer()
    restored = insert(quantise, "DequantizeLinear", levels, *quantise.inputs[1:])
    if only_for is None:
        replace(x, restored, but=quantise)
    for node, index in x.uses():
        if node in (only_for or ()):
            node.replace_input_with(index, restored)


def write_static(layer: WeightedNode, weights: Rounded, extent: Range) -> None:
    """For an input that is rounded to `extent`."""
    node, zeros = layer.node, np.zeros(layer.outputs, np.int8)
    layer.bias = weights.bias
    parts = weights.levels, weights.steps, zeros
    set_input(node, 1, insert(node, "DequantizeLinear", *parts, axis=int(layer.is_transposed)))
    if node.op_type != "MatMul":
        steps = weights.steps * extent.grid()[0]
        levels = (weights.bias / steps.astype(float)).round().clip(-(2**31), 2**31 - 1)
        set_input(node, 2, insert(node, "DequantizeLinear", levels.astype(np.int32), steps, axis=0))


def write_dynamic(
    layer: WeightedNode, weights: Rounded, done: dict[ir.Value, Sequence[ir.Value]]
) -> None:
    """A linear layer that finds its input's range as it runs. `done` has the inputs so far."""
    node, x = layer.node, layer.input
    if x not in done:
        done[x] = insert(node, "DynamicQuantizeLinear", x, outputs=3)
    levels, step, zero = done[x]
    matrix = weights.levels if layer.is_transposed else weights.levels.T
    sums = insert(node, "MatMulInteger", levels, matrix, zero, np.zeros(layer.outputs, np.int8))
    sums.producer().name, node.name = node.name, None
    sums = insert(node, "Cast", sums, to=ir.DataType.FLOAT)
    product = insert(node, "Mul", sums, insert(node, "Mul", step, weights.steps))
    replace(layer.output, insert(node, "Add", product, weights.bias))


def write_table(gather: ir.Node) -> None:
    """Embeddings, with one step a row."""
    table, indices = np.asarray(constant(gather.inputs[0])), gather.inputs[1]
    steps = np.abs(table).max(1, keepdims=True) / 127 + np.float32(1e-20)
    rows = insert(gather, "Gather", (table / steps).round().astype(np.int8), indices)
    rows = insert(gather, "Cast", rows, to=ir.DataType.FLOAT)
    their_steps = insert(gather, "Gather", steps, indices)
    replace(gather.outputs[0], insert(gather, "Mul", rows, their_steps))


def is_stem(layer: WeightedNode) -> bool:
    """Whether it halves a picture of few channels, which integer kernels read a pixel at a time."""
    node = layer.node
    is_plain = layer.groups == 1 and set(attribute(node, "dilations", [1])) == {1}
    is_plain &= attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    return is_plain and list(attribute(node, "strides", ())) == [2, 2] and layer.stored_shape[1] < 4


def write_space_to_depth(stem: WeightedNode, weights: Rounded) -> Rounded:
    """Makes `stem` a convolution of stride 1 over cells of 2×2 pixels, and gives its weights."""
    node, kernel = stem.node, np.array(stem.stored_shape[2:])
    before, after = np.array(attribute(node, "pads", [0] * 4)).reshape(2, 2)
    # The padded size must be even, whatever the picture's. What the kernel never reads is cut.
    size = insert(node, "Slice", insert(node, "Shape", stem.input), np.array([2]), np.array([4]))
    unread = insert(node, "Mod", insert(node, "Add", size, before + after - kernel), np.array(2))
    ends = insert(node, "Sub", after + kernel % 2, unread)
    pads = insert(node, "Concat", np.array([0, 0, *before, 0, 0]), ends, axis=0)
    cells = insert(node, "SpaceToDepth", insert(node, "Pad", stem.input, pads), blocksize=2)
    cells.name, cells.type = f"{node.name}_cells", stem.input.type
    set_input(node, 0, cells)
    for name in ("strides", "pads", "kernel_shape"):
        node.attributes.pop(name, None)
    even = np.pad(weights.levels, [(0, 0), (0, 0), *((0, size % 2) for size in kernel)])
    corners = [even[..., top::2, left::2] for top, left in itertools.product((0, 1), repeat=2)]
    return weights._replace(levels=np.concatenate(corners, 1))
