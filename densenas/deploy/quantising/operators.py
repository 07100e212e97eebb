"""Which operators have integer kernels in runtimes, and which tensors they need rounded."""

import numpy as np
import onnx_ir as ir

from densenas.deploy.rewrites.editing import activations, attribute, constant, operands, sole_reader
from densenas.deploy.rewrites.structure import ELEMENTWISE

MOVING = frozenset({"Concat", "Split", "Slice", "MaxPool", "Resize"})
"""They only move bytes, if their inputs and outputs have one scale."""

ACTIVATING = frozenset({"Mul", "Sigmoid", "LeakyRelu"})
"""Their integer kernels are tables, which some runtimes run slower than float."""

COMPUTING = ACTIVATING | {"Add", "Relu", "GlobalAveragePool"}

LIGHT = MOVING | COMPUTING | ELEMENTWISE | {"PRelu", "Pad", "AveragePool", "DepthToSpace"}
"""What may stand between two convolutions without ending a run of integers."""

SMALLEST_TABLE = 2**14


def is_table(node: ir.Node) -> bool:
    """Whether it looks up embeddings."""
    table = constant(node.inputs[0]) if node.op_type == "Gather" else None
    if table is None or attribute(node, "axis", 0) != 0:
        return False
    return table.ndim == 2 and table.size >= SMALLEST_TABLE and table.dtype == np.float32


def has_integer_kernel(node: ir.Node) -> bool:
    """For an operator with no weights."""
    data = operands(node) if node.op_type in ("Add", "Mul", "Concat") else operands(node)[:1]
    is_nearest = attribute(node, "mode", "nearest") == "nearest"
    is_known = node.op_type in MOVING | COMPUTING and not is_fused(node)
    return is_known and is_nearest and data == activations(node)


def is_fused(rectifier: ir.Node) -> bool:
    producer = operands(rectifier)[0].producer()
    return producer is not None and rounded_outputs(producer) == list(rectifier.outputs)


def rounded_outputs(node: ir.Node) -> list[ir.Value]:
    """A linear layer writes floats. Rounding to a range from zero does a following ReLU's work."""
    if node.op_type in ("Gemm", "MatMul", "Gather"):
        return []
    if node.op_type in ("Conv", "Add") and (after := sole_reader(node.outputs[0], "Relu", "Clip")):
        return list(after.outputs)
    return list(node.outputs if node.op_type == "Split" else node.outputs[:1])
