"""Skips the code of an attention or an MLP whose layers have all been removed."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from densenas.graph.layer import PLAIN_LAYERS
from densenas.graph.nested import map_tensors
from densenas.graph.paths import ancestors
from densenas.graph.running import call, mode
from densenas.graph.sized_calls import WrappedMethod
from densenas.graph.tape import running_modules
from densenas.space.changes import Skip
from densenas.space.thin_layers import Constant


class SkippedForward(WrappedMethod):
    """Stands in for a block's `forward`, and gives the constant that it would compute."""

    def __init__(self, block: nn.Module, skip: Skip) -> None:
        super().__init__(block, "forward")
        self.skip = skip

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        # `generate` takes the length so far from a cache, so every layer must still fill it.
        if any(type(each).__name__.endswith("Cache") for each in given):
            return self.run(*args, **kwargs)
        output = self.module.get_submodule(self.skip.constant)(_first_tensor(given))
        return output if self.skip.items is None else (output, *[None] * (self.skip.items - 1))


def _first_tensor(given: Collection[Any]) -> Tensor | None:
    return next((each for each in given if isinstance(each, Tensor)), None)


@torch.no_grad()
def skippable(model: nn.Module, inputs: Any, removed: Collection[str]) -> dict[str, Skip]:
    """The outermost blocks that, on a run, return what is left of one of the `removed` layers.

    It overwrites their biases: zeros would hide what else a block does to them.
    """
    modules: dict[str, Any] = dict(model.named_modules())
    constants = [at for at in removed if isinstance(x := modules.get(at), Constant) and not x.sides]
    for bias in (modules[at].bias for at in constants if modules[at].bias is not None):
        bias.copy_(torch.linspace(-3, 2, len(bias)))
    blocks = {
        path: [at.removeprefix(f"{path}.") for at in constants if at.startswith(f"{path}.")]
        for path in {path for at in constants for path in ancestors(at)[1:-1]}
        if not any(isinstance(each, PLAIN_LAYERS) for each in modules[path].modules())
    }
    firsts, found = dict[str, Tensor | None](), dict[str, set[Skip | None]]()

    def enter(path: str, _: nn.Module, arguments: Any) -> None:
        firsts[path] = _first_tensor([*arguments[0], *arguments[1].values()])

    def leave(path: str, block: nn.Module, output: Any) -> None:
        if path in blocks:
            found.setdefault(path, set()).add(_skip(block, blocks[path], firsts[path], output))

    if blocks:
        with mode(model, training=False), running_modules(model, enter, leave):
            call(model, map_tensors(Tensor.clone, inputs))
    skips = {path: skip for path, (skip, *others) in found.items() if skip and not others}
    return {at: skip for at, skip in skips.items() if skips.keys().isdisjoint(ancestors(at)[:-1])}


def _skip(block: nn.Module, constants: list[str], x: Tensor | None, output: Any) -> Skip | None:
    first, *rest = output if type(output) is tuple and output else [output]
    # Beside its output, an attention may return its weights: (batch, heads, length, length).
    has_more = any(each is not None and getattr(each, "ndim", 0) != 4 for each in rest)
    if x is None or has_more or not isinstance(first, Tensor):
        return None
    for name in constants:
        if first.equal(block.get_submodule(name).forward(x)):
            return Skip(constant=name, items=len(output) if type(output) is tuple else None)
    return None
