"""What each node of a graph costs."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from densenas.graph.running import mode, placed_like

Measure = Literal["params", "multi_adds"]


@dataclass(frozen=True)
class Cost:
    """Parameters, and the multiply-adds of convolutions and matrix products for one input.

    >>> Cost(10, 200) + Cost(params=5)
    Cost(params=15, multi_adds=200)
    """

    params: int = 0
    multi_adds: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.params + other.params, self.multi_adds + other.multi_adds)

    def __getitem__(self, measure: Measure) -> int:
        return self.params if measure == "params" else self.multi_adds


def count_multi_adds(module: fx.GraphModule, example: tuple[Any, ...]) -> dict[str, int]:
    """Multiply-adds by node name. An example on the meta device is counted without arithmetic."""
    if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(example)):
        module = copy.deepcopy(module).to("meta")
    example = tree_map_only(Tensor, Tensor.clone, placed_like(module, example))
    counts: dict[str, int] = {}

    class Counting(fx.Interpreter):
        def run_node(self, n: fx.Node) -> Any:
            before = counter.get_total_flops()
            result = super().run_node(n)
            counts[n.name] = (counter.get_total_flops() - before) // 2
            return result

    # Tensors that the model makes as it goes must be on its device too.
    counter, device = FlopCounterMode(display=False), next(module.parameters()).device
    with mode(module, training=False), torch.no_grad(), counter, device:
        Counting(module).run(*example)
    return counts
