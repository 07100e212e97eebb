"""The gradient of the validation loss with respect to α."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from densenas.darts.kernels import QuickSecondDerivatives, probed
from densenas.space.junction import searched_junctions
from densenas.tasks.base import Batch
from densenas.training import ranks
from densenas.training.stepper import Stepper, gradients


class AlphaGradient:
    """Every pass here runs on copies of the buffers, so running statistics do not change."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        # A gate scales its layer's weight, so a frozen layer's α must stay too.
        self._junctions = [
            junction
            for junction in searched_junctions(stepper.model).values()
            if junction.alpha is not None
            and junction.alpha.requires_grad
            and junction.layer.weight.requires_grad
        ]
        self.alphas = [junction.alpha for junction in self._junctions if junction.alpha is not None]
        self._compiled_call = stepper.compiled(self._call)

    def first_order(self, alpha_batch: Batch) -> list[Tensor]:
        constant = {name: weight.detach() for name, weight in self.stepper.weights.items()}
        with probed(self._junctions):
            loss = self._loss(self._compiled_call, constant, alpha_batch)
        return ranks.mean(gradients(loss, self.alphas))

    def second_order(
        self, weight_batch: Batch, alpha_batch: Batch, rate: float | Tensor
    ) -> list[Tensor]:
        """Through one virtual SGD step of the weights at `rate`."""
        direct, hessian = self.second_order_terms(weight_batch, alpha_batch, rate)
        return ranks.mean([d - rate * h for d, h in zip(direct, hessian, strict=True)])

    def second_order_terms(
        self, weight_batch: Batch, alpha_batch: Batch, rate: float | Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """∇α L_val(w′) and ∇²αw L_train(w) · ∇w′ L_val(w′), where w′ = w − rate · ∇w L_train(w).

        Both are this rank's part. Each gradient that feeds a later one is averaged over the ranks
        first, since the mean of the ranks' finished results would be another number.
        """
        weights, alphas = self.stepper.weights, self.alphas
        with _twice_differentiable(self.stepper.model), QuickSecondDerivatives():
            training_loss = self._loss(self._call, {}, weight_batch)
        slopes = gradients(training_loss, list(weights.values()), create_graph=True)
        steps = ranks.mean([slope.detach() for slope in slopes])
        virtual = {
            name: (weight.detach() - rate * step).requires_grad_()
            for (name, weight), step in zip(weights.items(), steps, strict=True)
        }
        validation_loss = self._loss(self._call, virtual, alpha_batch)
        found = gradients(validation_loss, [*alphas, *virtual.values()])
        direct, direction = found[: len(alphas)], ranks.mean(found[len(alphas) :])
        moving = [(s, d) for s, d in zip(slopes, direction, strict=True) if s.requires_grad]
        varying, along = [s for s, _ in moving], [d for _, d in moving]
        return direct, list(torch.autograd.grad(varying, alphas, along, materialize_grads=True))

    def _loss(self, call: Callable[..., Any], weights: dict[str, Tensor], batch: Batch) -> Tensor:
        buffers = {name: buffer.clone() for name, buffer in self.stepper.model.named_buffers()}
        return self.stepper.loss(partial(call, weights | buffers), batch)

    def _call(self, replaced: dict[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        return functional_call(self.stepper.model, replaced, args, kwargs)


@contextmanager
def _twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Fused attention and cuDNN's recurrent layers have no second derivative."""
    cudnn, was_enabled = torch.backends.cudnn, torch.backends.cudnn.enabled
    cudnn.enabled = was_enabled and not any(isinstance(m, nn.RNNBase) for m in model.modules())
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        cudnn.enabled = was_enabled
