"""Tasks over the user's own data loaders."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DistributedSampler

from densenas.errors import DenseNASError, suggestion
from densenas.graph.nested import map_tensors
from densenas.graph.running import NamedInputs, devices_of, placed_for_loss
from densenas.tasks import loaders
from densenas.tasks.base import BaseTask, Batch, Part, batch_size, items, take_samples
from densenas.tasks.fingerprints import fingerprint, moments
from densenas.tasks.validation import Accumulator, BatchResult, Pooled, as_number

Keys = int | str | Sequence[int | str]


class Task(BaseTask):
    """A problem given by data loaders, a loss and metrics.

    Args:
        train: a `DataLoader`, or anything else that yields batches each time it is iterated.
        val: likewise, for validation.
        loss: called as `loss(output, *targets)`; gives the mean over the batch.
        metrics: functions like the loss, which get the whole validation set as one batch; or
            objects with `update(output, *targets)` and `compute()`, such as torchmetrics'.
        maximize: the metric by which models are compared, if more of it is better.
        minimize: the same, if less is better. With neither, it is the validation loss.
        inputs: where in a batch the model's arguments are: positions in a tuple, keys of a dict
            or fields of a dataclass. Those that `forward` names go by keyword, the others in
            order; `{"argument": key}` renames. The default is all of a tuple but its last.
        targets: where the targets are. The default is what `inputs` leaves of a tuple.
        alpha: the samples on which a search trains α. The default is a quarter of `train`.
        batch_dim: 1 for sequence-first batches. The default is what `val` shows.

    >>> import torch, densenas
    >>> data = [{"x": torch.eye(3), "label": torch.arange(3)}]
    >>> task = densenas.Task(
    ...     data, data, torch.nn.functional.cross_entropy, inputs="x", targets="label",
    ...     metrics={"accuracy": lambda out, label: (out.argmax(1) == label).float().mean()},
    ...     maximize="accuracy",
    ... )
    >>> model = torch.nn.Linear(3, 3)
    >>> densenas.retrain(model, task, steps=50, lr=0.1).metrics["accuracy"]
    1.0
    """

    def __init__(
        self,
        train: Iterable[Batch],
        val: Iterable[Batch],
        loss: Callable[..., Tensor],
        *,
        metrics: Mapping[str, Callable[..., Tensor | float] | Accumulator] | None = None,
        maximize: str | None = None,
        minimize: str | None = None,
        inputs: Keys | Mapping[str, int | str] | None = None,
        targets: Keys | None = None,
        alpha: Iterable[Batch] | None = None,
        batch_dim: int | None = None,
    ) -> None:
        if any(isinstance(loader, Iterator) for loader in (train, val, alpha)):
            raise DenseNASError("A generator can be read only once. Pass a DataLoader or a list.")
        if isinstance(getattr(train, "sampler", None), DistributedSampler):
            raise DenseNASError(
                "densenas divides each batch among ranks. Drop the DistributedSampler."
            )
        if maximize and minimize:
            raise DenseNASError("Give maximize or minimize, not both.")
        self._train, self._val, self._alpha, self._loss = train, val, alpha, loss
        self._metrics = dict(metrics or {})
        self.metric, self.higher_is_better = maximize or minimize or "loss", bool(maximize)
        if self.metric not in (names := ["loss", *self._metrics]):
            hint = suggestion(self.metric, names)
            raise DenseNASError(f"There is no metric '{self.metric}'. {hint}")
        if batch_dim not in (None, 0, 1):
            raise DenseNASError(
                f"batch_dim is 0, or 1 for sequence-first batches, not {batch_dim}."
            )
        keys = list(inputs.values()) if isinstance(inputs, Mapping) else inputs
        self._inputs, self._targets = _locate(next(self.validation_batches()), keys, targets)
        self._names = list(inputs) if isinstance(inputs, Mapping) else self._inputs
        self._axis = loaders.batch_axis(val, self.inputs) if batch_dim is None else batch_dim
        self.batch_axis, self.shuffles = self._axis or 0, loaders.shuffles(train)
        self.order = loaders.order_of(train)
        self.has_class_labels = loss is cross_entropy or isinstance(loss, nn.CrossEntropyLoss)

    def batches(self, part: Part, seed: int, start: int = 0) -> Iterator[Batch]:
        if self._alpha is not None:
            loader = self._alpha if part == "alpha" else self._train
        else:
            loader = self._train if part == "all" else loaders.split(self._train)[part == "alpha"]
        return loaders.stream(loader, seed, start)

    def one_pass(self, seed: int) -> Iterator[Batch]:
        return self.further_pass(seed, 0)

    def further_pass(self, seed: int, number: int) -> Iterator[Batch]:
        return loaders.epoch(loaders.mixed(self._train, seed), seed, number)

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        values = tuple(_item(batch, key) for key in self._inputs)
        is_named = any(isinstance(name, str) for name in self._names)
        return NamedInputs.of(values, self._names) if is_named else values

    def targets(self, batch: Batch) -> tuple[Any, ...]:
        return tuple(_item(batch, key) for key in self._targets)

    def loss(self, output: Any, batch: Batch) -> Tensor:
        return self._loss(output, *self.targets(batch))

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        device = next(iter(devices_of(model)), None)
        objects = {
            n: _fresh(m, device) for n, m in self._metrics.items() if isinstance(m, Accumulator)
        }
        functions: dict[str, Any] = {n: m for n, m in self._metrics.items() if n not in objects}
        loss = {} if "loss" in self._metrics else {"loss": self._loss}
        pools = Pooled(loss, self._axis, means=True), Pooled(functions, self._axis, means=False)
        for batch in self.validation_batches():
            batch = placed_for_loss(model, batch)
            inputs, targets = self.inputs(batch), self.targets(batch)
            sizes = batch_size((*inputs, *targets), 0), batch_size((*inputs, *targets), 1)
            # A copy, since a model may return a buffer that its next call overwrites.
            output = map_tensors(Tensor.clone, self.output(model, batch))
            result = BatchResult((output, *targets), sizes)
            for metric in objects.values():
                metric.update(*result.arguments)
            for pool in pools:
                pool.add(result)
        scores = pools[0].scores() | pools[1].scores()
        return scores | {name: as_number(metric.compute()) for name, metric in objects.items()}

    def validation_batches(self) -> Iterator[Batch]:
        return loaders.epoch(self._val, 0, 0)

    def example(self) -> tuple[Any, ...]:
        return take_samples(self.inputs(next(self.validation_batches())), slice(1), self.batch_axis)

    def fingerprint(self) -> str:
        sources = [each for each in (self._train, self._val, self._alpha) if each is not None]
        sample = next(self.validation_batches())
        return fingerprint(sources, [_key(sample, key) for key in self._inputs + self._targets])

    def input_moments(self) -> list[list[float]]:
        if isinstance(self._train, Sequence):
            return []
        return moments(map(self.inputs, self.batches("all", 0)), self.batch_axis)


def _fresh(metric: Any, device: torch.device | None) -> Accumulator:
    """A copy, so that the user's own keeps its state and one with no `reset` starts anew."""
    metric = copy.deepcopy(metric)
    if hasattr(metric, "reset"):
        metric.reset()
    return metric.to(device) if device and hasattr(metric, "to") else metric


