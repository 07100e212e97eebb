"""Bilevel DARTS over the junctions' α."""

from collections.abc import Sequence
from os import PathLike
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from densenas.darts.bilevel import AlphaGradient
from densenas.darts.threshold import DEFAULT_THRESHOLD, threshold_states
from densenas.space.wiring import Wiring
from densenas.tasks.base import BaseTask, Batch
from densenas.training.hyperparameters import Rate, Share, TrainSettings
from densenas.training.loop import Loop, Outcome
from densenas.training.optimizers import adam
from densenas.training.progress import Callback

SETTLE_CHECKS = 100
"""How often in a search the genotype is looked at."""

COOL_DOWN = 0.05
"""The share of the steps over which the rate falls to zero after an early stop."""


class SearchSettings(TrainSettings):
    order: Annotated[int, Field(ge=1, le=2)] = 1
    warmup: Share = 0.1
    """The share of the steps that train the weights alone."""
    alpha_lr: Rate = 0.02
    patience: Share = 0.35
    """Stop once the genotype has stood still for this share of the steps. 1 never stops early."""


class Search(Loop):
    stage = "search"
    part = "weights"
    settings: SearchSettings

    def __init__(
        self,
        model: nn.Module,
        task: BaseTask,
        settings: SearchSettings,
        seed: int | None = 0,
        device: str | torch.device = "auto",
        threshold: float = DEFAULT_THRESHOLD,
    ) -> None:
        self.wiring = Wiring(model)
        super().__init__(model, task, settings, seed, device)
        self.threshold = threshold
        self.gradient = AlphaGradient(self.stepper)
        if alphas := self.gradient.alphas:
            self.alpha_optimizer = adam(alphas, lr=settings.alpha_lr, betas=(0.5, 0.999))
            self.optimizers.append(self.alpha_optimizer)
            self._alpha_step = self.stepper.replayed(self._step_alpha, [self.alpha_optimizer])
        self._states = threshold_states(self.wiring.shares(), threshold)
        self._changed_at: int | None = None
        self._settled_at: int | None = None

    def advance(self) -> Tensor:
        batch = self.batch("weights")
        self.stepper.set_rate(self.rate())
        is_warm = self.step >= self.settings.warmup * self.settings.steps
        if is_warm and self._settled_at is None and self.gradient.alphas:
            self._alpha_step((batch if self.settings.order == 2 else (), self.batch("alpha")))
            if self.step % max(1, self.settings.steps // SETTLE_CHECKS) == 0:
                self._watch_genotype()
        return self.stepper.step(batch)

    def rate(self) -> float:
        if self._settled_at is None:
            return super().rate()
        return super().rate() * (self.end - self.step) / (self.end - self._settled_at)

    def validated(self, record: dict[str, Any]) -> None:
        record["shares"] = {
            name: {source: round(share, 4) for source, share in row.items()}
            for name, row in self.wiring.shares().items()
        }

    def choices(self) -> dict[str, Any]:
        return super().choices() | {"threshold": self.threshold}

    def state(self) -> dict[str, Any]:
        return super().state() | {"watch": [self._states, self._changed_at, self._settled_at]}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._states, self._changed_at, self._settled_at = state["watch"]

    def _step_alpha(self, batches: tuple[Batch, Batch]) -> None:
        weight_batch, alpha_batch = batches
        if self.settings.order == 1:
            grads = self.gradient.first_order(alpha_batch)
        else:
            grads = self.gradient.second_order(weight_batch, alpha_batch, self.stepper.rate)
        for alpha, grad in zip(self.gradient.alphas, grads, strict=True):
            alpha.grad = grad.contiguous()
        self.alpha_optimizer.step()
        self.alpha_optimizer.zero_grad()

    def _watch_genotype(self) -> None:
        """Starts the cool-down once the genotype has changed, and then stood still for long."""
        states, steps = threshold_states(self.wiring.shares(), self.threshold), self.settings.steps
        patience = self.settings.patience * steps
        if states != self._states:
            self._states, self._changed_at = states, self.step
        elif self._changed_at is not None and self.step - self._changed_at >= patience:
            self._settled_at = self.step
            self.end = min(self.end, self.step + 1 + round(COOL_DOWN * steps))


def search(
    model: nn.Module,
    task: BaseTask,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    seed: int | None = None,
    device: str | torch.device = "auto",
    callbacks: Sequence[Callback] = (),
    checkpoint: str | PathLike[str] | None = None,
    **settings: Any,
) -> Outcome:
    """Trains a supernet's weights and α in place, and leaves it on `device`.

    Args:
        threshold: the search stops early once the genotype at this threshold has settled.
        seed: of the batches and of dropout. The default follows from the model's weights.
        checkpoint: a file to save to as it goes, and to resume from if it is of the same work.
        settings: the keys of a configuration's `search` group, such as `steps` and `order`.

    >>> import torch, densenas
    >>> class Both(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.mix = densenas.Junction({"signal": 1, "noise": 1}, torch.nn.Linear(2, 1))
    ...     def forward(self, signal, noise):
    ...         return self.mix([signal, noise])
    >>> data = [(x, torch.randn(32, 1), 3 * x) for x in torch.randn(8, 32, 1)]
    >>> task = densenas.Task(data, data, torch.nn.functional.mse_loss)
    >>> supernet = Both()
    >>> outcome = densenas.search(supernet, task, steps=200, lr=0.03)
    >>> supernet.mix.shares()["signal"] > 0.5
    True
    """
    loop = Search(model, task, SearchSettings(**settings), seed, device, threshold)
    return loop.run(callbacks, checkpoint)
