"""The measures of all of one model's outputs, as one loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from densenas.graph.tape import results_of
from densenas.quality.measure import Measure, Observation
from densenas.quality.outputs import Outputs, floating, mismatch, named_inputs, paired


@dataclass(frozen=True)
class Objective:
    """What guides the cuts, ranks candidates, is trained on and is reported."""

    measures: Sequence[Measure[Any]]
    """The first names the kind."""
    is_recognised: bool
    """False if the evidence was unclear, so that the outputs are taken as plain values."""
    parameters: Sequence[str] = field(repr=False)
    """Of the model's `forward`: they name the items of a tuple."""

    @property
    def name(self) -> str:
        return self.measures[0].name

    @property
    def default_max_drop(self) -> float:
        return self.measures[0].default_max_drop

    def _observed(self, outputs: Outputs, inputs: Any) -> Observation:
        results = {path: x.detach() for path, x in outputs.items()}
        return Observation(results, named_inputs(inputs, self.parameters))

    def loss(self, output: Any, original: Outputs, inputs: Any) -> Tensor:
        """The mean over a batch, for training. `original` is by path, as `results_of` gives it."""
        seen = self._observed(original, inputs)
        shapes = {path: x.shape for path, x in original.items()}
        if not self.fits(ours := paired(results_of(output), shapes), shapes):
            raise mismatch(floating(results_of(output)), floating(seen.outputs))
        losses = [measure.losses(ours, measure.reference(seen, False)) for measure in self.measures]
        return torch.stack([x.mean() for x in losses]).sum()

    def noise(self, output: Any, inputs: Any) -> Tensor:
        """A number whose gradient has the curvature of `loss`, summed over the samples, as its
        second moment. `output` is the original's. Each call draws new noise."""
        seen = self._observed(outputs := results_of(output), inputs)
        return torch.stack([measure.noise(outputs, seen) for measure in self.measures]).sum()

    def fits(self, outputs: Outputs, shapes: dict[Any, torch.Size]) -> bool:
        """Whether `outputs` has each judged tensor, in the original's shape."""
        paths = [path for measure in self.measures for path in measure.paths]
        return all(path in outputs and outputs[path].shape == shapes[path] for path in paths)
