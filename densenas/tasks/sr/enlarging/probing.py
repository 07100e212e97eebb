"""Finding out about a model: the inputs that it takes, how far it sees, and its weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError, is_out_of_memory
from densenas.graph.running import full_precision, mode, placed_like, quiet_trial

MAX_REACH = 192
"""Stands in for the reach of a model that sees the whole image, as channel attention does."""

ODD_SIDE = 13
_USUAL_GRID = 8
_PERIODS = (1, _USUAL_GRID, 16, 12, 7)

_STRIPS = [(1, 1), (4, 1), (16, 1), (1, 0.2), (1, 0.02)]
"""The grain and contrast of noise. Black and white alone would saturate a model that clamps."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, without gradients or a GPU's TF32. Each layer gets its mode back afterwards."""
    with mode(model, training=False), torch.no_grad(), full_precision():
        yield


def noise(side: int) -> Tensor:
    return torch.rand(1, 3, side, side, generator=torch.Generator().manual_seed(0))


def size_multiple(model: nn.Module, scale: int) -> int:
    """What the sides of an input must be a multiple of, as with `pixel_unshuffle`."""
    outcomes = []
    for multiple in (1, 2, 3, 4, 8, 16, 32):
        side = ODD_SIDE * multiple
        try:
            with quiet_trial():
                output = model(placed_like(model, noise(side)))
        except (RuntimeError, AssertionError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            outcomes.append(f"it fails with '{error!s:.200}'")
            continue
        shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if shape == (1, 3, side * scale, side * scale):
            return multiple
        outcomes.append(f"it returns {shape}")
    raise DenseNASError(
        f"The model does not enlarge RGB images ×{scale}: given {(1, 3, ODD_SIDE, ODD_SIDE)},"
        f" {outcomes[0]}. Check the model and the scale."
    )


class Cuts(NamedTuple):
    grid: int
    """The edges of tiles must lie on its multiples."""
    errors: list[float]
    """At each distance from an edge."""


def cuts(model: nn.Module, scale: int, multiple: int) -> Cuts:
    """Where a picture may be cut, for a model whose input's sides are multiples of `multiple`."""
    usual = math.lcm(multiple, _USUAL_GRID)
    far = reach(model, scale, usual)
    grid = _period(model, scale, far) if multiple == 1 else usual
    if usual % grid:
        far = reach(model, scale, grid)
    # Noise is alike all over, so it hides the seams of a model that pools the whole image.
    if far == MAX_REACH:
        return Cuts(grid, [math.inf] * far)
    return Cuts(grid, _cut_errors(model, far, grid))


def _period(model: nn.Module, scale: int, far: int) -> int:
    """The least shift of the input that only moves the output, for a model that sees `far`.

    A model with strides or windows may take any size, and still give other values off its grid.
    """
    if far > MAX_REACH // 2:  # The trials would cost more than finer cuts save.
        return _USUAL_GRID
    return next((n for n in _PERIODS if _follows_shift(model, scale, far, n)), _USUAL_GRID)


def _follows_shift(model: nn.Module, scale: int, far: int, shift: int) -> bool:
    margin = far + shift  # A window at the edge may be cut short.
    side = 2 * margin + shift + ODD_SIDE
    images = noise(side + shift)
    first, second = (
        model(placed_like(model, images[..., n : n + side, n : n + side].clone()))
        for n in (0, shift)
    )
    inside = slice(margin * scale, (side - shift - margin) * scale)
    moved = first[..., shift * scale :, shift * scale :][..., inside, inside]
    return moved.allclose(second[..., inside, inside], rtol=0, atol=1e-5)


def reach(model: nn.Module, scale: int, grid: int) -> int:
    """How many input pixels beyond a tile affect it, if its edges are multiples of `grid`.

    NaN marks all that it touches, even through a dead ReLU or a layer of zeros,
    where a gradient or a difference would show nothing.
    """
    return max(_reach_along(axis, model, scale, grid) for axis in (2, 3))


def _reach_along(axis: int, model: nn.Module, scale: int, grid: int) -> int:
    for distance in (MAX_REACH // 8, MAX_REACH // 2, MAX_REACH):
        margin = rounded_up(distance, grid)
        probe = torch.full((1, 3, 2 * margin + grid, 2 * grid), 0.5)
        probe[:, :, margin : margin + grid] = torch.nan
        output = model(placed_like(model, probe.transpose(2, axis).contiguous()))
        touched = output.transpose(2, axis).isnan().any(dim=(0, 1, 3)).nonzero() // scale
        if len(touched):
            spread = max(margin - int(touched.min()), int(touched.max()) + 1 - margin - grid)
            if spread < margin:
                return spread
    return MAX_REACH


def _cut_errors(model: nn.Module, far: int, grid: int) -> list[float]:
    """The most that cutting noise in two changes the output, at each distance up to `far`."""
    half, width = (rounded_up(side, grid) for side in (max(far + 1, 16), 32))
    draws = noise(max(2 * half, width)).round() - 0.5
    strips = [
        0.5 + contrast * draws.repeat_interleave(grain, 2).repeat_interleave(grain, 3)
        for grain, contrast in _STRIPS
    ]
    picture = torch.cat([strip[..., : 2 * half, :width] for strip in strips], 3)
    errors = []
    for axis in (2, 3):
        images = placed_like(model, picture.transpose(2, axis))
        whole, *parts = (model(x.contiguous().clone()) for x in (images, *images.chunk(2, axis)))
        change = (torch.cat(parts, axis) - whole).abs().movedim(axis, 0)
        before, after = change.reshape(2, half, -1).amax(2)
        errors += [before.flip(0), after]
    return torch.stack(errors).amax(0)[:far].tolist()


def rounded_up(length: int, grid: int) -> int:
    return -(-length // grid) * grid
