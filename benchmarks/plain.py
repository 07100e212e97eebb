"""The baseline: a DARTS search of dense connections as one would plainly write it in PyTorch."""

import copy

import torch
from torch import Tensor, nn

from densenas import Junction


class PlainJunction(nn.Module):
    """Scale each source, concatenate, convolve."""

    def __init__(self, junction: Junction) -> None:
        super().__init__()
        self.layer, self.alpha = junction.layer, junction.alpha

    def forward(self, sources: list[Tensor]) -> Tensor:
        if self.alpha is not None:
            gates = len(sources) * self.alpha.softmax(0)
            sources = [gate * source for gate, source in zip(gates, sources, strict=True)]
        return self.layer(torch.cat(sources, 1))


class PlainSearch:
    def __init__(self, supernet: nn.Module, lr: float, alpha_lr: float) -> None:
        self.model, self.lr = copy.deepcopy(supernet), lr
        for name, module in list(self.model.named_modules()):
            if isinstance(module, Junction):
                self.model.set_submodule(name, PlainJunction(module))
        parameters = dict(self.model.named_parameters())
        self.alphas = [p for name, p in parameters.items() if name.endswith("alpha")]
        self.weights = [p for name, p in parameters.items() if not name.endswith("alpha")]
        self.optimizer = torch.optim.Adam(self.weights, lr)
        self.alpha_optimizer = torch.optim.Adam(self.alphas, alpha_lr, betas=(0.5, 0.999))

    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return nn.functional.l1_loss(self.model(batch[0]), batch[1])

    def step(self, train: tuple[Tensor, Tensor], val: tuple[Tensor, Tensor], order: int) -> None:
        self.model.zero_grad()
        if order == 1:
            self.loss(val).backward()
        else:
            self._finite_difference(train, val)
        self.alpha_optimizer.step()
        self.model.zero_grad()
        self.loss(train).backward()
        self.optimizer.step()

    def _finite_difference(self, train: tuple[Tensor, Tensor], val: tuple[Tensor, Tensor]) -> None:
        """Equation 8 of DARTS. Its two extra passes ask for α's gradients alone."""
        slopes = torch.autograd.grad(self.loss(train), self.weights)
        self._move(slopes, -self.lr)
        self.loss(val).backward()
        self._move(slopes, self.lr)
        direction = [weight.grad for weight in self.weights]
        epsilon = 0.01 / torch.cat([part.flatten() for part in direction]).norm()
        self._move(direction, epsilon)
        ahead = torch.autograd.grad(self.loss(train), self.alphas)
        self._move(direction, -2 * epsilon)
        behind = torch.autograd.grad(self.loss(train), self.alphas)
        self._move(direction, epsilon)
        for alpha, plus, minus in zip(self.alphas, ahead, behind, strict=True):
            alpha.grad -= self.lr * (plus - minus) / (2 * epsilon)

    @torch.no_grad()
    def _move(self, direction: list[Tensor], distance: float | Tensor) -> None:
        for weight, part in zip(self.weights, direction, strict=True):
            weight += distance * part
