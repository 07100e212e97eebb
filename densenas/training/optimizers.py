"""The weights' optimisers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

OptimizerName = Literal["adam", "muon"]

STEP_NORM = 3.5
"""Makes Muon's step as large as Adam's at a fan-in of 300, so that both can share one rate."""


def adam(parameters: Sequence[nn.Parameter], **options: Any) -> Adam:
    return Adam(parameters, fused=parameters[0].device.type != "mps", **options)


def laid_out_like(weight: Tensor, tensor: Tensor) -> Tensor:
    """Fused Adam walks a weight, its gradient and its moments in memory order."""
    same = tensor.shape != weight.shape or tensor.stride() == weight.stride()
    return tensor if same else torch.empty_like(weight).copy_(tensor)


def restore(optimizer: Optimizer, state: dict[int, Any]) -> None:
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    for weight, own in optimizer.state.items():
        own |= {name: laid_out_like(weight, tensor) for name, tensor in own.items()}


def make_optimizers(name: OptimizerName, weights: Sequence[nn.Parameter]) -> list[Optimizer]:
    """Muon takes the hidden layers' matrices. The first, the last and all vectors go to Adam."""
    hidden = [weight for weight in weights if weight.ndim > 1][1:-1] if name == "muon" else []
    rest = [weight for weight in weights if not any(weight is other for other in hidden)]
    return [adam(rest), Muon(hidden)] if hidden else [adam(rest)]


class Muon(Optimizer):
    """Nesterov momentum, orthogonalised for each layer (Jordan et al., 2024).

    Unlike `torch.optim.Muon` it takes kernels, keeps the weights' precision, and orthogonalises
    layers in batches: densenas's are so small that the time goes into the calls.

    Every layer's update has the same spectral norm. The usual factor of √fan-in would give a
    thinned layer far smaller steps than a dense one, and leave it undertrained. The momentum is
    below the usual 0.95, at which ReLUs die in networks that have no normalisation.
    """

    def __init__(self, params: Iterable[Tensor], lr: float = 1e-3, momentum: float = 0.85) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_side: dict[int, list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_side[min(len(weight), weight[0].numel())].append(weight)
            for weights in by_side.values():
                self._update(weights, group["lr"], group["momentum"])

    def _update(self, weights: list[Tensor], lr: float, momentum: float) -> None:
        matrices = []
        for weight in weights:
            assert weight.grad is not None
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            average = state["momentum"].lerp_(weight.grad, 1 - momentum)
            matrix = weight.grad.lerp(average, momentum).flatten(1)
            matrices.append(matrix.T if len(matrix) > matrix.shape[1] else matrix)
        whitening = _inverse_roots(torch.stack([matrix @ matrix.T for matrix in matrices]))
        for weight, matrix, whiten in zip(weights, matrices, whitening, strict=True):
            update = whiten @ matrix
            update = update if len(update) == len(weight) else update.T
            weight.add_(update.reshape(weight.shape), alpha=-lr * STEP_NORM)


def _inverse_roots(grams: Tensor) -> Tensor:
    """For each M·Mᵀ, the Q for which Q·M is five Newton-Schulz steps from M."""
    squared_norm = grams.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1) + 1e-30
    grams = grams / squared_norm
    identity = torch.eye(grams.shape[1], dtype=grams.dtype, device=grams.device)
    total = identity * squared_norm.rsqrt()
    for _ in range(5):
        step = torch.baddbmm(3.4445 * identity - 4.7750 * grams, grams, grams, alpha=2.0315)
        total, grams = step @ total, step @ grams @ step
    return total
