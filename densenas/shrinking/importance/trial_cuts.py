"""Corrects each layer's estimated losses by making a cut there, and running the network.

The estimate takes errors at different positions to be independent. Before a global pooling they
add up instead, and a cut can cost a hundred times what was estimated.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch

from densenas.graph.layer import Layer
from densenas.shrinking.apply.masks import Fit, Fits
from densenas.shrinking.calibration.memory import release_free_memory
from densenas.shrinking.calibration.moments import cholesky, solve
from densenas.shrinking.calibration.statistics import OnStep
from densenas.shrinking.importance.brain_surgeon import Sensitivity, Surgeon

LossOf = Callable[[Fits], float]

LOST_SHARE, MOST_CUT = 0.02, 0.5
"""A trial cuts inputs until it loses this share of the layer, or has cut this share of them."""
MOST_TRIALS = 256
"""Beyond this many layers, neighbours share a trial."""
LOWEST, HIGHEST = 0.1, 1000.0
"""The limits of a correction, as multiples of the median one."""


def correct(
    sensitivities: Mapping[Layer, Sensitivity], loss_of: LossOf, samples: int, progress: OnStep
) -> float:
    """`loss_of` runs the network on so many `samples`. Returns the real loss of a unit estimate."""
    layers = list(sensitivities)
    size = math.ceil(len(layers) / MOST_TRIALS)
    ratios: dict[Layer, float] = {}
    for start in range(0, len(layers), size or 1):
        release_free_memory()
        cuts = {layer: _cut(layer, sensitivities[layer]) for layer in layers[start : start + size]}
        real = loss_of({layer.name: fit for layer, (fit, _) in cuts.items()})
        estimate = sum(loss for _, loss in cuts.values())
        # Below this, the difference of two outputs is their rounding.
        if 1e-10 < real < math.inf and estimate > 0:
            ratios |= dict.fromkeys(cuts, real / estimate)
        progress(start + len(cuts), len(layers))
    median = float(np.median(list(ratios.values()))) if ratios else 1.0
    for layer, ratio in ratios.items():
        # What so few samples could show by chance is no reason to correct.
        factor = math.log(min(max(ratio / median, LOWEST), HIGHEST))
        beyond_chance = max(abs(factor) - samples**-0.5, 0)
        sensitivities[layer].scale = math.exp(math.copysign(beyond_chance, factor))
    return median


def _cut(layer: Layer, sensitivity: Sensitivity) -> tuple[Fit, float]:
    """The layer refitted without the inputs that it needs least, and the estimated loss."""
    numbers = layer.feature_numbers
    sets = numbers.T if len(layer.inputs) >= 8 else numbers.reshape(-1, 1)
    surgeon = Surgeon(sensitivity)
    losses = surgeon.losses(sets)
    order = np.argsort(losses)[: math.ceil(MOST_CUT * len(sets))]
    count = 1 + (losses[order].cumsum() < LOST_SHARE * sensitivity.energy).sum()
    going = sets[order[:count]].flatten()
    matrix = layer.matrix.clone()
    offset = torch.zeros_like(matrix[..., :1])
    blocks = zip(sensitivity.indices, surgeon.inverses, sensitivity.means, strict=True)
    for indices, inverse, mean in blocks:
        if len(at := np.flatnonzero(np.isin(indices, going))):
            rows = inverse[:, at]
            change = matrix[..., indices[at]] @ solve(cholesky(rows[..., at]), rows)
            matrix[..., indices] -= change
            offset += change @ mean.mT
    like, loss = layer.weight.constant, float(surgeon.losses(going[None])[0])
    return Fit(layer.as_weight(matrix).to(like), offset.flatten().to(like)), loss
