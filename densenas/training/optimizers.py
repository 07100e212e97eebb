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
    for weight, moments in optimizer.state.items():
        moments |= {name: laid_out_like(weight, tensor) for name, tensor in moments.items()}


def hidden_matrices(weights: Sequence[nn.Parameter]) -> list[nn.Parameter]:
    return [weight for weight in weights if weight.ndim > 1][1:-1]


def make_optimizers(name: OptimizerName, weights: Sequence[nn.Parameter]) -> list[Optimizer]:
    """Muon takes the hidden layers' matrices. The first, the last and all vectors go to Adam."""
    hidden = hidden_matrices(weights) if name == "muon" else []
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
            by_side: dict[int, dict[torch.Size, list[Tensor]]] = defaultdict(dict)
            for weight in group["params"]:
                if weight.grad is not None and weight.numel():
                    side = min(len(weight), weight.numel() // len(weight))
                    by_side[side].setdefault(weight.shape, []).append(weight)
            for by_shape in by_side.values():
                self._update(list(by_shape.values()), group["lr"], group["momentum"])

    def _update(self, alike: list[list[Tensor]], lr: float | Tensor, momentum: float) -> None:
        """`alike` holds lists of weights of one shape, all with the same shorter side."""
        stacks = [self._directions(weights, momentum) for weights in alike]
        whitening = _inverse_roots(torch.cat([stack @ stack.mT for stack in stacks]))
        whitening = (whitening * (-STEP_NORM * lr)).split([len(stack) for stack in stacks])
        for weights, stack, whiten in zip(alike, stacks, whitening, strict=True):
            updates = whiten @ stack
            updates = updates if updates.shape[1] == len(weights[0]) else updates.mT.contiguous()
            torch._foreach_add_(weights, updates.view(-1, *weights[0].shape).unbind())

    def _directions(self, weights: list[Tensor], momentum: float) -> Tensor:
        """A stack of matrices that are at least as wide as they are high."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        averages = [self.state[weight]["momentum"] for weight in weights]
        grads = [weight.grad for weight in weights if weight.grad is not None]
        torch._foreach_lerp_(averages, grads, 1 - momentum)
        stack = torch.stack(torch._foreach_lerp(grads, averages, momentum)).flatten(2)
        return stack.mT if stack.shape[1] > stack.shape[2] else stack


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
