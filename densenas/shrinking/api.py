"""`shrink` and `derive`: the public entry points to a `Shrinker`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from densenas.errors import DenseNASError
from densenas.shrinking.calibration.samples import Data
from densenas.shrinking.config import Rule
from densenas.shrinking.pipeline import Shrinker, repeatable
from densenas.shrinking.portable import PortableShrinker
from densenas.shrinking.result import Derivation
from densenas.shrinking.search.floor import FloorSettings
from densenas.shrinking.within_floor import within_floor
from densenas.training.hyperparameters import TrainSettings
from densenas.training.progress import Callback


def shrink(
    model: nn.Module,
    data: Data,
    *,
    budget: str | float | None = None,
    max_drop: float | None = None,
    portable: bool = False,
    steps: int = 0,
    seed: int = 0,
    device: str | torch.device = "auto",
    callbacks: Sequence[Callback] = (),
    **rule: Any,
) -> Derivation:
    """A smaller copy of any trained `model`, of the same class. `model` is left as it is.

    Args:
        data: a task, or any iterable of unlabelled batches. A dict is passed by keyword. A tuple
            fills the arguments of `forward`, and what looks like a label is passed over.
        budget: a share (`"50%"`), a count (`"200K"`) or a time (`"20ms"`).
        max_drop: in place of a budget, what the cheapest network may lose, in the unit of the
            task's metric or else of the kind of output: 0.01 is one point of accuracy.
        portable: for a model of transformers, keep to sizes that its config describes, so that
            `save_pretrained` writes what loads without densenas.
        steps: of training afterwards, on the task's loss or else to match the original.
        rule: `cost` (`params`, `macs` or `latency`), `runtime`, `target_device`, `input_size`,
            `moves`, `protect`, `samples`, `outputs` and `repair`, as in a configuration's
            `derive` group.

    >>> import torch, densenas
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    >>> small = densenas.shrink(model, torch.randn(8, 64, 4).unbind(), budget="50%")
    >>> small.cost.params <= small.dense_cost.params / 2, small.fidelity.ruined
    (True, False)
    """
    if (budget is None) == ((max_drop := FloorSettings(max_drop=max_drop).max_drop) is None):
        raise DenseNASError('Give either a budget, such as "50%", or a max_drop, such as 0.01.')
    asked = Rule(budget=None if budget is None else str(budget), **rule)
    steps = TrainSettings(steps=steps).steps  # refused now if bad, and not after the work
    kind = PortableShrinker if portable else Shrinker
    shrinker = kind(model, data, seed, device, callbacks, keep_class=True)
    if max_drop is None:
        return _reported(shrinker.derive(asked.resolved(None)[0], steps), shrinker, [])
    with repeatable(seed, shrinker.device):
        found, notes = within_floor(shrinker, asked.resolved(None, "100%")[0], max_drop, steps)
    return _reported(found, shrinker, notes)


def derive(
    model: nn.Module,
    task: Data,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    callbacks: Sequence[Callback] = (),
    **rule: Any,
) -> Derivation:
    """A smaller network of plain layers from a searched supernet, or a trained and relaxed model.

    `model` is left as it is. Give `budget="33%"` or `threshold=0.1`. With neither the threshold
    is 0.1, unless a junction has ten or more sources: then the budget is 50%, with a warning.

    Args:
        rule: the keys of a configuration's `derive` group, as for `shrink`.

    >>> import densenas
    >>> from densenas.search_spaces.asdcn import ASDCN
    >>> supernet = ASDCN(blocks=1, layers=3, channels=8, tail="subpixel")
    >>> task = densenas.SuperResolution()
    >>> small = densenas.derive(supernet, task, budget="50%", samples=32)
    >>> small.cost.params <= small.dense_cost.params / 2
    True
    """
    asked, shrinker = Rule(**rule), Shrinker(model, task, seed, device, callbacks)
    resolved, notes = asked.resolved(shrinker.wiring)
    found = shrinker.derive(resolved)
    if asked != resolved and found.cost == found.dense_cost:
        notes.append('The default threshold cut nothing. Search first, or give budget="50%".')
    return _reported(found, shrinker, notes)


def _reported(found: Derivation, shrinker: Shrinker, notes: list[str]) -> Derivation:
    """With the task's metric, and a warning of what was ruined."""
    found = replace(found, metric=shrinker.task_metric(found.model))
    if found.metric and found.metric.is_clearly_worse and found.fidelity:
        # Training on the task then excuses no difference from the original.
        found = replace(found, fidelity=replace(found.fidelity, imitates=True))
    verdicts = [
        verdict
        for verdict in (found.metric, found.fidelity)
        if verdict is not None and verdict.ruined
    ]
    for note in [*notes, *map(str, verdicts[:1])]:
        warnings.warn(note, stacklevel=3)
    return found
