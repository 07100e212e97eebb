"""What the engine needs to know about a problem."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from densenas.graph.nested import floating_tensors, members, tensors, with_members
from densenas.graph.running import call, mode, placed_for_loss, placed_like

Batch = Any
"""Tensors, nested in tuples, lists, dicts and dataclasses, with one sample a row."""

Part = Literal["weights", "alpha", "all"]
"""A search trains weights and α on separate samples; retraining uses all of them."""

Order = Literal["shuffled", "stored", "stream"]
"""Samples come in random order; or may be sorted, and are all in memory; or may be sorted."""


class BaseTask(ABC):
    """Supplies batches, a loss and metrics. Subclass it where `Task` does not fit.

    >>> import densenas
    >>> assert isinstance(densenas.SuperResolution(), densenas.BaseTask)
    """

    metric: str
    """The figure of `evaluate` by which models are compared."""

    higher_is_better: bool

    batch_axis = 0
    """The axis of the samples: 1 in sequence-first batches."""

    shuffles = False
    """Whether another seed alone gives other batches, which spares reading up to a late start."""

    order: Order = "shuffled"
    """That of `one_pass`."""

    has_class_labels = False
    """Whether the loss is a cross-entropy, which tells that the outputs are logits."""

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
        """The model's arguments, for `graph.running.call`. `NamedInputs` go by keyword."""

    @abstractmethod
    def loss(self, output: Any, batch: Batch) -> Tensor:
        """The mean loss of what the model made of `inputs(batch)`."""

    @abstractmethod
    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """Metrics on the validation samples. The model is in eval mode, with gradients off."""

    @abstractmethod
    def example(self) -> tuple[Any, ...]:
        """Arguments at which MACs are counted. Large ones can be on the meta device."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the data by its content, wherever it is kept."""

    def input_moments(self) -> list[list[float]]:
        """Each input's mean and deviation, if `fingerprint` may miss inputs that are random."""
        return []

    def batches_for(
        self, device: torch.device, part: Part, seed: int, start: int = 0
    ) -> Iterator[Batch]:
        """The same as `batches`, for training: a task may read ahead, and use the device."""
        return self.batches(part, seed, start)

    def one_pass(self, seed: int) -> Iterator[Batch]:
        """Training batches in random order, with no sample twice.

        It ends with the samples. A task that draws new ones for ever, such as crops, never does.
        """
        return self.batches("all", seed)

    def further_pass(self, seed: int, number: int) -> Iterator[Batch]:
        """`one_pass` in the same order, but augmented anew if the task can do that."""
        return self.one_pass(seed)

    def describe(self) -> str:
        """The data in a few words, if the task can say."""
        return ""

    def validation_batches(self) -> Iterator[Batch]:
        """What `evaluate` reads, if that is batches: a NaN is looked for in them."""
        return iter(())

    def output(self, model: nn.Module, batch: Batch) -> Any:
        """What `model` makes of `batch`, in at least single precision."""
        return placed_for_loss(model, call(model, placed_like(model, self.inputs(batch))))

    def batch_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        batch = placed_for_loss(model, batch)
        return self.loss(self.output(model, batch), batch)

    def merit(self, metrics: dict[str, float]) -> float:
        """The deciding figure, signed so that more is better."""
        return metrics[self.metric] if self.higher_is_better else -metrics[self.metric]


def same_data(stored: str, fingerprint: str) -> bool:
    """Format 1 stored only the part of a fingerprint before its hyphen."""
    return stored in (fingerprint, fingerprint.partition("-")[0])


def items(batch: Batch) -> dict[Any, Any]:
    """A batch's items by position, key or attribute. A bare tensor is item 0."""
    return members(batch) or {0: batch}


def batch_size(batch: Batch, axis: int = 0) -> int:
    """`axis` is that of the samples in tensors that have more than one."""
    sizes = [x.shape[min(axis, x.ndim - 1)] for x in tensors(batch).values() if x.ndim]
    # Lists with a sample an item, as in detection, and not lists of batched tensors.
    lengths = [len(x) if type(x) in (list, tuple) else None for x in items(batch).values()]
    unequal = len(set(lengths)) == 1 and len(set(sizes)) > 1
    if lengths[0] and (not sizes or unequal or lengths == [1, 1]):
        return lengths[0]
    return sizes[0] if sizes else 1


def sample_axis(tensor: Tensor, samples: int, axis: int = 0) -> int | None:
    """Sequence-first batches have tensors of both kinds, such as tokens and labels."""
    return next((a for a in (axis, 0) if a < tensor.ndim and tensor.shape[a] == samples), None)


def is_by_sample(value: Any, samples: int) -> bool:
    """Whether `value` is a list with an item for each sample, as of boxes or names."""
    if type(value) not in (list, tuple) or len(value) != samples:
        return False
    if type(value) is tuple:  # else it holds several batched tensors, such as an LSTM's states
        shapes = [tensor.shape[:2] for tensor in tensors(value).values()]
        return not shapes or any(shape and samples not in shape for shape in shapes)
    return not all(isinstance(x, Tensor) and sample_axis(x, samples) == 0 for x in value)


def take_samples(batch: Batch, rows: slice, axis: int = 0) -> Batch:
    size = batch_size(batch, axis)

    def take(value: Any) -> Any:
        if isinstance(value, Tensor):
            along = sample_axis(value, size, axis)
            return value if along is None else value[(slice(None),) * along + (rows,)]
        if value is not batch and is_by_sample(value, size):
            return value[rows]
        parts = {key: take(item) for key, item in members(value).items()}
        return with_members(value, parts) if parts and (value is batch or tensors(value)) else value

    return take(batch)


def not_finite(batch: Batch) -> str | None:
    """Where `batch` has a NaN or an infinity, as in "nan in item 0, at [5, 3]"."""
    for test in (torch.isnan, torch.isinf):
        for path, tensor in floating_tensors(batch).items():
            if test(tensor).any():
                index = test(tensor).nonzero()[0].tolist()
                name = ".".join(map(str, path or (0,)))
                return f"{float(tensor[tuple(index)])} in item {name}, at {index}"
    return None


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
