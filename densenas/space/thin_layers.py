"""The layers that take the place of one that is cut, factorised or removed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from densenas.space.changes import indices
from densenas.space.junction import Conv, Junction, Layer

Runs = Sequence[tuple[int, int]]


class Sources(nn.Module):
    """Keeps some runs of channels, each given by its start and its end."""

    def __init__(self, runs: Runs, dim: int) -> None:
        super().__init__()
        self.runs, self.dim = list(runs), dim

    def forward(self, x: Tensor) -> Tensor:
        parts = [x.narrow(self.dim, start, end - start) for start, end in self.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)

    def extra_repr(self) -> str:
        return ", ".join(f"{start}:{end}" for start, end in self.runs)


class _Fronted(nn.Module):
    """A layer that first passes its input through `front`.

    It is still the layer that writes the output, so code that folds a norm into it stays right.
    """

    def forward(self: Any, input: Tensor) -> Tensor:  # TorchScript knows no super()
        return self._conv_forward(self.front(input), self.weight, self.bias)


class ThinLinear(_Fronted, nn.Linear):
    def forward(self: Any, input: Tensor) -> Tensor:
        return nn.functional.linear(self.front(input), self.weight, self.bias)


class ThinConv1d(_Fronted, nn.Conv1d): ...


class ThinConv2d(_Fronted, nn.Conv2d): ...


class ThinConv3d(_Fronted, nn.Conv3d): ...


_PLAIN = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_THIN = (ThinLinear, ThinConv1d, ThinConv2d, ThinConv3d)


class FullAndPointwise(nn.Module):
    """A convolution that reads some channels through its kernel, and others through its centre."""

    def __init__(self, full: nn.Module, pointwise: nn.Module) -> None:
        super().__init__()
        self.full, self.pointwise = full, pointwise

    def forward(self, input: Tensor) -> Tensor:
        return self.full(input).add_(self.pointwise(input))


class Joined(nn.Module):
    """A junction without its gates."""

    def __init__(self, junction: Junction) -> None:
        super().__init__()
        self.dim, self.steps, self.layer = junction.dim, junction.steps, junction.layer
        self.layer.weight.data = junction.gated_weight().detach()
        self.training = junction.training

    def forward(self, sources: Sequence[Tensor]) -> Tensor:
        return self.layer(self.steps(torch.cat(list(sources), self.dim)))


class Constant(nn.Module):
    """What is left of a removed layer: its bias, or zero, in the shape of its output."""

    sides: list[tuple[int, int]]

    def __init__(self, layer: Layer, *, bias: bool) -> None:
        super().__init__()
        self.width, self.sides = len(layer.weight), []
        self.bias = layer.bias if bias else None
        if not isinstance(layer, nn.Linear):
            # What each side loses before the stride: the kernel's reach, less the padding.
            padding = layer._reversed_padding_repeated_twice[::-1]
            reaches = zip(layer.kernel_size, layer.dilation, strict=True)
            losses = [d * (k - 1) - sum(padding[2 * i :][:2]) for i, (k, d) in enumerate(reaches)]
            self.sides = list(zip(losses, layer.stride, strict=True))

    def forward(self, input: Tensor) -> Tensor:
        n = len(self.sides)
        sides = [input.shape[at] for at in range(-n, 0)]
        for at, (loss, stride) in enumerate(self.sides):
            if loss or stride > 1:
                sides[at] = (sides[at] - loss - 1) // stride + 1
        zeros = input.new_zeros(list(input.shape[: -n - 1]) + [self.width] + sides)  # noqa: RUF005
        if self.bias is None:
            return zeros
        return zeros + (self.bias.view([-1] + [1] * n) if n else self.bias)

    def extra_repr(self) -> str:
        return str(self.width)


def linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """With copies of these parameters. `weight` is (outputs, inputs)."""
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    copy = weight.detach().clone(memory_format=torch.contiguous_format)
    layer.weight = nn.Parameter(copy, weight.requires_grad)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
    return layer


def resized(
    layer: Layer, weight: Tensor, bias: Tensor | None, pointwise: bool = False, thin: bool = False
) -> Layer:
    """A layer with the geometry of `layer`, or of its centre tap, and these parameters."""
    geometry = _geometry(layer, [True] * (weight.ndim - 2))
    if pointwise and not isinstance(layer, nn.Linear):
        for axis, size in enumerate(layer.kernel_size, start=2):
            weight = weight.narrow(axis, size // 2, 1)
        padding = tuple(max(margin, 0) for margin in _centre_margins(layer))
        geometry = {"stride": layer.stride, "padding": padding}
        geometry |= {"padding_mode": layer.padding_mode} if any(padding) else {}
    return _layer(layer, weight, bias, thin, geometry)


def centre_window(layer: Conv) -> tuple[Any, ...] | None:
    """The index of the part of the input that the centre tap meets, if that is not all of it."""
    margins = _centre_margins(layer)
    window = [slice(-margin, margin) if margin < 0 else slice(None) for margin in margins]
    return (..., *window) if min(margins) < 0 else None


def thinned(
    layer: Layer, full: Runs, pointwise: Runs, rank: int | None, *, split: bool, fill: bool
) -> nn.Module:
    """`layer` over some of its channels, and factorised through `rank` channels.

    Without `fill` the low-rank factors are left at zero, for weights that are yet to load.
    """
    dim = -1 if isinstance(layer, nn.Linear) else 1 - layer.weight.ndim
    parts: list[nn.Module] = []
    for runs, is_pointwise in ((full, False), (pointwise, True)):
        if not runs:
            continue
        weight, bias = layer.weight.detach()[:, indices(runs)], None if parts else layer.bias
        front: list[nn.Module] = [] if weight.shape == layer.weight.shape else [Sources(runs, dim)]
        if rank is None:
            part = resized(layer, weight, bias, pointwise=is_pointwise, thin=bool(front))
        else:
            first, second = _factors(weight, rank, split, fill)
            behind = [split and dim == weight.ndim - 1 for dim in range(2, weight.ndim)]
            ahead = _geometry(layer, [not side for side in behind])
            front.append(_layer(layer, first, None, False, ahead))
            part = _layer(layer, second, bias, True, _geometry(layer, behind))
        if front:
            part.front = nn.Sequential(*front).train(layer.training)
        parts.append(part)
    return parts[0] if len(parts) == 1 else FullAndPointwise(*parts).train(layer.training)


def of_low_rank(weight: Tensor, rank: int, split: bool) -> Tensor:
    """The nearest weight that such a factorisation computes."""
    first, second = _factors(weight, rank, split, True)
    return torch.einsum("or...,rc...->oc...", second, first).contiguous()


def _factors(weight: Tensor, rank: int, split: bool, fill: bool) -> tuple[Tensor, Tensor]:
    """The weights of the first low-rank factor and of the second."""
    side = weight.shape[-1] if split else 1
    matrix = (weight.movedim(-1, 1).flatten(0, 1) if split else weight).flatten(1)
    left, right = matrix.new_zeros(len(matrix), rank), matrix.new_zeros(rank, matrix.shape[1])
    if fill:
        found = _balanced_factors(matrix, rank)
        left[:, : len(found[1])], right[: len(found[1])] = found
    ones = [1] * (weight.ndim - 2)
    first = right.view(rank, *weight.shape[1:-1], weight.shape[-1] // side)
    second = left.view(-1, side, rank).mT.reshape(-1, rank, *ones[1:], *[side] * bool(ones))
    return first, second


def _balanced_factors(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Those of the nearest matrix of that rank, equally large so that both train."""
    if len(matrix) > matrix.shape[1]:
        right, left = _balanced_factors(matrix.T, rank)
        return left.T, right.T
    wide = matrix.cpu().double()
    squares, vectors = torch.linalg.eigh(wide @ wide.T)
    roots = squares[-rank:].clamp_min(1e-12 * squares[-1] + 1e-60) ** 0.25
    left, right = vectors[:, -rank:] * roots, (vectors[:, -rank:] / roots).T @ wide
    return left.to(matrix), right.to(matrix)


