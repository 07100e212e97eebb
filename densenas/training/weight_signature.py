"""A few numbers by which a model's weights are known again."""

import hashlib
import math

import torch
from torch import Tensor, nn

Summary = dict[str, list[float]]
"""For each floating tensor of a state: its mean, its deviation, and a fixed projection."""

PROJECTED = 2**16
"""The most values of a tensor that its projection takes."""


def summary(model: nn.Module) -> Summary:
    found = {}
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
            values = (
                tensor.detach().cpu().to(torch.float64, copy=True).flatten().nan_to_num_(0, 0, 0)
            )
            some = values[:: len(values) // PROJECTED + 1]
            direction = torch.arange(len(some), dtype=torch.float64).mul_(2.4).sin_()
            projection = some @ direction / math.sqrt(len(some))
            found[name] = [float(values.mean()), float(values.std(correction=0)), float(projection)]
    return found


def seed_from(weights: Summary) -> int:
    rounded = [f"{number:.3g}" for row in weights.values() for number in row]
    return int.from_bytes(hashlib.sha256(" ".join(rounded).encode()).digest()[:4])


def differing(ours: Summary, theirs: Summary) -> list[str]:
    """The tensors that differ by more than another machine's rounding."""
    return [
        name
        for name, row in ours.items()
        if name not in theirs or math.dist(row, theirs[name]) > 1e-4 * math.hypot(*row)
    ]
