"""Layers that treat each channel alone, so that a source's share of them can leave with it."""

import copy

import torch
from torch import Tensor, nn

# fmt: off
NORMS = (
    nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm,
    nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d,
)
# fmt: on


def select_channels(steps: nn.Sequential, channels: Tensor, total: int) -> nn.Sequential:
    """A copy of `steps`, which takes `total` channels, that takes only those in `channels`."""
    selected = copy.deepcopy(steps)
    for step in selected:
        if isinstance(step, NORMS):
            step.num_features = _narrow(step, channels, total, step.num_features)
        elif isinstance(step, nn.PReLU) and step.num_parameters > 1:
            step.num_parameters = _narrow(step, channels, total, step.num_parameters)
    return selected


def shared_parameters(steps: nn.Sequential) -> int:
    """How many parameters `select_channels` keeps whatever the channels, as a PReLU's one slope."""
    without_channels = select_channels(steps, torch.arange(0, device="cpu"), 1)
    return sum(parameter.numel() for parameter in without_channels.parameters())


def _narrow(step: nn.Module, channels: Tensor, total: int, features: int) -> int:
    # After a flatten, one channel is several features.
    each = features // total
    for name, value in [*step.named_parameters(), *step.named_buffers()]:
        if value.ndim == 1:
            kept = value.detach().view(total, each)[channels].flatten()
            is_parameter = isinstance(value, nn.Parameter)
            setattr(step, name, nn.Parameter(kept, value.requires_grad) if is_parameter else kept)
    return len(channels) * each