def _key(batch: Batch, key: int | str) -> int | str:
    """A named tuple's items have both a name and a position."""
    names = getattr(batch, "_fields", ())
    return names.index(key) if key in names else key


def _item(batch: Batch, key: int | str) -> Any:
    return items(batch)[_key(batch, key)]


def _locate(batch: Batch, inputs: Keys | None, targets: Keys | None) -> tuple[list[Any], list[Any]]:
    """The keys of the inputs and of the targets in batches like this one."""
    keys = list(items(batch))
    if keys != list(range(len(keys))) and (inputs is None or targets is None):
        raise DenseNASError(f"Batches have the items {keys}. Name the inputs= and the targets=.")

    def listed(chosen: Keys) -> list[Any]:
        found = [chosen] if isinstance(chosen, int | str) else list(chosen)
        if missing := [key for key in found if _key(batch, key) not in keys]:
            raise DenseNASError(f"A batch has no item {missing[0]!r}: it has {keys}.")
        return found

    def rest(chosen: Keys) -> list[Any]:
        taken = [_key(batch, key) for key in listed(chosen)]
        return [key for key in keys if key not in taken]

    if inputs is None:
        inputs = (keys[:-1] or keys) if targets is None else rest(targets)
    return listed(inputs), rest(inputs) if targets is None else listed(targets)
