"""How far a network's outputs are from the original's, and the noise that stands for that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from densenas.errors import DenseNASError
from densenas.graph.nested import TreePath, tensors
from densenas.graph.running import seeded
from densenas.graph.tape import results_of

TEMPERATURE = 2.0
PLAIN_SHARE = 0.1
"""What looks like logits may be a regression, so its plain error counts a little too."""

RUINED_ERROR, RUINED_AGREEMENT = 0.5, 0.5

Outputs = dict[TreePath, Tensor]


@dataclass(frozen=True)
class Fidelity:
    """How close a result is to the original, on samples that it was not fitted to.

    >>> import densenas
    >>> print(densenas.Fidelity(error=0.12, agreement=None, samples=64))
    On 64 samples held out, its outputs are 12.0% from the original's.
    """

    error: float
    """The root mean square of the difference, over the standard deviation of the original's."""
    agreement: float | None
    """Where the outputs look like logits, the share of them with the same largest entry."""
    samples: int
    """0 if there was only one, which then had to serve both to fit and to judge."""
    imitates: bool = True
    """False after training on a task's own loss, by which it may differ and be better."""

    @property
    def ruined(self) -> bool:
        if not self.imitates:
            return False
        if self.agreement is not None and self.agreement < RUINED_AGREEMENT:
            return not self.error < RUINED_ERROR / 5
        return not self.error < (RUINED_ERROR if self.agreement is None else 1.5 * RUINED_ERROR)

    def __str__(self) -> str:
        where = (
            f"{self.samples} samples held out" if self.samples else "the sample it was fitted to"
        )
        text = f"On {where}, its outputs are {self.error:.1%} from the original's"
        if self.agreement is not None:
            text += f", and the largest is the same in {self.agreement:.0%}"
        if not self.imitates:
            return f"{text}. It was trained on the task's loss, so judge it by the task's metrics."
        advice = " It is RUINED: give it a larger budget, more samples, or steps of training."
        return f"{text}.{advice if self.ruined else ''}"


def outputs_of(output: Any) -> Outputs:
    """The floating results. A single number beside others is a loss, and is left out."""
    found = {path: x for path, x in results_of(output).items() if x.is_floating_point()}
    return {path: x for path, x in found.items() if x.ndim} or found


class Yardstick:
    """Weighs outputs: each by its own spread, and logits by what they do to their softmax."""

    def __init__(self, originals: Sequence[Outputs]) -> None:
        """`originals` are some of the original model's outputs."""
        if not originals[0]:
            raise DenseNASError("The model returns no floating tensor, so no change can be judged.")
        self.spreads, self.logits = dict[TreePath, float](), set[TreePath]()
        for path, first in originals[0].items():
            values = torch.cat([each[path].flatten().float() for each in originals if path in each])
            if values.isnan().any():
                raise DenseNASError(
                    "The model's own output holds a NaN. Look at its data and weights."
                )
            values = values[values.isfinite()]
            self.spreads[path] = float(values.std(correction=0)) or 1.0
            is_named = first.ndim == 3 and "logits" in path
            if (first.ndim == 2 or is_named) and first.shape[-1] > 1 and values.min() < 0:
                self.logits.add(path)

    def noise(self, outputs: Outputs, inputs: Any) -> Outputs:
        """Gradients whose second moment is the curvature of `loss`, for the sum over samples."""
        noises = {}
        for path, x in outputs.items():
            noise = torch.randn_like(x) / (self.spreads.get(path, 1.0) * math.sqrt(_each(x)))
            if path in self.logits:
                shares = (x.detach() / TEMPERATURE).softmax(-1)
                shaped = shares.sqrt() * torch.randn_like(x)
                shaped = (shaped - shares * shaped.sum(-1, keepdim=True)) / TEMPERATURE
                noise = PLAIN_SHARE**0.5 * noise + shaped * math.sqrt(x.shape[-1] / _each(x))
            noises[path] = noise * _real_tokens(x, inputs)
        return noises

    def loss(self, outputs: Outputs, originals: Outputs, inputs: Any) -> Tensor:
        """The mean over the samples."""
        total: Any = 0
        for path, original in originals.items():
            x, original = outputs[path].float(), original.float()
            real = _real_tokens(x, inputs)
            plain = (_difference(x, original) * real).square().mean() / self.spreads.get(
                path, 1.0
            ) ** 2
            if path in self.logits:
                ours, theirs = ((own / TEMPERATURE).log_softmax(-1) for own in (x, original))
                divergence = (theirs.exp() * _difference(theirs, ours) * real).sum(-1).mean()
                plain = PLAIN_SHARE * plain + 2 * divergence
            total = total + plain
        return total


class Judge:
    """Compares networks with the original, on the same samples."""

    @torch.no_grad()
    def __init__(
        self,
        original: Callable[[Any], Any],
        batches: Sequence[Any],
        samples: int,
        yardstick: Yardstick | None = None,
    ) -> None:
        self.batches, self.samples = batches, samples
        self.originals = [_repeatably(original, batch) for batch in batches]
        self.yardstick = yardstick or Yardstick(self.originals)

    @torch.no_grad()
    def __call__(self, network: Callable[[Any], Any]) -> tuple[float, Fidelity]:
        """The yardstick's loss, by which candidates are ranked, and the figures for the user."""
        loss, squares, counts, same = 0.0, 0.0, 0.0, list[Tensor]()
        for batch, originals in zip(self.batches, self.originals, strict=True):
            outputs = _repeatably(network, batch)
            if any(outputs[path].shape != own.shape for path, own in originals.items()):
                return math.inf, Fidelity(math.inf, None, self.samples)
            loss += float(self.yardstick.loss(outputs, originals, batch)) / len(self.batches)
            for path, original in originals.items():
                real = _real_tokens(original, batch).expand_as(original)
                error = _difference(outputs[path].float(), original) * real
                squares += float(error.square().sum()) / self.yardstick.spreads[path] ** 2
                counts += float(real.sum())
                if path in self.yardstick.logits:
                    same.append((outputs[path].argmax(-1) == original.argmax(-1))[real[..., 0] > 0])
        agreement = float(torch.cat(same).float().mean()) if same else None
        fidelity = Fidelity(math.sqrt(squares / max(counts, 1)), agreement, self.samples)
        return loss if math.isfinite(loss) else math.inf, fidelity


def _repeatably(network: Callable[[Any], Any], batch: Any) -> Outputs:
    """A model that samples draws the same numbers each time."""
    gpus = (
        [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
    )
    with seeded(0, *gpus):
        return outputs_of(network(batch))


def _each(x: Tensor) -> int:
    """The values of one sample."""
    return max(1, math.prod(x.shape[1:]))


def _difference(x: Tensor, original: Tensor) -> Tensor:
    """Masked logits are infinite in both."""
    return torch.where(original.isfinite(), x - original, 0)


def _real_tokens(x: Tensor, inputs: Any) -> Tensor:
    """1 for what counts of `x`, and 0 for the tokens that an `attention_mask` calls padding."""
    for path, mask in tensors(inputs).items():
        if "attention_mask" in path and x.ndim == 3 and mask.shape == x.shape[:2]:
            return mask[..., None].to(x)
    return x.new_ones(())
