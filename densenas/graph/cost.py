"""What each node of a graph costs."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from densenas.graph.copying import copied
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import (
    arguments,
    call,
    devices_of,
    mode,
    placed_like,
    quiet_trial,
    seeded,
)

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


@contextmanager
def counting() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the multiply-adds made inside the context so far."""
    aten = torch.ops.aten
    missing = {
        aten.mv: lambda matrix, *_, **__: 2 * math.prod(matrix),
        aten.addmv: lambda _, matrix, *__, **___: 2 * math.prod(matrix),
        aten.dot: lambda vector, *_, **__: 2 * math.prod(vector),
        aten.mkldnn_rnn_layer: lambda x, first, second, *_, **__: (
            2 * math.prod(x[:-1]) * (math.prod(first) + math.prod(second))
        ),
    }
    counter = FlopCounterMode(display=False, custom_mapping=missing)
    # Fused attention and fused transformer layers hide their products from the counter.
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), counter:
            yield lambda: counter.get_total_flops() // 2
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


def count(model: nn.Module, example: Any) -> Cost:
    """The cost of any model in eval mode, at `example` as `call` takes it.

    An example on the meta device is counted without arithmetic if the model runs there, and
    otherwise on zeros.
    """

    def multi_adds(network: nn.Module, inputs: Any) -> int:
        inputs = map_tensors(Tensor.clone, placed_like(network, inputs))
        with mode(network, training=False), torch.no_grad(), seeded(0, *devices_of(network)):
            with counting() as so_far:
                call(network, inputs)
            return so_far()

    params = sum(parameter.numel() for parameter in model.parameters())
    if any(tensor.is_meta for tensor in tensors(example).values()):
        with suppress(Exception), quiet_trial(), torch.device("meta"):  # it may read a value
            return Cost(params, multi_adds(_on_meta(model), example))
        example = map_tensors(
            lambda x: torch.zeros_like(x, device="cpu") if x.is_meta else x, example
        )
    return Cost(params, multi_adds(model, example))


def _on_meta(model: nn.Module) -> nn.Module:
    """A copy that takes no memory for its weights."""
    empty = {id(p): nn.Parameter(p.detach().to("meta"), False) for p in model.parameters()}
    return copied(model, empty).to("meta")


def count_multi_adds(module: fx.GraphModule, example: Any) -> dict[str, int]:
    """Multiply-adds by node name. An example on the meta device is counted without arithmetic."""
    if any(tensor.is_meta for tensor in tensors(example).values()):
        module = cast(fx.GraphModule, _on_meta(module))
    args, kwargs = arguments(module, map_tensors(Tensor.clone, placed_like(module, example)))
    bound = inspect.signature(module.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    counts: dict[str, int] = {}

    class Counting(fx.Interpreter):
        def run_node(self, n: fx.Node) -> Any:
            before = so_far()
            result = super().run_node(n)
            counts[n.name] = so_far() - before
            return result

    # Tensors that the model makes as it goes must be on its device too.
    device = next(module.parameters()).device
    with mode(module, training=False), torch.no_grad(), counting() as so_far, device:
        Counting(module).run(*bound.args, *bound.kwargs.values())
    return counts
