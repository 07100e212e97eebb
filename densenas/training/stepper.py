"""One step of the weights: forward, backward, the mean over ranks, and the optimisers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from densenas.errors import DenseNASError
from densenas.graph.nested import map_tensors
from densenas.graph.running import MemoryFormat, arguments, placed_like
from densenas.tasks.base import BaseTask, Batch, batch_size
from densenas.training import ranks
from densenas.training.devices import can_compile
from densenas.training.hyperparameters import TrainSettings
from densenas.training.optimizers import hidden_matrices, laid_out_like, make_optimizers
from densenas.training.replay import Replay, surely_repeats

COMPILE_FROM_STEPS = 20_000
"""On an H100, compiling repays its start-up after 12,000 to 17,000 steps."""


class Stepper:
    """Trains every parameter that requires a gradient, except `architecture_parameters`."""

    def __init__(self, model: nn.Module, task: BaseTask, settings: TrainSettings) -> None:
        self.model, self.task = model, task
        like = next(model.parameters())
        self.device, self.dtype = like.device, like.dtype
        self._layout = MemoryFormat(
            model, task.inputs(placed_like(model, next(task.batches("all", 0))))
        )
        held_out = {
            id(getattr(module, name))
            for module in model.modules()
            for name in getattr(module, "architecture_parameters", ())
        }
        self.weights = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and id(parameter) not in held_out
        }
        if not self.weights:
            raise DenseNASError("Every weight is frozen. Call model.requires_grad_() first.")
        self.optimizers = make_optimizers(settings.optimizer, list(self.weights.values()))
        cuda = self.device.type == "cuda"
        self._mixed = settings.precision == "bfloat16" or (
            settings.precision == "auto" and cuda and torch.cuda.is_bf16_supported(False)
        )
        self._decay = settings.weight_decay
        self._decaying = hidden_matrices(list(self.weights.values())) if self._decay else []
        graphs = settings.cuda_graphs
        self._replays = cuda and ranks.world_size() == 1 and bool(graphs)
        self._replays &= graphs != "auto" or surely_repeats(model, task)
        on_device = torch.zeros((), dtype=torch.float32, device=self.device)
        self.rate: float | Tensor = on_device if self._replays else 0.0
        """The weights' rate. A replay reads it from the device."""
        worth_compiling = cuda and settings.steps >= COMPILE_FROM_STEPS and can_compile()
        self._compiles = bool(worth_compiling if settings.compile == "auto" else settings.compile)
        self._forward = self.compiled(model)
        self.step = self.replayed(self._step, self.optimizers)
        """Takes a step on a batch, and returns the loss without waiting for the device."""

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        dynamic = False if self._replays else None  # a replay has one shape
        return torch.compile(function, dynamic=dynamic) if self._compiles else function

    def replayed(
        self, step: Callable[[Batch], Any], optimizers: Sequence[Optimizer]
    ) -> Callable[[Batch], Any]:
        if not self._replays:
            return step
        replay = Replay(step, optimizers)
        return lambda batch: replay(placed_like(self.model, batch))

    def set_rate(self, rate: float) -> None:
        self.rate = self.rate.fill_(rate) if isinstance(self.rate, Tensor) else rate

    def loss(self, forward: Callable[..., Any], batch: Batch) -> Tensor:
        """This rank's part of the loss: the mean over ranks is the loss of `batch`."""
        mine, factor = ranks.shard(batch, self.task.batch_axis)
        mine = placed_like(self.model, mine)
        inputs = self._layout(self.task.inputs(mine))
        args, kwargs = arguments(self.model, inputs)
        is_single = batch_size(inputs, self.task.batch_axis) == 1
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self._mixed),
            _norms_guarded(self.model) if is_single else nullcontext(),
        ):
            output = forward(*args, **kwargs)
        loss = self.task.loss(map_tensors(self._as_expected, output), mine)
        if loss.ndim:
            raise DenseNASError(f"The loss must be one number, not of shape {tuple(loss.shape)}.")
        return loss if factor == 1 else loss * factor

    def _as_expected(self, output: Tensor) -> Tensor:
        """The user's loss gets full precision and the usual layout."""
        return (output.to(self.dtype) if output.is_floating_point() else output).contiguous()

    def _step(self, batch: Batch) -> Tensor:
        weights = list(self.weights.values())
        loss = self.loss(self._forward, batch)
        *grads, mean_loss = ranks.mean([*gradients(loss, weights), loss.detach()])
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = laid_out_like(weight, grad)
        if self._decaying:
            with torch.no_grad():
                kept: Any = 1 - self.rate * self._decay
                torch._foreach_mul_([*self._decaying], kept)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = self.rate
            optimizer.step()
            optimizer.zero_grad()
        return mean_loss


@contextmanager
def _norms_guarded(model: nn.Module) -> Iterator[None]:
    """Within it, a batch norm that gets one value a channel uses its running statistics."""
    norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.training]

    def choose_mode(norm: nn.Module, args: tuple[Tensor, ...]) -> None:
        norm.training = not args or args[0].numel() > args[0].shape[1]

    with ExitStack() as undo:
        for norm in norms:
            undo.callback(setattr, norm, "training", True)
            undo.enter_context(norm.register_forward_pre_hook(choose_mode))
        yield


def gradients(loss: Tensor, of: Sequence[Tensor], *, create_graph: bool = False) -> list[Tensor]:
    """Zero for whatever the loss does not depend on."""
    return list(torch.autograd.grad(loss, of, create_graph=create_graph, materialize_grads=True))
