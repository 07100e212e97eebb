"""Boxes as corners: their overlap, non-maximum suppression, and matching two sets."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Boxes:
    """What a detector found in one picture."""

    corners: Tensor
    """(boxes, 4): left, top, right and bottom."""
    scores: Tensor
    labels: Tensor

    def __getitem__(self, chosen: Tensor) -> "Boxes":
        return Boxes(self.corners[chosen], self.scores[chosen], self.labels[chosen])

    def best(self, count: int, least: float) -> "Boxes":
        """Up to `count`, by falling score."""
        scores, order = self.scores.topk(min(count, len(self.scores)))
        return self[order[scores > least]]

    def overlaps(self, others: "Boxes") -> Tensor:
        """(ours, others): intersection over union, and 0 between classes."""
        a, b = self.corners.T.contiguous()[..., None], others.corners.T.contiguous()[:, None]
        sides = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp_min(0)
        shared = sides[0] * sides[1]
        ours, theirs = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
        same = self.labels[:, None] == others.labels
        return same * shared / (ours + theirs - shared).clamp_min(1e-12)

    def suppressed(self, overlap: float) -> "Boxes":
        """Greedy suppression of sorted boxes, by iteration (Zheng et al., Cluster-NMS, 2020)."""
        beats = (self.overlaps(self) > overlap).triu(1).float()
        kept = torch.ones_like(self.scores)
        while not torch.equal(kept, now := (kept @ beats == 0).float()):
            kept = now
        return self[kept > 0]

    def merged(self, overlap: float) -> "Boxes":
        """As `suppressed`, but each box is the mean of those that it stands for."""
        kept = self.suppressed(overlap)
        votes = (kept.overlaps(self) > overlap) * self.scores**4
        corners = (votes @ self.corners + 1e-12 * kept.corners) / (votes.sum(1, True) + 1e-12)
        return Boxes(corners, kept.scores, kept.labels)


def corners_of(centred: Tensor) -> Tensor:
    """From centre, width and height."""
    centres, halves = centred[..., :2], centred[..., 2:4] / 2
    return torch.cat([centres - halves, centres + halves], dim=-1)


def shifts(corners: Tensor, originals: Tensor) -> Tensor:
    """How far each edge has moved, as a share of the original box's width or height."""
    sizes = (originals[..., 2:] - originals[..., :2]).abs()
    sizes = sizes + 0.05 * sizes.mean(-1, keepdim=True) + 1e-9
    return (corners - originals) / torch.cat([sizes, sizes], dim=-1)


def matched(gains: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns of the pairs, one to one, with the most gain. None gains nothing."""
    from scipy.optimize import linear_sum_assignment  # Here, since it is slow to import.

    found = linear_sum_assignment(gains.detach().nan_to_num().cpu().numpy(), maximize=True)
    rows, columns = (torch.from_numpy(indices).to(gains.device) for indices in found)
    real = gains[rows, columns] > 0
    return rows[real], columns[real]
