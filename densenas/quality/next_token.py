"""A language model's logits. The drop is the rise in perplexity.

Where the inputs hold the text, that is measured. Otherwise it is what the original expects: the
exponential of the Kullback-Leibler divergence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from densenas.graph.nested import TreePath
from densenas.quality.distributions import Distribution, SoftmaxMeasure
from densenas.quality.measure import Observation, Positions
from densenas.quality.outputs import Outputs, real_tokens

PREDICTIVE = 0.8
"""A model whose loss on the text is above this share of a blind guess's is not predicting it."""


@dataclass(frozen=True)
class _Prediction(Distribution):
    following: Tensor
    """(samples, positions): the next token of the text, or -1."""
    surprise: Tensor
    """The original's negative log-likelihood of it."""


class NextToken(SoftmaxMeasure):
    name, ruinous_drop, temperature, plain_share = "next-token", 0.08, 1.0, 0.0
    answers_each_token = True

    def __init__(self, path: TreePath, seen: Sequence[Observation]) -> None:
        super().__init__(path, seen)
        found = [self.reference(batch, compact=True) for batch in seen]
        surprise = torch.cat([batch.surprise[batch.following >= 0] for batch in found]).mean()
        self.has_text = bool(surprise < PREDICTIVE * math.log(seen[0].outputs[path].shape[-1]))

    def reference(self, original: Observation, compact: bool) -> _Prediction:
        found, x = self.distribution(original, compact), original.outputs[self.path]
        following = _following(original, x)
        if found.positions.kept is not None:
            following = following[:, found.positions.kept]
        surprise = self._surprise(original.outputs, found, following)
        return _Prediction(**vars(found), following=following, surprise=surprise)

    def _surprise(self, outputs: Outputs, reference: Distribution, following: Tensor) -> Tensor:
        logits = self.logits(outputs[self.path], reference.positions, None)
        totals = torch.stack([x.logsumexp(1) for x in logits])
        return totals - logits.gather(2, following.clamp_min(0)[..., None])[..., 0]

    def noise(self, outputs: Outputs, original: Observation) -> Tensor:
        """As the default, but with one copy of the logits and not eight."""
        positions = Positions.of(x := outputs[self.path], self.axis, original.inputs)
        logits = self.logits(x, positions, None)
        gradient = torch.randn_like(logits)
        for noise, row, weights in zip(gradient, logits.detach(), positions.weights, strict=True):
            noise *= (chances := row.softmax(1)).sqrt()
            noise.addcmul_(chances, noise.sum(1, keepdim=True), value=-1)
            noise *= weights[:, None].sqrt()
        return logits.flatten() @ gradient.flatten()

    def statistics(self, outputs: Outputs, reference: Distribution) -> Tensor:
        """The tokens, the sum of their further surprise, and the share of unchanged answers."""
        assert isinstance(reference, _Prediction)
        positions, best = reference.positions, outputs[self.path].argmax(-1, keepdim=True)
        same = reference.agreement(positions(best)[..., 0])
        if not self.has_text:
            excess = self.losses(outputs, reference) / 2 * positions.counts
            return torch.stack([positions.counts, excess, same], dim=1)
        weights = (reference.following >= 0) * positions.weights * positions.counts[:, None]
        excess = self._surprise(outputs, reference, reference.following) - reference.surprise
        return torch.stack([weights.sum(1), (excess * weights).sum(1), same], dim=1)

    def drop(self, means: Tensor) -> Tensor:
        return (means[..., 1] / means[..., 0].clamp_min(1e-12)).expm1()

    def agreement(self, statistics: Tensor) -> float | None:
        return float(statistics[:, 2].mean())

    @classmethod
    def describe(cls, drop: float, low: float, high: float) -> str:
        return f"its perplexity is {drop:+.1%} ({low:+.1%} to {high:+.1%}) from the original's"


def _following(original: Observation, logits: Tensor) -> Tensor:
    """The input's next token at each position. It is -1 at the end, and next to padding."""
    inputs = original.inputs
    texts = [inputs[name] for name in ("decoder_input_ids", "input_ids") if name in inputs]
    texts = texts or [x for x in inputs.values() if x.dtype in (torch.int32, torch.int64)]
    if logits.ndim != 3 or not texts or texts[0].shape != logits.shape[:2]:
        return logits.new_full((len(logits), logits[0, ..., 0].numel()), -1, dtype=torch.long)
    following = texts[0].to(logits.device, torch.long).roll(-1, dims=1)
    following[:, -1] = -1
    if (real := real_tokens(inputs, logits)) is not None:
        following = following.where(real & real.roll(-1, dims=1), -1)
    return following.where(following < logits.shape[2], -1)
