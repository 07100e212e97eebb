"""One class for each sample. The drop is in accuracy, estimated with no labels.

If the original's probabilities p are right, changing its answer a to b loses p(a) − p(b). Counting
every changed answer would be three times too much, since most are near ties. Two things are added:
a temperature that makes p right, and jitter that makes the estimate steady.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from densenas.graph.nested import TreePath
from densenas.quality.distributions import Distribution, SoftmaxMeasure
from densenas.quality.measure import Kind, Observation
from densenas.quality.outputs import Outputs

CALIBRATED_MARGIN = 6.0
"""A model whose median gap between its two largest logits is this needs no temperature. By the
labels of four networks, the best one grew as the root of that gap. With 4 the estimate was right
for large drops, but a quarter too low for those near a point."""
JITTER = 0.5
"""Added to both models' calibrated logits alike, so that near ties count in part. It takes a
quarter off the standard error. More would count a mere loss of confidence as a loss of accuracy."""
UNSEEN_ANSWERS, TURNING_CHANGE, MOST_UNSEEN = 0.75, 0.2, 0.05
"""A confident model changes few answers, and a small set may show none. So once the calibrated
margins move by `TURNING_CHANGE`, the interval allows for this many lost answers more."""
RIVALS, MOST_DRAWS, DRAWS_PER_SAMPLE = 6, 64, 4096
"""The classes that may win, and the jitters. More cost time, and hardly change the estimate."""


class Classes(SoftmaxMeasure):
    name: ClassVar[Kind] = "classes"
    ruinous_drop = 0.07
    score, agreement_clause = "accuracy", ", and top-1 agreement is {:.1%}"

    def __init__(self, path: TreePath, seen: Sequence[Observation]) -> None:
        super().__init__(path, seen)
        best = torch.cat([self.real_logits(batch).topk(2).values for batch in seen])
        margin = float((best[:, 0] - best[:, 1]).median())
        self.calibration = min(max((margin / CALIBRATED_MARGIN) ** 0.5, 1e-3), 4.0)
        """The temperature at which the original's softmax stands for the labels."""

    def answers(self, ours: Tensor, reference: Distribution) -> tuple[Tensor, ...]:
        """The few classes that either model may choose, (samples, positions, rivals), and for
        each jitter their probabilities and both models' choices, with the draws in front."""
        theirs = reference.logits
        if reference.classes is not None:  # the others together may outweigh any one class
            theirs = torch.cat([theirs[..., :-1], theirs[..., -2:-1]], dim=2)
        ours, theirs = ((x / self.calibration).log_softmax(2) for x in (ours, theirs))
        rivals = torch.maximum(ours, theirs).topk(min(RIVALS, ours.shape[2])).indices
        ours, theirs = ours.gather(2, rivals), theirs.gather(2, rivals)
        draws = min(MOST_DRAWS, max(2, DRAWS_PER_SAMPLE // ours.shape[1])) // 2
        noise = torch.randn(draws, *ours.shape, generator=torch.Generator().manual_seed(0))
        noise = JITTER * torch.cat([noise, -noise]).to(ours)
        chances = (theirs + noise).softmax(3) * theirs.exp().sum(2, keepdim=True)
        return rivals, chances, *((x + noise).argmax(3, keepdim=True) for x in (ours, theirs))

    def compared(self, outputs: Outputs, reference: Distribution) -> tuple[Tensor, Tensor]:
        """The candidate's logits, and each sample's share of unchanged answers."""
        ours = logits = self.logits(outputs[self.path], reference.positions, reference.allowed)
        if reference.classes is not None:
            classes = reference.classes.long()
            rest = logits.scatter(2, classes, -torch.inf).amax(2, keepdim=True)
            ours = torch.cat([logits.gather(2, classes), rest], 2)
        return ours, reference.agreement(logits.argmax(2))

    def statistics(self, outputs: Outputs, reference: Distribution) -> Tensor:
        """The share of unchanged answers, the accuracy lost, and the change of the logits."""
        logits, same = self.compared(outputs, reference)
        rivals, chances, ours, theirs = self.answers(logits, reference)
        lost = (chances.gather(3, theirs) - chances.gather(3, ours)).mean((0, 3))
        change = (logits - reference.logits).gather(2, rivals[..., :2]).diff()[..., 0].abs()
        weights = reference.positions.weights
        change = (change * weights**2).sum(1) / self.calibration  # many positions hide little
        return torch.stack([same, (lost * weights).sum(1), change], dim=1)

    def unseen(self, statistics: Tensor) -> float:
        could_turn = min(float(statistics[:, 2].mean()) / TURNING_CHANGE, 1)
        return min(UNSEEN_ANSWERS * could_turn / len(statistics), MOST_UNSEEN)

    def drop(self, means: Tensor) -> Tensor:
        return means[..., 1]

    def agreement(self, statistics: Tensor) -> float | None:
        return float(statistics[:, 0].mean())
