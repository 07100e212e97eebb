"""What every kind of output provides: a loss, its curvature, and the statistics of a drop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor

from densenas.graph.nested import TreePath
from densenas.quality.outputs import Outputs, name_of, real_tokens

Kind = Literal["classes", "tags", "embeddings", "next-token", "detections", "upscaling", "values"]
Reference = TypeVar("Reference")
"""What a measure keeps of the original's outputs for one batch."""

Rerun = Callable[[Tensor, Tensor], Outputs]
"""Runs the original on the same batch, with one input replaced by another."""

KEPT_VALUES = 2**16
"""Of one output for one sample. More would take memory, and hardly steady an estimate."""


@dataclass(frozen=True)
class Observation:
    """One batch: the original's outputs, and its inputs by name."""

    outputs: Outputs
    inputs: Mapping[str, Tensor]


class Measure(ABC, Generic[Reference]):
    """Compares one output with the original's. A subclass is fitted to some `Observation`s."""

    name: ClassVar[Kind]
    default_max_drop: ClassVar[float] = 0.01
    ruinous_drop: ClassVar[float]
    """The drop at which a typical model has lost nearly a tenth of its score."""
    answers_each_token: ClassVar[bool] = False
    """Then one sample is much evidence, and its output takes much memory."""
    score: ClassVar[str]
    """What the drop is in points of, unless `describe` says otherwise."""
    agreement_clause: ClassVar[str] = ""
    """Follows `describe`'s, with the `agreement` in its braces."""

    def __init__(self, path: TreePath, seen: Sequence[Observation]) -> None:
        self.path = path

    @property
    def paths(self) -> list[TreePath]:
        """The floating tensors that it judges, if they keep their shape."""
        return [self.path]

    @abstractmethod
    def reference(self, original: Observation, compact: bool) -> Reference:
        """A `compact` one is kept for each sample, so its size is bounded."""

    @abstractmethod
    def residuals(self, outputs: Outputs, reference: Reference) -> list[Tensor]:
        """Each (samples, ...). To second order, a sample's loss is the sum of their squares."""

    def losses(self, outputs: Outputs, reference: Reference) -> Tensor:
        """Each sample's, differentiable."""
        parts = [x.square().flatten(1).sum(1) for x in self.residuals(outputs, reference)]
        return torch.stack(parts).sum(0)

    def noise(self, outputs: Outputs, original: Observation) -> Tensor:
        """The residuals, in a random direction. `outputs` are the original's, with gradients."""
        found = self.residuals(outputs, self.reference(original, compact=False))
        return torch.stack([(x * torch.randn_like(x)).sum() for x in found]).sum()

    @abstractmethod
    def statistics(self, outputs: Outputs, reference: Reference) -> Tensor:
        """(samples, k), from whose mean over the samples the drop follows."""

    def pooled(self, statistics: Tensor) -> Tensor:
        """The statistics to average, where a sample's depend on the other samples'."""
        return statistics

    @abstractmethod
    def drop(self, means: Tensor) -> Tensor:
        """From (..., k) to (...), so that many resamplings are one call."""

    @classmethod
    def is_ruined(cls, drop: float, high: float) -> bool:
        return not (drop + high) / 2 < cls.ruinous_drop

    def unseen(self, statistics: Tensor) -> float:
        """What may add to the drop, though the samples do not show it."""
        return 0.0

    def agreement(self, statistics: Tensor) -> float | None:
        """The share of the original's answers that stay, from all the samples' statistics."""
        return None

    def worst(self, means: Tensor, is_one_of_several: bool) -> str:
        """The part of the outputs that the drop is for, if it is not the whole."""
        return f"output '{name_of(self.path)}'" * is_one_of_several

    def kept(self, original: Observation, run: Rerun) -> Reference:
        """The compact `reference`, with what only a further run of the original can tell."""
        return self.reference(original, compact=True)

    @classmethod
    def describe(cls, drop: float, low: float, high: float) -> str:
        """A clause for the user."""
        points = [f"{100 * figure:z.1f}" for figure in (drop, low, high)]
        return f"it loses about {points[0]} points of {cls.score} ({points[1]} to {points[2]})"


@dataclass(frozen=True)
class Positions:
    """Reads an output as (samples, positions, channels), or some of those positions."""

    axis: int
    """Of the channels."""
    kept: Tensor | None
    weights: Tensor
    """(samples, positions): 0 for padding, and 1 in all for a sample."""
    counts: Tensor
    """Each sample's real positions, whether kept or not."""

    @classmethod
    def of(
        cls, x: Tensor, axis: int, inputs: Mapping[str, Tensor], most: int | None = None
    ) -> "Positions":
        samples, positions, _ = _as_rows(x, axis).shape
        real = real_tokens(inputs, x) if x.ndim == 3 and axis == -1 else None
        weights = (x.new_ones(samples, positions) if real is None else real).float()
        counts, kept = weights.sum(1), None
        if most is not None and positions > most:
            kept = spread_out(positions, max(most, 1)).to(x.device)
            weights = weights[:, kept]
        return cls(axis, kept, weights / weights.sum(1, keepdim=True).clamp_min(1), counts)

    def __call__(self, x: Tensor) -> Tensor:
        rows = _as_rows(x, self.axis)
        return (rows if self.kept is None else rows[:, self.kept]).float()


@lru_cache(64)
def spread_out(size: int, count: int) -> Tensor:
    """A fixed random choice of indices. A stride would fall in step with a picture's rows."""
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        edges = torch.linspace(0, size, min(count, size) + 1, dtype=torch.float64).long()
        return edges[:-1] + (torch.rand(len(edges) - 1, generator=generator) * edges.diff()).long()


def difference(x: Tensor, original: Tensor) -> Tensor:
    """Masked logits are infinite in both."""
    return torch.where(original.isfinite(), x - original, 0)


def _as_rows(x: Tensor, axis: int) -> Tensor:
    if x.ndim < 3:
        return x.reshape(len(x) if x.ndim else 1, 1, -1)
    return x.movedim(axis, -1).flatten(1, -2)
