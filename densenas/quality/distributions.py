"""What classes, tags and next tokens share: a softmax at each position, and its divergence.

The loss is twice the Kullback-Leibler divergence from the original's softmax, at a temperature
(Hinton et al., Distilling the Knowledge in a Neural Network, 2015).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from densenas.graph.nested import TreePath
from densenas.quality.measure import KEPT_VALUES, Measure, Observation, Positions, difference
from densenas.quality.outputs import Outputs, channel_axis, real_tokens

KEPT_CLASSES = 256
"""Of a vocabulary, at each position. All the others count as one class."""
LOWEST_LOGIT = -1e4
"""Stands for the minus infinity of a masked class, which would give NaN gradients."""


@dataclass(frozen=True)
class Distribution:
    """The original's softmax at some positions."""

    positions: Positions
    allowed: Tensor | None
    """Where the classes are themselves tokens, as for the start of an answer: the real ones."""
    classes: Tensor | None
    """(samples, positions, k): the likeliest, if not all are kept."""
    logits: Tensor
    """Of those, and then one for all the others."""
    weights: Tensor
    """Of each position in the loss."""

    def agreement(self, answers: Tensor) -> Tensor:
        """Each sample's share of `answers`, (samples, positions), that are the original's."""
        best = self.logits.argmax(2) if self.classes is None else self.classes[..., 0]
        return ((answers == best) * self.positions.weights).sum(1)


class SoftmaxMeasure(Measure[Distribution]):
    temperature: ClassVar[float] = 2.0
    plain_share: ClassVar[float] = 0.1
    """The logits' plain squared error counts a little too: it holds the unlikely classes."""

    def __init__(self, path: TreePath, seen: Sequence[Observation]) -> None:
        super().__init__(path, seen)
        x = seen[0].outputs[path].float()
        self.axis = channel_axis(x)
        self.are_probabilities = are_probabilities(x)
        logits = torch.cat([self.real_logits(batch).flatten() for batch in seen])
        self.spread = float(logits[logits > LOWEST_LOGIT].std(correction=0)) or 1.0

    def real_logits(self, original: Observation) -> Tensor:
        """(positions, classes), without padding."""
        kept = self.distribution(original, compact=True)
        return kept.logits[kept.weights > 0]

    def reference(self, original: Observation, compact: bool) -> Distribution:
        return self.distribution(original, compact)

    def distribution(self, original: Observation, compact: bool) -> Distribution:
        x = original.outputs[self.path]
        width = x.shape[self.axis]
        is_cut = compact and width > (4 * KEPT_CLASSES if x.ndim == 2 else KEPT_CLASSES)
        most = 4 * KEPT_VALUES // (KEPT_CLASSES if is_cut else 4 * width) if compact else None
        positions = Positions.of(x, self.axis, original.inputs, most)
        allowed = real_tokens(original.inputs, x) if x.ndim == 2 else None
        logits = self.logits(x, positions, allowed)
        classes = logits.topk(KEPT_CLASSES).indices.int() if is_cut else None
        kept = self.among(logits, classes)
        return Distribution(positions, allowed, classes, kept, positions.weights)

    def logits(self, x: Tensor, positions: Positions, allowed: Tensor | None) -> Tensor:
        """(samples, positions, classes). A single output is the logit of one class out of two."""
        rows = positions(x)
        if self.are_probabilities:
            rows = torch.cat([1 - rows, rows], 2) if rows.shape[2] == 1 else rows
            rows = (rows + 1e-12).log()
        elif rows.shape[2] == 1:
            rows = torch.cat([torch.zeros_like(rows), rows], 2)
        if allowed is not None:
            rows = rows.masked_fill(~allowed[:, None], LOWEST_LOGIT)
        return rows.clamp_min(LOWEST_LOGIT) if rows.amin() < LOWEST_LOGIT else rows

    def among(self, logits: Tensor, classes: Tensor | None) -> Tensor:
        """The logits of `classes`, and one that has the probability of all the others."""
        if classes is None:
            return logits
        others = (  # a sample at a time, since each step copies a whole vocabulary
            (x / self.temperature).scatter_(1, kept.long(), LOWEST_LOGIT).logsumexp(1, keepdim=True)
            for x, kept in zip(logits, classes, strict=True)
        )
        rest = self.temperature * torch.stack([*others])
        return torch.cat([logits.gather(2, classes.long()), rest], dim=2)

    def residuals(self, outputs: Outputs, reference: Distribution) -> list[Tensor]:
        theirs, log_ratios, plain = self._compared(outputs, reference)
        return [(reference.weights[..., None] * theirs).sqrt() * log_ratios, *plain]

    def losses(self, outputs: Outputs, reference: Distribution) -> Tensor:
        theirs, log_ratios, plain = self._compared(outputs, reference)
        # With expm1, whose mean is zero, each term is positive and rounding does not show.
        terms = torch.where(
            log_ratios < 1,
            theirs * log_ratios.clamp_max(1).expm1(),
            (theirs.clamp_min(1e-37).log() + log_ratios).clamp_max(0).exp() - theirs,
        )
        divergence = ((terms - theirs * log_ratios).sum(2) * reference.weights).sum(1)
        return 2 * divergence + sum(x.square().sum((1, 2)) for x in plain)

    def _compared(
        self, outputs: Outputs, reference: Distribution
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The original's softmax, the logarithm of ours over it, and the plain residuals."""
        ours = self.logits(outputs[self.path], reference.positions, reference.allowed)
        ours = self.among(ours, reference.classes)
        theirs = (reference.logits / self.temperature).log_softmax(2)
        log_ratios = (ours / self.temperature).log_softmax(2) - theirs
        if not self.plain_share:
            return theirs.exp(), log_ratios, []
        weights = self.plain_share * reference.weights[..., None] / ours.shape[2]
        plain = difference(ours, reference.logits) * (weights.sqrt() / self.spread)
        return theirs.exp(), log_ratios, [plain]


def are_probabilities(x: Tensor) -> bool:
    axis = channel_axis(x)
    is_normalised = x.shape[axis] == 1 or bool(((x.sum(axis) - 1).abs() < 0.02).all())
    return is_normalised and bool(((x >= 0) & (x <= 1)).all())
