"""A class for each token or pixel. The drop is in F1 or IoU, averaged over the classes.

Both scores are their expectations under the original's calibrated probabilities, as in `classes`.
A rare class counts as much as the background does, in the loss too.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from densenas.graph.nested import TreePath
from densenas.quality.classes import Classes
from densenas.quality.distributions import Distribution
from densenas.quality.measure import Observation
from densenas.quality.outputs import Outputs

RAREST = 0.002
"""A class with this share of the positions counts half: its score is mostly chance."""


class Tags(Classes):
    name = "tags"
    score, agreement_clause = "mean F1 (for pixels, IoU)", ", and {:.1%} of the tags are the same"

    def __init__(self, path: TreePath, seen: Sequence[Observation]) -> None:
        super().__init__(path, seen)
        self.is_spatial = self.axis == 1
        self.width = max(2, seen[0].outputs[path].shape[self.axis])
        kept = [self.distribution(batch, compact=True) for batch in seen]
        best = [self._classes(x, x.logits.argmax(2, True))[x.weights > 0] for x in kept]
        answers = torch.cat(best).flatten()
        shares = answers.bincount(minlength=self.width) / len(answers)
        self.importance = 1 / (shares + RAREST)
        self.importance /= self.importance @ shares

    def reference(self, original: Observation, compact: bool) -> Distribution:
        found = self.distribution(original, compact)
        chances, indices = (found.logits / self.temperature).softmax(2).topk(2)
        importance = self.importance.to(chances)[self._classes(found, indices)]
        weights = (importance * chances).sum(2) / chances.sum(2)
        return replace(found, weights=found.weights * weights)

    def statistics(self, outputs: Outputs, reference: Distribution) -> Tensor:
        """The agreement, and for each class: its size, and each model's claims and hits."""
        logits, same = self.compared(outputs, reference)
        rivals, chances, *choices = self.answers(logits, reference)
        weights = reference.positions.weights * reference.positions.counts[:, None]
        counts = [chances]
        for choice in choices:
            claims = torch.zeros_like(chances).scatter_(3, choice, 1)
            counts += [claims, claims * chances]
        classes = self._classes(reference, rivals).flatten(1)
        means = [(count.mean(0) * weights[..., None]).flatten(1) for count in counts]
        totals = [same.new_zeros(len(same), self.width).scatter_add_(1, classes, x) for x in means]
        return torch.cat([same[:, None], *totals], dim=1)

    def unseen(self, statistics: Tensor) -> float:
        return 0.0

    def drop(self, means: Tensor) -> Tensor:
        sizes, *counts = means[..., 1:].chunk(5, dim=-1)

        def score(claims: Tensor, hits: Tensor) -> Tensor:
            both = sizes + claims
            return hits / (both - hits if self.is_spatial else both / 2).clamp_min(1e-12)

        shares = counts[2] / counts[2].sum(-1, keepdim=True)
        weights = shares / (shares + RAREST)
        return ((score(*counts[2:]) - score(*counts[:2])) * weights).sum(-1) / weights.sum(-1)

    @staticmethod
    def _classes(reference: Distribution, indices: Tensor) -> Tensor:
        if reference.classes is None:
            return indices
        return reference.classes.long().gather(2, indices.clamp_max(reference.classes.shape[2] - 1))
