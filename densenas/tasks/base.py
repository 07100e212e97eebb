"""What the engine needs to know about a problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from densenas.graph.running import mode

Batch = Any
"""Tensors, nested in tuples, lists and dicts, with one sample a row."""

Part = Literal["weights", "alpha", "all"]
"""A search trains weights and α on separate samples; retraining uses all of them."""


class BaseTask(ABC):
    """Supplies batches, a loss and metrics. Subclass it where `Task` does not fit.

    >>> import densenas
    >>> assert isinstance(densenas.SuperResolution(), densenas.BaseTask)
    """

    metric: str
    """The figure of `evaluate` by which models are compared."""

    higher_is_better: bool

    replayable = False
    """Whether `inputs` and `loss` do the same tensor operations on every batch."""

    notes: Sequence[str] = ()
    """What the user should be told about the data."""
    trained_on: Sequence[str] = ()
    """Hashes of the training samples, by which a score on one of them is flagged."""
    validated_on: Mapping[str, str] = {}
    """The names of the validation samples, by hash."""

    @abstractmethod
    def batches(self, part: Part, seed: int, start: int = 0) -> Iterator[Batch]:
        """Endless batches, from number `start` on.

        Batch n depends on `part`, `seed` and n alone, which is what lets a run resume exactly.
        """

    @abstractmethod
    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        """The model's arguments."""

    @abstractmethod
    def loss(self, output: Any, batch: Batch) -> Tensor:
        """The mean loss of what the model made of `inputs(batch)`."""

    @abstractmethod
    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """Metrics on the validation samples. The model is in eval mode, with gradients off."""

    @abstractmethod
    def example(self) -> tuple[Any, ...]:
        """Arguments at which multiply-adds are counted. Large ones can be on the meta device."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the data by its content, wherever it is kept."""

    def batches_for(
        self, device: torch.device, part: Part, seed: int, start: int = 0
    ) -> Iterator[Batch]:
        """The same as `batches`, for training: a task may read ahead, and use the device."""
        return self.batches(part, seed, start)

    def representative_batches(self, seed: int) -> Iterator[Batch]:
        """Training batches of which the first few already stand for all."""
        return self.batches("all", seed)

    def describe(self) -> str:
        """The data in a few words, if the task can say."""
        return ""

    def batch_loss(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        return self.loss(model(*self.inputs(batch)), batch)

    def merit(self, metrics: dict[str, float]) -> float:
        """The deciding figure, signed so that more is better."""
        return metrics[self.metric] if self.higher_is_better else -metrics[self.metric]


def batch_size(batch: Batch) -> int:
    return next(len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim)


def validate(model: nn.Module, task: BaseTask) -> dict[str, float]:
    """The task's metrics for `model` on the validation samples.

    >>> import torch, densenas
    >>> data = [(torch.ones(4, 1), torch.ones(4, 1))]
    >>> task = densenas.Task(data, data, torch.nn.functional.l1_loss)
    >>> densenas.validate(torch.nn.PReLU(), task)
    {'loss': 0.0}
    """
    with mode(model, training=False), torch.no_grad():
        return task.evaluate(model)
