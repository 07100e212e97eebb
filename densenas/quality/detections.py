"""A detector's boxes. The drop is in mAP, estimated with the boxes matched by overlap.

Each cluster of the original's boxes is taken to be an object, with the probability that it claims.
A box finds its object at fewer of mAP's thresholds, the less they overlap. Both models' average
precision is then computed from these expected hits, over all the classes together.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from densenas.graph.nested import TreePath
from densenas.quality.boxes import Boxes, corners_of, matched, shifts
from densenas.quality.measure import Measure, Observation, Reference
from densenas.quality.outputs import Outputs

FAINT_SCORE = 0.002
"""Scores are compared by the root of this more than themselves, so the background counts little."""
BOX_WEIGHT = 8.0
"""What a moved edge costs in the loss, beside a changed score. These two kept the most
mAP of YOLOv5n's training pictures."""
LARGEST_SHIFT = 0.15
"""Beyond this share of its box, a moved edge costs little more: the object is missed anyway."""
KEPT_ROWS, LEAST_SCORE = 256, 0.02
SUPPRESSED, SAME_OBJECT = 0.6, 0.5
"""Overlaps: that of the usual suppression, and that from which two boxes are of one object."""
CONFIDENT = 0.25
TOLERANCE = 0.35
"""A box whose overlap with the original's is this far below 1 keeps 1/e of its hits."""
POINTS = 0.3
"""Of mAP, for each of this expected precision. Set by the labelled scores of YOLOv5n."""
SCORE_BINS = 32
"""Hits are tallied by score, so that pictures can be summed and resampled."""


@dataclass(frozen=True)
class _Truth:
    """One picture's objects, as the original has them."""

    objects: Boxes
    final: Boxes
    tally: Tensor

    @classmethod
    def of(cls, candidates: Boxes, final: Boxes) -> "_Truth":
        objects = candidates.best(4 * KEPT_ROWS, LEAST_SCORE / 2).merged(SAME_OBJECT)
        return cls(objects, final, _tally(final, objects))


class Detections(Measure[Reference]):
    name, ruinous_drop = "detections", 0.02
    score, agreement_clause = "mAP", ", and finds {:.0%} of the same boxes"

    @abstractmethod
    def compared(self, outputs: Outputs, reference: Reference) -> list[tuple[Boxes, _Truth]]:
        """For each picture, the candidate's final boxes and what stands for the labels."""

    def statistics(self, outputs: Outputs, reference: Reference) -> Tensor:
        """The `tally` of the candidate, and then that of the original."""
        pictures = self.compared(outputs, reference)
        rows = [torch.cat([_tally(ours, truth.objects), truth.tally]) for ours, truth in pictures]
        return torch.stack(rows)

    def drop(self, means: Tensor) -> Tensor:
        ours, theirs = (tally[..., :-1].chunk(2, dim=-1) for tally in means.chunk(2, dim=-1))
        lost = _precision_sum(*theirs) - _precision_sum(*ours)
        return POINTS * lost / theirs[1].sum(-1).clamp_min(1e-12)

    def agreement(self, statistics: Tensor) -> float | None:
        ours, theirs = (float(tally[-1]) for tally in statistics.sum(0).chunk(2))
        return min(ours / theirs, 1) if theirs else None


@dataclass(frozen=True)
class _Rows:
    best: Tensor
    """(pictures, rows): each row's highest score."""
    kept: Tensor
    """(pictures, k): the rows with the highest."""
    values: Tensor
    truths: list[_Truth]


