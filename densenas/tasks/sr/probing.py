"""Finding out about a model: the inputs that it takes, how far it sees, and its weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.running import mode, placed_like, quiet_trial

MAX_REACH = 192
"""Stands in for the reach of a model that sees the whole image, as channel attention does."""

_ODD_SIDE = 13


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Each layer gets its own mode back afterwards."""
    with mode(model, training=False), torch.no_grad():
        yield


def size_multiple(model: nn.Module, scale: int) -> int:
    """What the sides of an input must be a multiple of, as with `pixel_unshuffle`."""
    outcomes = []
    for multiple in (1, 2, 3, 4, 8, 16, 32):
        side = _ODD_SIDE * multiple
        try:
            with quiet_trial():
                output = model(placed_like(model, torch.zeros(1, 3, side, side)))
        except (RuntimeError, AssertionError, ValueError) as error:
            outcomes.append(f"it fails with '{error!s:.200}'")
            continue
        shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if shape == (1, 3, side * scale, side * scale):
            return multiple
        outcomes.append(f"it returns {shape}")
    raise DenseNASError(
        f"The model does not enlarge RGB images ×{scale}: given {(1, 3, _ODD_SIDE, _ODD_SIDE)},"
        f" {outcomes[0]}. Check the model and the scale."
    )


def takes_channels_last(model: nn.Module, multiple: int) -> bool:
    """That layout is quicker, but a model that calls `view` on its activations may refuse it."""
    side = _ODD_SIDE * multiple
    try:
        with quiet_trial():
            model(placed_like(model, torch.zeros(1, side, side, 3).permute(0, 3, 1, 2)))
    except RuntimeError:
        return False
    return True


def reach(model: nn.Module, scale: int, grid: int) -> int:
    """How many input pixels beyond a tile affect it, if its edges are multiples of `grid`.

    NaN marks all that it touches, even through a dead ReLU or a layer of zeros,
    where a gradient or a difference would show nothing.
    """
    return max(_reach_along(axis, model, scale, grid) for axis in (2, 3))


def _reach_along(axis: int, model: nn.Module, scale: int, grid: int) -> int:
    for distance in (MAX_REACH // 8, MAX_REACH // 2, MAX_REACH):
        room = -(-distance // grid) * grid
        probe = torch.full((1, 3, 2 * room + grid, 2 * grid), 0.5)
        probe[:, :, room : room + grid] = torch.nan
        output = model(placed_like(model, probe.transpose(2, axis).contiguous()))
        touched = output.transpose(2, axis).isnan().any(dim=(0, 1, 3)).nonzero() // scale
        if len(touched):
            spread = max(room - int(touched.min()), int(touched.max()) + 1 - room - grid)
            if spread < room:
                return spread
    return MAX_REACH
