"""Tells whether a checkpoint is of the work at hand."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from densenas.graph.running import mode, seeded
from densenas.tasks.base import BaseTask, Batch, same_data, validate
from densenas.training.precision import MasterWeights
from densenas.training.weight_signature import Summary, differing, summary

State = dict[str, Any]

SHUFFLES = 300
"""Weights that have learnt nothing beat all of this many shuffles once in as many times."""
RESCORINGS = 5


class Scorer:
    """Scores a model in training as the user will get it back, in its own precision."""

    def __init__(self, model: nn.Module, task: BaseTask, device: torch.device) -> None:
        self.model, self.task, self.device = model, task, device
        self.master = MasterWeights(model)

    def metrics(self) -> dict[str, float]:
        with self.master.narrowed(), seeded(0, self.device):
            return validate(self.model, self.task)

    def telling_loss(self, metrics: dict[str, float] | None = None) -> float:
        """For given weights, it tells activations, losses and teachers apart."""
        metrics = metrics or self.metrics()
        with self.master.narrowed():
            return metrics["loss"] if "loss" in metrics else self.first_loss(self.model)

    def first_loss(self, model: nn.Module) -> float:
        """Of any model, on the first training batches."""
        with mode(model, training=False), torch.no_grad(), seeded(0, self.device):
            return sum(float(self.task.batch_loss(model, batch)) for batch in self._first_batches)

    @cached_property
    def _first_batches(self) -> list[Batch]:
        return list(islice(self.task.batches("all", 0), 4))


def structure(model: nn.Module) -> dict[str, Any]:
    """The shape of each tensor, and the class and numeric settings of each of torch's layers."""
    found: dict[str, Any] = {
        name: list(tensor.shape)
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, Tensor)
    }
    for path, module in model.named_modules():
        if type(module).__module__.startswith("torch.nn.") and not any(module.children()):
            numbers = [f"{k}={v:g}" for k, v in sorted(vars(module).items()) if type(v) is float]
            found[path] = f"{type(module).__name__}({', '.join(numbers)})"
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    return {name: f"{value}, frozen" if name in frozen else value for name, value in found.items()}


def other_setup(stored: State, ours: State, defaults: Mapping[str, Any]) -> str | None:
    """Why `stored` has other settings, layers or data. A setting that it lacks had its default."""
    settings = ours["settings"] | defaults | stored["settings"]
    if difference := _first_difference(settings, ours["settings"]):
        return f"was made with {difference}"
    layers: Any = stored.get("structure", ours["structure"])
    if difference := _first_difference(layers, ours["structure"]):
        return f"is of another network, with {difference}"
    if stored["subject"][1] != ours["subject"][1]:
        return "is of another network"
    if not same_data(stored["subject"][0], ours["subject"][0]):
        return "is of other data"
    for then, now in zip(stored.get("moments", ()), ours["moments"], strict=False):
        low, high = sorted((then[1], now[1]))
        if abs(then[0] - now[0]) > high or high > 2 * low:  # more than augmentation explains
            was, found = (f"{mean:.3g} ± {deviation:.3g}" for mean, deviation in (then, now))
            return f"is of other data, with inputs of {was}, not {found}"
    return None


def other_work(stored: State, best: State, began: Summary, scorer: Scorer) -> str | None:
    """Why `stored` is of another computation or start, as found by running its weights.

    `began` is of the weights from which the model's last training started, or else its own.
    """
    model = scorer.model
    with scorer.master.narrowed():
        given, ours = copy.deepcopy(model.state_dict()), summary(model)
    start = stored.get("start", ours)
    is_foreign = bool(differing(ours, start) and differing(began, start))
    try:
        for weights in (stored["model"], best["model"]):  # an earlier call left one of these
            model.load_state_dict(weights)
            with scorer.master.narrowed():
                is_foreign &= bool(differing(ours, summary(model)))
        tolerance = 1e-4 if best.get("device") == scorer.device.type else 2e-2
        if "loss" in best and not repeats(best["loss"], scorer.telling_loss, tolerance):
            return (
                f"is of another network, loss or teacher: its weights had a loss of "
                f"{best['loss']:.5g}, and now have {scorer.telling_loss():.5g}"
            )
    finally:
        model.load_state_dict(given)
    if is_foreign and (
        scorer.telling_loss() < best["loss"] - 0.2 * abs(best["loss"])
        or not _is_another_draw(model, ours, start, scorer.first_loss)
    ):
        return "started from other weights than this model's, and would replace them"
    return None


def _first_difference(stored: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    for key in {**stored, **ours}:
        if stored.get(key) != ours.get(key):
            return f"{key} = {stored.get(key, 'nothing')}, not {ours.get(key, 'nothing')}"
    return None


def repeats(stored: float, measure: Callable[[], float], tolerance: float) -> bool:
    """Whether `measure` gives `stored`, as nearly as it repeats itself on random data."""
    found: list[float] = []
    for _ in range(RESCORINGS):
        found.append(measure())
        if math.isclose(found[-1], stored, rel_tol=tolerance, abs_tol=1e-9):
            return True
    spread = max(found) - min(found)
    return min(found) - 8 * spread <= stored <= max(found) + 8 * spread


def _is_another_draw(
    model: nn.Module, ours: Summary, theirs: Summary, loss: Callable[[nn.Module], float]
) -> bool:
    """Whether `model` differs from `theirs` only as two runs of an unseeded program do.

    The tensors that differ must then have the same distribution, and have learnt nothing:
    some shuffle of the values within each does as well.
    """
    names, state = differing(ours, theirs), model.state_dict()
    for name in names:
        (mean, deviation, _), (other_mean, other_deviation, _) = ours[name], theirs[name]
        error = max(deviation, other_deviation) / math.sqrt(state[name].numel())
        apart = max(abs(mean - other_mean), abs(deviation - other_deviation))
        if state[name].numel() >= 16 and apart > 7 * error:
            return False
    unchanged, generator = loss(model), torch.Generator().manual_seed(0)
    given, lowest = copy.deepcopy(state), math.inf
    try:
        for count in range(1, SHUFFLES + 1):
            for tensor in map(state.__getitem__, names):
                order = torch.randperm(tensor.numel(), generator=generator)
                tensor.copy_(tensor.flatten()[order].view_as(tensor))
            lowest = min(lowest, loss(model))
            if lowest <= unchanged + 1e-5 * abs(unchanged):
                return True
            if count >= 16 and unchanged < lowest - abs(lowest) / 2:
                break
    finally:
        model.load_state_dict(given)
    return False
