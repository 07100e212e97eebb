"""One view of a Conv, Gemm or MatMul with constant weights."""

import numpy as np
import onnx_ir as ir

from densenas.deploy.rewrites.editing import (
    append,
    attribute,
    constant,
    operands,
    set_input,
    shape,
    sole_reader,
)


class WeightedNode:
    """A MatMul's bias is the Add behind it."""

    def __init__(self, node: ir.Node) -> None:
        self.node, self.input = node, operands(node)[0]
        self.is_convolution = node.op_type == "Conv"
        self.is_transposed = not self.is_convolution and not attribute(node, "transB")
        """Whether the stored weight has the outputs last."""
        self.groups: int = attribute(node, "group", 1)
        self.stored_shape = shape(operands(node)[1])
        self.axis = 1 - len(self.stored_shape)
        """That of the channels, from the end."""

    @classmethod
    def of(cls, node: ir.Node | None) -> "WeightedNode | None":
        if node is None or node.op_type not in ("Conv", "Gemm", "MatMul"):
            return None
        x, weight, *bias = map(constant, operands(node))
        if x is not None or weight is None or weight.dtype != np.float32 or not weight.size:
            return None
        layer = cls(node)
        plain = [attribute(node, "alpha", 1), attribute(node, "beta", 1)] == [1, 1]
        plain &= not attribute(node, "transA") and (layer.is_convolution or weight.ndim == 2)
        fits = all(each is not None and each.shape == (layer.outputs,) for each in bias)
        return layer if plain and fits else None

    @property
    def outputs(self) -> int:
        return self.stored_shape[-1 if self.is_transposed else 0]

    @property
    def is_depthwise(self) -> bool:
        return self.is_convolution and self.groups == self.outputs and self.stored_shape[1] == 1

    @property
    def shares_weight(self) -> bool:
        return len(operands(self.node)[1].uses()) > 1

    @property
    def weight(self) -> np.ndarray:
        """(groups, outputs of a group, inputs of a group, kernel positions)"""
        stored = np.asarray(constant(self.node.inputs[1]))
        rows = stored.T if self.is_transposed else stored
        return rows.reshape(self.groups, len(rows) // self.groups, rows.shape[1], -1)

    @weight.setter
    def weight(self, weight: np.ndarray) -> None:
        set_input(self.node, 1, self.as_stored(weight.astype(np.float32, copy=False)))

    def as_stored(self, weight: np.ndarray) -> np.ndarray:
        if self.is_transposed:
            return weight.reshape(self.stored_shape[::-1]).T
        return weight.reshape(self.stored_shape)

    @property
    def bias(self) -> np.ndarray:
        node, index = self._bias_place()
        stored = constant(node.inputs[index]) if index < len(node.inputs) else None
        return np.zeros(self.outputs, np.float32) if stored is None else stored

    @bias.setter
    def bias(self, bias: np.ndarray) -> None:
        node, index = self._bias_place()
        if node.op_type == "MatMul":
            append(node.outputs[0], "Add", bias.astype(np.float32))
        else:
            set_input(node, index, bias.astype(np.float32))

    @property
    def output(self) -> ir.Value:
        return self._bias_place()[0].outputs[0]

    def response(self, level: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """The outputs, without bias, where each input channel is constant at its `level`."""
        summed = (self.weight if weight is None else weight).sum(-1)
        return (summed @ level.reshape(self.groups, -1, 1).astype(np.float32)).ravel()

    def _bias_place(self) -> tuple[ir.Node, int]:
        if self.node.op_type == "MatMul" and (add := sole_reader(self.node.outputs[0], "Add")):
            for index, term in enumerate(map(constant, add.inputs)):
                if term is not None and term.shape == (self.outputs,):
                    return add, index
        return self.node, 2


def is_padded(node: ir.Node) -> bool:
    return any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "").startswith("SAME")


def weighted_nodes(graph: ir.Graph) -> list[WeightedNode]:
    return [layer for node in graph if (layer := WeightedNode.of(node))]
