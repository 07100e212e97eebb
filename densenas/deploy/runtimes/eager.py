"""PyTorch itself, uncompiled."""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from densenas.deploy.folding import fold_scales
from densenas.deploy.runtimes.base import REPEATS, Probe, Runtime, Target
from densenas.graph.copying import copied
from densenas.graph.running import MemoryFormat, call, placed_like


class EagerTorch(Runtime):
    name = "torch"

    def version(self) -> str:
        return torch.__version__

    def runner(self, network: nn.Module, inputs: Any, target: Target) -> Callable[[], object]:
        network = fold_scales(copied(network).eval().to(target.device, target.precision))
        inputs = placed_like(network, inputs)
        inputs = MemoryFormat(network, inputs, modes=[False])(inputs)
        return partial(_run_and_wait, partial(call, network, inputs), target.device)

    def time_layers(self, probes: list[Probe], target: Target) -> list[float]:
        runs = (partial(_run_and_wait, _layer(probe, target), target.device) for probe in probes)
        return [min(timeit.repeat(run, number=1, repeat=1 + REPEATS)) for run in runs]


@torch.inference_mode()
def _run_and_wait(run: Callable[[], object], device: torch.device) -> object:
    output = run()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return output


def _layer(probe: Probe, target: Target) -> Callable[[], object]:
    ones = partial(torch.ones, device=target.device, dtype=target.precision)
    x, weight = ones(probe.input_shape), ones(probe.weight_shape)
    if not probe.sides:
        return partial(functional.linear, x, weight)
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    function = getattr(functional, f"conv{'_transpose' * probe.is_transposed}{len(probe.sides)}d")
    return partial(function, x, weight, None, probe.strides, probe.padding, groups=probe.groups)
