"""Finds whether a model is an encoder whose tokens can merge, and where."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from densenas.graph.layer import Layer
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import call, devices_of, full_precision, mode, seeded
from densenas.graph.tape import Op, Value, results_of
from densenas.graph.token_merging import ALL, Merging
from densenas.graph.trials import attempt

FEWEST_TOKENS, LONGEST_PREFIX = 16, 9
"""The longest prefix is a class token and eight registers."""
TOLERANCE = 1e-4
"""Relative. It passes float32 sums in another order."""
_PRODUCTS = ("scaled_dot_product_attention", "matmul")


@dataclass(frozen=True)
class Encoder:
    sites: list[Layer]
    """The output layers of the attentions after whose sums tokens can merge, in running order."""
    tokens: int
    prefix: int
    """So many first tokens are read by their position."""
    ends_in_prefix: bool
    """After the last site nothing reads the other tokens."""

    def scaling(self, value: Value) -> tuple[int, int]:
        """How many sites lie before `value`, and with which power of the tokens its cost grows."""
        op, length = value.producer, self.tokens
        if op is None or {length, length - self.prefix}.isdisjoint(value.shape[1:]):
            return 0, 0
        is_attention = value.ndim == 4 and (op.name in _PRODUCTS or value.shape[3] == length)
        stage = bisect_left(self.sites, op.index, key=lambda site: site.calls[0].index)
        return stage, 0 if value.ndim < 3 else 1 + is_attention


def find_encoder(model: nn.Module, inputs: Any, layers: list[Layer]) -> Encoder | None:
    """By trial: the output must not depend on the order of the tokens, nor on how many they are.

    That rules out an output for each token, relative positions, windows and causal masks.
    A model that takes token ids or a mask is ruled out too, since other samples may be padded.
    """
    given, sites = list(tensors(inputs).values()), list(filter(_ends_attention, layers))
    if not sites or len(given) > 1 or not given[0].is_floating_point():
        return None
    shape = sites[-1].calls[0].outputs[0].shape
    sites = [site for site in sites if site.calls[0].outputs[0].shape[:2] == shape[:2]]
    if shape[1] < FEWEST_TOKENS or isinstance(model, fx.GraphModule):
        return None

    def run(trial: Merging) -> list[Tensor]:
        with seeded(0, *devices_of(model)), trial:
            return list(results_of(call(model, map_tensors(Tensor.clone, inputs))).values())

    def holds(*trials: Merging) -> bool | None:
        """Whether two runs agree. None if the model fails, or gives other shapes."""
        with attempt(), torch.no_grad(), mode(model, training=False), full_precision():
            pairs = list(zip(*map(run, trials), strict=True))
            if all(a.shape == b.shape for a, b in pairs):
                return all((a - b).norm() <= TOLERANCE * b.norm() for a, b in pairs)
        return None

    for prefix in range(LONGEST_PREFIX + 1):
        first = model, {sites[0].name: 1}, prefix
        if (is_valid := holds(_Fewer(*first), _Repeated(*first))) is None:
            break
        if is_valid:
            last = Merging(model, {sites[-1].name: ALL}, prefix), Merging(model, {}, prefix)
            return Encoder(sites, shape[1], prefix, bool(prefix and holds(*last)))
    return None


def _ends_attention(layer: Layer) -> bool:
    """Whether it adds what an attention wrote to a stream of (batch, tokens, width)."""
    if not (layer.is_replaceable and layer.epilogue and layer.epilogue.is_summed):
        return False
    op = layer.calls[0]
    is_on_tokens = op.name == "linear" and op.outputs[0].ndim == 3
    return is_on_tokens and any(before.name in _PRODUCTS for before in _since_a_weight(op))


def _since_a_weight(op: Op) -> Iterator[Op]:
    while (before := op.activations[0].producer) and before.place.ordinal and before.activations:
        yield (op := before)


class _Fewer(Merging):
    """Keeps a few tokens, as if they had been merged to uneven sizes."""

    def merge(self, x: Tensor, percent: int) -> Tensor:
        first, rest = self.prefix, x.shape[1] - self.prefix
        sizes = [1] * first + [rest // 2, 1, rest - rest // 2 - 2, 1]
        self.sizes = x.new_tensor(sizes)[:, None].expand(len(x), -1, 1)
        # Equal tokens, as of a blank picture, would hide that their order matters.
        noise = torch.randn(len(sizes), x.shape[2], generator=torch.Generator().manual_seed(0))
        return x[:, : len(sizes)] + x.std() * noise.to(x)


class _Repeated(_Fewer):
    """Repeats each of those tokens instead, and in reverse, so that the model runs as it is."""

    def merge(self, x: Tensor, percent: int) -> Tensor:
        x = super().merge(x, percent)
        assert self.sizes is not None
        x, self.sizes = x.repeat_interleave(self.sizes[0, :, 0].long(), 1), None
        return torch.cat([x[:, : self.prefix], x[:, self.prefix :].flip(1)], 1)
