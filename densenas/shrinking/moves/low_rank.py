"""Low-rank factorisation: the kernel to `rank` channels and a 1×1, or a 3×1 and a 1×3.

Both are from Jaderberg et al., 2014. The factors are fitted to the data (Zhang et al., 2015).
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from densenas.graph.layer import Layer
from densenas.shrinking.calibration.moments import cholesky, lowered, solve
from densenas.shrinking.cost.prices import Bilinear, Kernel, LayerShape, Prices, shape_of
from densenas.shrinking.importance.spectra import by_side, directions, split_whitened
from densenas.shrinking.reconstruct.least_squares import FeatureBlock, Regression
from densenas.shrinking.search.greedy import GreedySearch
from densenas.shrinking.search.move import UNALIGNED_PENALTY, Move, MoveOptions, Offer
from densenas.shrinking.search.plan import Plan
from densenas.space.thin_layers import of_low_rank


@dataclass(frozen=True, order=True)
class LowRank(Move):
    name, order = "rank", 50

    rank: int
    split: bool = False
    """The last side of the kernel is in the second factor, and the others in the first."""

    @classmethod
    def offers(cls, search: GreedySearch) -> Iterator[Offer]:
        for layer in (layer for layer in search.open_layers() if layer.is_replaceable):
            # The lower convex hull, for at most a quarter of the way beyond its first corner.
            left, lost, saved, floor = list(cls._options(search, layer)), 0.0, 0.0, 0.0
            while left:
                best, loss, saving = min(left, key=lambda o: search.rate(o[1] - lost, o[2] - saved))
                take = partial(best._lower, search.plan, layer)
                # A step brings the earlier ones with it, so it must never look cheaper than those.
                loss = max(loss, lost * saving / saved) if saved else loss
                yield Offer(loss - lost, saving - saved, [] if saved else [layer], take)
                if search.overshoots(saving):
                    break
                lost, saved, floor = loss, saving, floor or 0.75 * best.rank
                left = [o for o in left if o[0].split == best.split and o[0].rank >= floor]
                left = [o for o in left if o[2] > saved]

    @classmethod
    def _options(cls, search: GreedySearch, layer: Layer) -> Iterator[tuple[Any, float, float]]:
        """Each lower rank, with its loss and its saving."""
        shape, now = search.shapes[layer], search.shapes[layer].form.get(cls)
        for split, tails in search.surgeons[layer].sensitivity.tails.items():
            if shape.pointwise or (now and now.split != split):
                continue
            side = layer.kernel[-1] if split else 1
            most = min(shape.outputs * side, shape.full * layer.taps // side, len(tails) - 1)
            most = min(most, now.rank) if now else most
            # A runtime pads the first factor to its block, and the second then reads all that.
            block = search.options.alignment(width := len(layer.outputs))
            block = block if width >= 2 * block else block // 4 or 1  # else no rank would fit
            for rank in range((most - 1) // block * block, 0, -block) or range(most - 1, 0, -1):
                saving, factor = search.reshaped(layer, shape.but(move := cls(rank, split)))
                factor *= UNALIGNED_PENALTY if rank % block else 1
                if saving > 0:
                    yield move, factor * (tails[rank] - tails[most] + 1e-30), saving

    def _lower(self, plan: Plan, layer: Layer) -> None:
        if "pointwise" not in plan.states_of(layer):
            plan.make(layer, min(self, plan.form(layer).get(LowRank) or self))

    @classmethod
    def finish_round(cls, search: GreedySearch) -> None:
        """Undoes those that narrowing has made useless."""
        for layer in filter(partial(cls.is_made, search.plan), search.network.layers.values()):
            shape, price = shape_of(search.plan, layer), search.prices.layers[layer.name]
            whole = shape._replace(form=shape.form.without(cls))
            if layer not in search.surgeons or price(shape) >= price(whole):
                search.plan.undo(layer, cls)
                search.shapes |= {layer: whole} if layer in search.shapes else {}

    @classmethod
    def exhaust(cls, plan: Plan, prices: Prices, options: MoveOptions) -> None:
        for layer in plan.live_layers():
            shape = shape_of(plan, layer)
            if layer.is_replaceable and layer.name not in options.barred and shape.full:
                shapes = [shape, shape.but(cls(1)), *[shape.but(cls(1, True))] * layer.may_split]
                if least := min(shapes, key=prices.layers[layer.name]).form.get(cls):
                    plan.make(layer, least)

    @classmethod
    def kernels(cls, layer: Layer, whole: Kernel) -> dict[str, Kernel]:
        size, strides, ones, _ = whole
        found = {"point": Kernel(ones, ones, strides, layer.rows)} if layer.is_replaceable else {}
        if layer.may_split:
            ends = [(op.activations[0].shape[-1], op.outputs[0].shape) for op in layer.calls]
            rows = sum(last * math.prod(output[:-1]) for last, output in ends) // len(layer.outputs)
            front = found["front"] = Kernel((*size[:-1], 1), (*strides[:-1], 1), ones, rows)
            last = (*ones[1:], size[-1]), (*ones[1:], strides[-1])
            found["side"] = Kernel(*last, front.strides, layer.rows)
        return found

    def price(self, kernels: Mapping[str, Bilinear], shape: LayerShape, before: float) -> float:
        first, second = ("front", "side") if self.split else ("whole", "point")
        return kernels[first](shape.full, self.rank) + kernels[second](self.rank, shape.outputs)

    def masked(self, weight: Tensor) -> Tensor:
        return of_low_rank(weight, self.rank, self.split)

    def refit(self, regression: Regression) -> bool:
        """The first factor reads the leading directions of the free solution, whitened."""
        layer, blocks = regression.layer, regression.blocks
        weighted = regression.statistics.weighted
        regression.solve(blocks, with_slack=False)
        side, taps = (layer.kernel[-1], layer.taps) if self.split else (1, 1)
        if self.split:
            (block,) = blocks
            weight, covariance = weighted(block.weight)[0], block.covariance[0]
            whitened, *factors = split_whitened(weight, covariance, taps, side)
        else:
            whitened = weighted(torch.cat([block.weight @ block.factor for block in blocks], 2))[0]
            factors = [block.factor[0] for block in blocks]
        found = directions(whitened, self.rank).split(list(map(len, factors)))
        pairs = zip(factors, found, strict=True)
        reads = [torch.linalg.solve_triangular(a.T, b, upper=True) for a, b in pairs]

        def first_factor(features: Tensor, read: Tensor) -> Tensor:
            return (by_side(features, taps, side) @ read).flatten(-2)

        covariance = cross = features = whitened.new_zeros(())
        for block, read in zip(blocks, reads, strict=True):
            across = first_factor(block.covariance, read)
            covariance = covariance + first_factor(across.mT, read)
            cross = cross + block.weight @ across
            features = features + first_factor(block.features, lowered(read))
        covariance.diagonal(dim1=1, dim2=2).add_(1e-6)  # the directions have variance 1, or 0
        factor = cholesky(covariance)
        second = solve(factor, cross.mT).mT
        if regression.slack is not None:
            regression.solve([FeatureBlock(features, second, torch.zeros(()), covariance, factor)])
        product = second.unflatten(2, (side, -1)) @ torch.cat(reads).T
        product = product.unflatten(3, (taps // side, -1)).transpose(2, 3).flatten(2)
        widths = [block.weight.shape[2] for block in blocks]
        for block, weight in zip(blocks, product.split(widths, 2), strict=True):
            block.weight.copy_(weight)
        return True

    def surgery(self, plan: Plan, layer: Layer) -> dict[str, Any]:
        return asdict(self)
