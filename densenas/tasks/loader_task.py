"""Tasks over the user's own data loaders."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DistributedSampler

from densenas.errors import DenseNASError, suggestion
from densenas.graph.running import placed_like
from densenas.tasks import loaders
from densenas.tasks.base import BaseTask, Batch, Part, batch_size

Keys = int | str | Sequence[int | str]
FINGERPRINT_BATCHES = 16


class Task(BaseTask):
    """A problem given by data loaders, a loss and metrics.

    Args:
        train: a `DataLoader`, or anything else that yields batches each time it is iterated.
        val: likewise, for validation.
        loss: called as `loss(output, *targets)`; gives the mean over the batch.
        metrics: called like the loss, and averaged over the validation samples.
        maximize: the metric by which models are compared, if more of it is better.
        minimize: the same, if less is better. With neither, it is the validation loss.
        inputs: where in a batch the model's arguments are, in the order in which it takes them:
            positions in a tuple, or keys of a dict. The default is all of a tuple but its last.
        targets: where the targets are. The default is what `inputs` leaves of a tuple.
        alpha: the samples on which a search trains α. The default is a quarter of `train`.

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
        metrics: Mapping[str, Callable[..., Tensor | float]] | None = None,
        maximize: str | None = None,
        minimize: str | None = None,
        inputs: Keys | None = None,
        targets: Keys | None = None,
        alpha: Iterable[Batch] | None = None,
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
        self._metrics = {"loss": loss, **(metrics or {})}
        self.metric, self.higher_is_better = maximize or minimize or "loss", bool(maximize)
        if self.metric not in self._metrics:
            hint = suggestion(self.metric, self._metrics)
            raise DenseNASError(f"There is no metric '{self.metric}'. {hint}")
        self._inputs, self._targets = _locate(next(loaders.epoch(val, 0, 0)), inputs, targets)

    def batches(self, part: Part, seed: int, start: int = 0) -> Iterator[Batch]:
        if self._alpha is not None:
            loader = self._alpha if part == "alpha" else self._train
        else:
            loader = self._train if part == "all" else loaders.split(self._train)[part == "alpha"]
        return loaders.stream(loader, seed, start)

    def representative_batches(self, seed: int) -> Iterator[Batch]:
        return loaders.stream(loaders.mixed(self._train), seed)

    def one_pass(self, seed: int) -> Iterator[Batch]:
        return loaders.epoch(loaders.each_once(self._train, seed), seed, 0)

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        return tuple(_items(batch)[key] for key in self._inputs)

    def targets(self, batch: Batch) -> tuple[Any, ...]:
        return tuple(_items(batch)[key] for key in self._targets)

    def loss(self, output: Any, batch: Batch) -> Tensor:
        return self._loss(output, *self.targets(batch))

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        sums: Counter[str] = Counter()
        samples = 0
        for batch in loaders.epoch(self._val, 0, 0):
            batch = placed_like(model, batch)
            targets, size = self.targets(batch), batch_size(batch)
            output = model(*self.inputs(batch))
            sums.update({n: size * float(f(output, *targets)) for n, f in self._metrics.items()})
            samples += size
        return {name: total / samples for name, total in sums.items()}

    def example(self) -> tuple[Any, ...]:
        batch = next(loaders.epoch(self._val, 0, 0))
        size = batch_size(batch)
        return tree_map_only(
            Tensor, lambda x: x[:1] if x.ndim and len(x) == size else x, self.inputs(batch)
        )

    def fingerprint(self) -> str:
        """From each loader's length and first batches: reading all might take hours."""
        digest = hashlib.sha256()
        for loader in (self._train, self._val, self._alpha):
            if loader is not None:
                digest.update(str(loaders.known_length(loader)).encode())
                first = list(itertools.islice(loaders.epoch(loader, 0, 0), FINGERPRINT_BATCHES))
                for leaf in tree_leaves(first):
                    if isinstance(leaf, Tensor):
                        digest.update(leaf.detach().cpu().double().numpy().tobytes())
        return digest.hexdigest()[:16]


def _items(batch: Batch) -> Any:
    return (batch,) if isinstance(batch, Tensor) else batch


def _locate(batch: Batch, inputs: Keys | None, targets: Keys | None) -> tuple[list[Any], list[Any]]:
    """The keys of the inputs and of the targets in batches like this one."""
    items = _items(batch)
    keys = list(items) if isinstance(items, Mapping) else list(range(len(items)))
    if isinstance(items, Mapping) and (inputs is None or targets is None):
        raise DenseNASError(f"Batches are dicts of {keys}. Name the inputs= and the targets=.")

    def listed(chosen: Keys) -> list[Any]:
        found = [chosen] if isinstance(chosen, int | str) else list(chosen)
        if missing := [key for key in found if key not in keys]:
            raise DenseNASError(f"A batch has no item {missing[0]!r}: it has {keys}.")
        return found

    if inputs is None:
        inputs = (keys[:-1] or keys) if targets is None else _without(keys, listed(targets))
    if targets is None:
        targets = _without(keys, listed(inputs))
    return listed(inputs), listed(targets)


def _without(keys: list[Any], taken: list[Any]) -> list[Any]:
    return [key for key in keys if key not in taken]