def _geometry(layer: Layer, sides: Sequence[bool]) -> dict[str, Any]:
    """That of `layer` along the chosen sides, and none along the others."""
    if isinstance(layer, nn.Linear):
        return {}

    def along(values: Sequence[int], neutral: int) -> tuple[int, ...]:
        return tuple(n if chosen else neutral for n, chosen in zip(values, sides, strict=True))

    padding = layer.padding if isinstance(layer.padding, str) else along(layer.padding, 0)
    geometry = {"stride": along(layer.stride, 1), "dilation": along(layer.dilation, 1)}
    padded = {"padding": padding, "padding_mode": layer.padding_mode}
    return geometry | padded if any(padding) else geometry


def _layer(like: Layer, weight: Tensor, bias: Tensor | None, thin: bool, geometry: Any) -> Layer:
    kind: Any = (_THIN if thin else _PLAIN)[weight.ndim - 2]
    sizes = [weight.shape[1], len(weight), *([tuple(weight.shape[2:])] if weight.ndim > 2 else [])]
    new = kind(*sizes, bias=bias is not None, device="meta", **geometry)
    new.weight = nn.Parameter(weight.contiguous(), like.weight.requires_grad)
    if bias is not None:
        new.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
    return new.train(like.training)


def _centre_margins(layer: Conv) -> list[int]:
    """How far the centre tap goes past the input's edge on each axis; below 0 it stays inside."""
    if layer.padding == "same":
        return [0] * len(layer.kernel_size)
    padding: Any = [0] * len(layer.kernel_size) if layer.padding == "valid" else layer.padding
    axes = zip(padding, layer.dilation, layer.kernel_size, strict=True)
    return [pad - dilation * (size // 2) for pad, dilation, size in axes]