class RawDetections(Detections[_Rows]):
    """A row for each anchor: centre and size, YOLOv5's objectness, the classes' scores, and any
    keypoints or coefficients of masks. YOLOv8 gives the transpose, with no objectness."""

    def __init__(self, path: TreePath, seen: Sequence[Observation], classes: int | None) -> None:
        super().__init__(path, seen)
        x = seen[0].outputs[path]
        self.is_transposed, scores = x.shape[1] < x.shape[2], score_columns(x)
        self.end = 4 + scores
        if classes is not None and scores - classes in (0, 1):
            self.has_objectness = scores > classes
        else:  # given an object, some class is likely: even in the background
            after_first = self._rows(seen[0].outputs)[..., 5 : self.end]
            self.has_objectness = scores > 1 and bool(after_first.amax(2).median() > 0.05)

    def _rows(self, outputs: Outputs) -> Tensor:
        return (outputs[self.path].mT if self.is_transposed else outputs[self.path]).float()

    def _scores(self, rows: Tensor) -> Tensor:
        scores = rows[..., 4 + self.has_objectness : self.end]
        return scores * rows[..., 4:5] if self.has_objectness else scores

    def _best(self, rows: Tensor) -> Tensor:
        best = rows[..., 4 + self.has_objectness : self.end].amax(2)
        return best * rows[..., 4] if self.has_objectness else best

    def _final(self, rows: Tensor) -> list[Boxes]:
        """Of the rows that score highest."""
        pictures = map(Boxes, corners_of(rows), *self._scores(rows).max(2))
        return [boxes.best(KEPT_ROWS, LEAST_SCORE).suppressed(SUPPRESSED) for boxes in pictures]

    def reference(self, original: Observation, compact: bool) -> _Rows:
        best = self._best(rows := self._rows(original.outputs))
        kept = _highest(best, 4 * KEPT_ROWS)
        rows = _taken(rows, kept)
        if not compact:
            return _Rows(best, kept, rows, [])
        # A row's second class may be an object too, so a near tie that turns loses little.
        scores = self._scores(rows)
        scores, labels = (x.flatten(1) for x in scores.topk(min(2, scores.shape[2])))
        corners = corners_of(rows).repeat_interleave(scores.shape[1] // rows.shape[1], dim=1)
        truths = list(map(_Truth.of, map(Boxes, corners, scores, labels), self._final(rows)))
        return _Rows(best, kept[:, :KEPT_ROWS], rows[:, :KEPT_ROWS].clone(), truths)

    def residuals(self, outputs: Outputs, reference: _Rows) -> list[Tensor]:
        rows, theirs = self._rows(outputs), reference.values
        ours = _taken(rows, reference.kept)
        sure = reference.best.gather(1, reference.kept)[..., None]
        others = (_root(self._best(rows)) - _root(reference.best)).scatter(1, reference.kept, 0)
        found = [
            _root(self._scores(ours)) - _root(self._scores(theirs)),
            others[..., None],
            _moved(shifts(corners_of(ours), corners_of(theirs)), sure),
        ]
        if theirs.shape[2] > self.end:
            extra = theirs[..., self.end :]
            errors = (ours[..., self.end :] - extra) / (extra.std(1, keepdim=True) + 1e-6)
            found.append(errors * (sure / extra.shape[2]).sqrt())
        return [x / _crowding(sure.sum(1, keepdim=True)) for x in found]

    def compared(self, outputs: Outputs, reference: _Rows) -> list[tuple[Boxes, _Truth]]:
        rows = self._rows(outputs)
        rows = _taken(rows, _highest(self._best(rows), KEPT_ROWS))
        return list(zip(self._final(rows), reference.truths, strict=True))


class FinalDetections(Detections[list[_Truth]]):
    """Boxes that need no suppression. They may come in any order and number, so the loss too
    matches them by overlap."""

    @property
    def paths(self) -> list[TreePath]:
        return []

    @abstractmethod
    def boxes(self, outputs: Outputs) -> list[Boxes]:
        """For each picture."""

    def reference(self, original: Observation, compact: bool) -> list[_Truth]:
        pictures = self.boxes(original.outputs)
        return [_Truth.of(boxes, boxes.best(KEPT_ROWS, LEAST_SCORE)) for boxes in pictures]

    def compared(self, outputs: Outputs, reference: list[_Truth]) -> list[tuple[Boxes, _Truth]]:
        final = [boxes.best(KEPT_ROWS, LEAST_SCORE) for boxes in self.boxes(outputs)]
        return list(zip(final, reference, strict=True))

    def residuals(self, outputs: Outputs, reference: list[_Truth]) -> list[Tensor]:
        rows = []
        for ours, truth in self.compared(outputs, reference):
            overlaps = ours.overlaps(theirs := truth.final)
            alike = overlaps * (overlaps > 0.3) * torch.minimum(ours.scores[:, None], theirs.scores)
            found, wanted = matched(alike)
            aims = torch.zeros_like(ours.scores).index_put_((found,), theirs.scores[wanted])
            missed, pairs = theirs.scores.index_fill(0, wanted, 0), theirs[wanted]
            moved = _moved(shifts(ours.corners[found], pairs.corners), pairs.scores[:, None])
            parts = [
                _root(ours.scores) - _root(aims),
                (missed * (1 + 4 * BOX_WEIGHT * LARGEST_SHIFT**2)).sqrt(),  # as if moved away
                moved.flatten(),
            ]
            rows.append(torch.cat(parts) / _crowding(theirs.scores.sum()))
        return [torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)]


