"""Measures, for each junction, what it reads and how much the loss cares about what it writes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from densenas.graph.running import mode, seeded
from densenas.shrinking.calibration import Calibration
from densenas.shrinking.features import Features
from densenas.space.genotype import State
from densenas.space.junction import Junction
from densenas.space.wiring import Wiring
from densenas.training.stepper import gradients

MEMORY = 2**29
"""Bytes of covariances held at once. A larger network takes several passes."""

JITTER = 1e-3
"""Noise on the output. Without it a perfect fit, as at the start of a distillation, has no
gradient, and every connection would look useless."""


@dataclass(frozen=True)
class Sensitivity:
    """Removing features S costs the loss tr(G · W_S · ((A⁻¹)_SS)⁻¹ · W_Sᵀ), after repair."""

    features: Features
    covariance: Tensor
    """A: that of the features."""
    curvature: Tensor
    """G: the second moment of the loss's gradient at the output, summed over positions."""


def sensitivities(wiring: Wiring, batches: Calibration) -> Iterator[tuple[str, Sensitivity]]:
    group: dict[str, Features] = {}
    for name, junction in wiring.junctions.items():
        full: list[State] = ["full"] * len(junction.sources)
        features = Features(junction.layer, junction.gated_weight(), junction.widths, full)
        if group and 4 * sum(f.size**2 for f in [*group.values(), features]) > MEMORY:
            yield from _measure(wiring, group, batches)
            group = {}
        group[name] = features
    yield from _measure(wiring, group, batches)


def _measure(
    wiring: Wiring, group: dict[str, Features], batches: Calibration
) -> Iterator[tuple[str, Sensitivity]]:
    covariances = {name: _Covariance(features) for name, features in group.items()}
    curvatures: dict[str, Any] = dict.fromkeys(group, 0)
    probes: dict[str, Tensor] = {}

    class Probing(fx.Interpreter):
        def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
            output = super().call_module(target, args, kwargs)
            if target not in group:
                return output
            junction = self.fetch_attr(target)
            assert isinstance(junction, Junction)
            with torch.no_grad():
                inputs = junction.gather(*args, **kwargs)
                covariances[target].add(group[target].sample(inputs, output, len(batches))[0])
            # A zero that is added gets the output's gradient, whatever later works in place.
            probes[target] = output.new_zeros(()).expand_as(output).requires_grad_()
            return output + probes[target]

    device = next(wiring.module.parameters()).device
    with mode(wiring.module, training=False), seeded(batches.seed, device), torch.enable_grad():
        for batch in batches:
            output = Probing(wiring.module).run(*batches.inputs(batch))
            loss = batches.task.loss(tree_map_only(Tensor, _jittered, output), batch)
            for name, gradient in zip(probes, gradients(loss, list(probes.values())), strict=True):
                rows = group[name].output_rows(gradient).cpu().double()
                curvatures[name] += rows.T @ rows
    for name, features in group.items():
        yield name, Sensitivity(features, covariances.pop(name).result(), curvatures[name])


class _Covariance:
    def __init__(self, features: Features) -> None:
        self.features = features
        self._count = 0
        self._shift: Tensor | None = None
        self._sum: Any = 0
        self._products: Any = 0

    def add(self, rows: Tensor) -> None:
        if self._shift is None:  # sums near zero keep their digits
            self._shift = self.features.mean(rows)
        rows = rows - self._shift
        self._count += len(rows)
        self._sum += self.features.mean(rows) * len(rows)
        self._products += rows.T @ rows

    def result(self) -> Tensor:
        mean = self._sum / self._count
        return self.features.damped((self._products / self._count).addr_(mean, mean, alpha=-1))


def _jittered(output: Tensor) -> Tensor:
    if not output.is_floating_point():
        return output
    output = output.contiguous()
    size = output.detach()
    noisy = output + JITTER * size.abs().mean() * torch.randn_like(output)
    # Probabilities must stay probabilities.
    return noisy - (noisy - noisy.clamp(size.min(), size.max())).detach()
