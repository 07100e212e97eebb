"""What a network costs: its parameters, and its MACs as counted in a run."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from densenas.graph.copying import copied
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import call, dry_run, placed_like, quiet_trial

Measure = Literal["params", "multi_adds"]


@dataclass(frozen=True)
class Cost:
    """Parameters, and the MACs of convolutions and matrix products for one input.

    >>> Cost(10, 200) + Cost(params=5)
    Cost(params=15, multi_adds=200)
    """

    params: int = 0
    multi_adds: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.params + other.params, self.multi_adds + other.multi_adds)

    def __getitem__(self, measure: Measure) -> int:
        return self.params if measure == "params" else self.multi_adds


def _missing_formulas() -> dict[Any, Callable[..., int]]:
    """The FLOPs, from its arguments' shapes, of each product that torch does not count."""

    def recurrent(x: Any, *weights: Any) -> int:
        return 2 * math.prod(x[:-1]) * sum(math.prod(w) for w in weights if len(w) == 2)

    def grouped(left: Any, right: Any, *_: Any, **__: Any) -> int:
        """Each row or column meets one of the experts."""
        return 2 * math.prod(left if len(right) == 3 else left[-2:]) * right[-1]

    aten = torch.ops.aten
    formulas: dict[Any, Any] = {
        aten.mv: lambda matrix, *_, **__: 2 * math.prod(matrix),
        aten.addmv: lambda _, matrix, *__, **___: 2 * math.prod(matrix),
        aten.dot: lambda vector, *_, **__: 2 * math.prod(vector),
        aten._trilinear: lambda x, weight, *_, **__: 2 * math.prod(x[:-1]) * math.prod(weight),
        aten.mkldnn_rnn_layer: lambda x, first, second, *_, **__: recurrent(x, first, second),
        aten._cudnn_rnn: lambda x, weights, *_, **__: recurrent(x, *weights),
        aten.miopen_rnn: lambda x, weights, *_, **__: recurrent(x, *weights),
        aten._lstm_mps: lambda x, _, weights, *__, **___: recurrent(x, *weights),
        aten._grouped_mm: grouped,
    }
    fallback = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return formulas | ({fallback: grouped} if fallback else {})


def _multi_adds(model: nn.Module, inputs: Any) -> int:
    counter = FlopCounterMode(display=False, custom_mapping=_missing_formulas())
    with ExitStack() as undo:
        # Fused attention and fused transformer layers hide their products from the counter.
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # The counter hooks the gradient of a module's inputs, and fails on a view of a parameter.
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            parameter.requires_grad = False
        with dry_run(model, training=False), sdpa_kernel(SDPBackend.MATH), counter:
            call(model, map_tensors(Tensor.clone, placed_like(model, inputs)))
    return counter.get_total_flops() // 2


def count(model: nn.Module, example: Any) -> Cost:
    """The cost of any model in eval mode, at `example` as `call` takes it.

    An example on the meta device is counted without arithmetic if the model runs there, and
    otherwise on zeros.
    """
    params = sum(parameter.numel() for parameter in model.parameters())
    if any(tensor.is_meta for tensor in tensors(example).values()):
        with suppress(Exception), quiet_trial(), torch.device("meta"):  # it may read a value
            return Cost(params, _multi_adds(_on_meta(model), example))
        example = map_tensors(
            lambda x: torch.zeros_like(x, device="cpu") if x.is_meta else x, example
        )
    return Cost(params, _multi_adds(model, example))


def _on_meta(model: nn.Module) -> nn.Module:
    """A copy that takes no memory for its weights."""
    empty = {id(p): nn.Parameter(p.detach().to("meta"), False) for p in model.parameters()}
    return copied(model, empty).to("meta")