class QueryDetections(FinalDetections):
    """DETR's `pred_boxes`, with logits whose last class is "no object" if they are a softmax's."""

    def __init__(self, path: TreePath, seen: Sequence[Observation], logits: TreePath) -> None:
        super().__init__(path, seen)
        x = seen[0].outputs[logits]
        self.logits, self.is_softmax = logits, bool(x.amax(2).median() > 0)

    @property
    def paths(self) -> list[TreePath]:
        return [self.logits, self.path]

    def boxes(self, outputs: Outputs) -> list[Boxes]:
        logits = outputs[self.logits].float()
        scores = logits.softmax(2)[..., :-1] if self.is_softmax else logits.sigmoid()
        return list(map(Boxes, corners_of(outputs[self.path].float()), *scores.max(2)))


class ListedDetections(FinalDetections):
    """For each picture, `boxes`, `scores` and `labels` as torchvision gives them, or else rows of
    corners, score and class."""

    def boxes(self, outputs: Outputs) -> list[Boxes]:
        found: list[Boxes] = []
        for path in (path for path in outputs if _pattern(path) == _pattern(self.path)):
            x = outputs[path].float()
            if x.shape[-1] == 4:
                scores = outputs[*path[:-1], "scores"].float()
                columns = [x, scores, outputs.get((*path[:-1], "labels"), scores * 0)]
            else:
                columns = [x[..., :4], x[..., 4], x[..., 5]]
            found += map(Boxes, *columns) if x.ndim == 3 else [Boxes(*columns)]
        return found


def score_columns(x: Tensor) -> int:
    """How many columns after the box lie between 0 and 1, if `x` may be raw rows."""
    if x.ndim != 3:
        return 0
    rows = x.mT if x.shape[1] < x.shape[2] else x
    is_share = (rows[..., 4:].amin((0, 1)) >= 0) & (rows[..., 4:].amax((0, 1)) <= 1)
    return int(is_share.cumprod(0).sum())


def _pattern(path: TreePath) -> list[Any]:
    return [key if isinstance(key, str) else None for key in path]


def _taken(rows: Tensor, indices: Tensor) -> Tensor:
    return rows[torch.arange(len(rows))[:, None], indices]


def _root(scores: Tensor) -> Tensor:
    return (scores.clamp_min(0) + FAINT_SCORE).sqrt()


def _moved(shift: Tensor, scores: Tensor) -> Tensor:
    return shift / (1 + (shift / LARGEST_SHIFT).square()).sqrt() * (BOX_WEIGHT * scores).sqrt()


def _crowding(total_score: Tensor) -> Tensor:
    """mAP averages over classes, so an object in a crowd counts for less than one alone."""
    return (total_score + 1) ** 0.25


def _highest(scores: Tensor, count: int) -> Tensor:
    return scores.topk(min(count, scores.shape[1])).indices


def _tally(boxes: Boxes, objects: Boxes) -> Tensor:
    """The boxes by falling score, their expected hits likewise, and the confident objects found."""
    overlaps = boxes.overlaps(objects)
    gains = (-(((1 - overlaps) / TOLERANCE) ** 2)).exp() * objects.scores * (overlaps > 0.1)
    ours, theirs = matched(gains * boxes.scores[:, None])
    found = (objects.scores[theirs] > CONFIDENT) & (overlaps[ours, theirs] > SAME_OBJECT)
    # Each box is shared between its two nearest bins, so that the tally is continuous.
    places = (1 - boxes.scores.clamp(0, 1).sqrt()) * (SCORE_BINS - 1)
    shares = (1 - (places[:, None] - torch.arange(SCORE_BINS).to(places)).abs()).clamp_min(0)
    return torch.cat([shares.sum(0), gains[ours, theirs] @ shares[ours], found.sum()[None]])


def _precision_sum(boxes: Tensor, hits: Tensor) -> Tensor:
    """The sum of the precision at each hit."""
    precisions = (hits.cumsum(-1) - hits / 2) / (boxes.cumsum(-1) - boxes / 2).clamp_min(1e-12)
    return (hits * precisions).sum(-1)
