"""Vectors that are compared by their cosine. The drop is 1 less the mean cosine to the original's.

An encoder's hidden states are judged as they are used: by their mean, and by the first token.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from densenas.quality.measure import KEPT_VALUES, Measure, Observation, Positions
from densenas.quality.outputs import Outputs, channel_axis

TOKEN_SHARE = 0.25
"""Of the loss, for each token's own cosine. It steadies the loss on few samples."""
NEIGHBOURS, MOST_SEARCHED = 5, 1024
"""Each sample's nearest, among at most so many: the search is quadratic."""

_Reference = tuple[Positions, Positions, list[Tensor]]


class Embeddings(Measure[_Reference]):
    name, ruinous_drop = "embeddings", 0.15
    agreement_clause = ", and {:.0%} of neighbours are kept"

    def reference(self, original: Observation, compact: bool) -> _Reference:
        x = original.outputs[self.path]
        axis = channel_axis(x)
        most = KEPT_VALUES // 8 // x.shape[axis] if compact else None
        every, some = (Positions.of(x, axis, original.inputs, limit) for limit in (None, most))
        return every, some, _directions(x, every, some)

    def residuals(self, outputs: Outputs, reference: _Reference) -> list[Tensor]:
        every, some, originals = reference
        ours = _directions(outputs[self.path], every, some)
        mean, first, tokens = (a - b for a, b in zip(ours, originals, strict=True))
        tokens = tokens * (TOKEN_SHARE / 2 * some.weights[..., None]).sqrt()
        return [mean * (1 - TOKEN_SHARE) ** 0.5, first * (TOKEN_SHARE / 2) ** 0.5, tokens]

    def statistics(self, outputs: Outputs, reference: _Reference) -> Tensor:
        """Two drops, and then both embeddings, in which to look for neighbours."""
        every, some, originals = reference
        ours = _directions(outputs[self.path], every, some)
        drops = [(ours[at] - originals[at]).square().sum(1, keepdim=True) / 2 for at in (0, 1)]
        return torch.cat([*drops, ours[0], originals[0]], dim=1)

    def pooled(self, statistics: Tensor) -> Tensor:
        return statistics[:, :2]

    def drop(self, means: Tensor) -> Tensor:
        return means.amax(-1)

    def agreement(self, statistics: Tensor) -> float | None:
        """The share of each sample's nearest neighbours that stay so."""
        embeddings = statistics[:MOST_SEARCHED, 2:]
        if not (count := min(NEIGHBOURS, len(embeddings) // 4)):
            return None
        cosines = ((x @ x.T).fill_diagonal_(-2) for x in embeddings.chunk(2, dim=1))
        ours, theirs = (x.topk(count).indices for x in cosines)
        return float((ours[:, None] == theirs[..., None]).any(2).float().mean())

    @classmethod
    def describe(cls, drop: float, low: float, high: float) -> str:
        interval = f"{1 - high:.3f} to {1 - low:.3f}"
        return f"its mean cosine to the original is {1 - drop:.3f} ({interval})"


def _directions(x: Tensor, every: Positions, some: Positions) -> list[Tensor]:
    """Unit vectors: the mean, the first real token (or the mean again), and some tokens."""
    rows = every(x)
    mean = (every.weights[:, None] @ rows)[:, 0]
    first = rows[torch.arange(len(rows)), every.weights.argmax(1)] if x.ndim == 3 else mean
    return [normalize(vectors, dim=-1) for vectors in (mean, first, some(x))]
