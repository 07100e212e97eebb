"""One pass forward and back gives each layer's Kronecker factors (Martens and Grosse, 2015).

A is the (features × features) covariance of its unfolded input, and G the (outputs × outputs)
second moment of the gradient at its output. The loss's curvature is taken to be their product.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError, is_out_of_memory
from densenas.graph.layer import Layer, channel_rows
from densenas.graph.recording import Recording
from densenas.graph.running import devices_of, full_precision, seeded
from densenas.graph.tape import Place
from densenas.quality.objective import Objective
from densenas.shrinking.apply.masks import Masked, Reading
from densenas.shrinking.calibration.memory import Offloaded, OffloadFile, release_free_memory
from densenas.shrinking.calibration.moments import Gram, Moments, cholesky, lowered
from densenas.shrinking.calibration.positions import (
    Quotas,
    Sample,
    drawn,
    running_sums,
)
from densenas.shrinking.search.plan import Plan

Chunk = Callable[[], Any]
OnStep = Callable[[int, int], None]

CURVATURE_DAMPING = 0.05
"""As a share of G's mean diagonal: outputs that the samples never needed still count a little."""
CHUNKS_PER_RELEASE = 8
RECORDED_BYTES = 2**28
"""For the indices, and the results of TorchScript, that replays need."""


class SampledOutput:
    """What the original wrote at some positions, with its shortcut. Held in half precision."""

    def __init__(self, sample: Sample, values: Tensor, file: OffloadFile) -> None:
        self.sample = sample
        self._scale = values.abs().amax(0).clamp_min(1e-30) if len(values) else 1.0
        self._values = file.put((values / self._scale).half())

    def values(self) -> Tensor:
        return self._values().float() * self._scale


class LayerSamples(NamedTuple):
    """What the layers are measured on, and later fitted to."""

    chunks: Sequence[Chunk]
    quotas: Quotas
    targets: dict[tuple[Layer, int, int], SampledOutput]
    """By layer, use and chunk."""
    recordings: list[Recording]
    """Of the first chunks."""
    file: OffloadFile


@dataclass(frozen=True)
class Statistics:
    """An error E of the layer's matrix adds tr(G·E·A·Eᵀ) to the loss."""

    layer: Layer
    blocks: list[tuple[Tensor, Tensor, Tensor]]
    """A, the covariance of the features, as blocks along its diagonal: indices, mean, matrix."""
    root: Offloaded
    """R with R·Rᵀ = G, the second moment of the gradient at the output. If 2-D, its diagonal."""

    def weighted(self, matrix: Tensor) -> Tensor:
        """Rᵀ · matrix."""
        root = self.root()
        return root[..., None] * matrix if root.ndim == 2 else root.mT @ matrix


@full_precision()
def measure(
    dense: Plan, samples: LayerSamples, objective: Objective, progress: OnStep
) -> dict[Layer, Statistics]:
    """Measures the original, whose plan is `dense`, and fills in the targets."""
    seed = int(torch.randint(2**31, (), device="cpu"))
    # Code that is meant only for inference may not run in the first way, or the second.
    for unfreezes, copies in product((True, False), (False, True)):
        tallies = {layer: _Tally(dense, layer, samples) for layer in dense.live_layers()}
        recordings = samples.recordings
        recordings.clear()
        try:
            with seeded(seed, *devices_of(dense.network.model)):
                for number, chunk in enumerate(samples.chunks):
                    if number % CHUNKS_PER_RELEASE == 0:
                        release_free_memory()
                    run = _Probed(dense, tallies, number, unfreezes, copies)
                    _backpropagate(run, chunk(), objective)
                    if sum(recording.nbytes for recording in recordings) <= RECORDED_BYTES:
                        recordings.append(run.recording)
                    progress(number + 1, len(samples.chunks))
            break
        except RuntimeError as error:
            if is_out_of_memory(error) or (copies and not unfreezes):
                raise
    release_free_memory()
    # Behind a weight that starts at zero, a layer with no gradient is untrained, and not unused.
    weights = (x for name, x in dense.network.model.named_parameters() if name.endswith("weight"))
    is_untrained = not all(weight.any() for weight in weights if weight.numel())
    seen = [x for x, tally in tallies.items() if tally.has_rows and (tally.matters or is_untrained)]
    return {layer: tallies.pop(layer).result() for layer in seen}


def _backpropagate(run: "_Probed", inputs: Any, objective: Objective) -> None:
    with torch.enable_grad(), seeded(run.chunk, *devices_of(run.network.model)):  # as in repair
        output = run.run(inputs)
    with torch.enable_grad():
        noise = objective.noise(output, inputs)
    if noise.requires_grad and run.probe is not None:
        torch.autograd.grad(noise, run.probe, allow_unused=True)
    for reading, shape, size in list(run.waiting.values()):
        # No gradient came, so a share of error here counts as that share at the output.
        blind = torch.randn(shape, device=size.device) / size.clamp_min(1e-15)
        run.tallies[reading.layer].add(reading, blind, run.chunk)


class _Tally:
    def __init__(self, plan: Plan, layer: Layer, samples: LayerSamples) -> None:
        self.layer, self.quotas, self.targets = layer, samples.quotas, samples.targets
        self.file = samples.file
        self.indices = self.quotas.blocks(layer, plan.features(layer))
        self.moments = [Moments(centred=layer.offset is not None) for _ in self.indices]
        self._products, self._squares = Gram(), torch.zeros(())
        self.has_rows = self.matters = False
        """Whether some sample's output depends on the layer."""

    @torch.no_grad()
    def add(self, reading: Reading, gradient: Tensor, chunk: int) -> None:
        layer = self.layer
        if not gradient.sum().isfinite():
            raise DenseNASError(f"The gradient at '{layer.name}' is not finite. Look at the data.")
        sample = drawn(reading, gradient, self.quotas.rows(layer, chunk))
        self._add_curvature(gradient)
        if chunk >= self.quotas.chunks[layer] or not len(sample.positions):
            return
        rows, self.has_rows = sample.features(reading), True
        self.matters = self.matters or bool(gradient.any())
        for indices, moments in zip(self.indices, self.moments, strict=True):
            whole = len(indices) == rows.shape[2]
            moments.add(rows if whole else rows.index_select(2, indices), sample.weights)
        written = (lowered(rows) @ lowered(layer.matrix).mT).float().transpose(0, 1).flatten(1)
        target = SampledOutput(sample, written + sample.shortcut(reading), self.file)
        self.targets[layer, reading.use, chunk] = target

    def _add_curvature(self, gradient: Tensor) -> None:
        rows = channel_rows(gradient, self.layer.dim).float()
        energies = torch.linalg.vector_norm(rows, dim=1).square()
        count = max(256, rows.shape[1] // 2)
        if len(rows) > 2 * count and energies.any():  # the same sum, from the rows that make it
            sums = running_sums(energies)
            marks = (torch.arange(count, device="cpu") + 0.5) * (sums[-1] / count)
            picked = (
                torch.searchsorted(sums, marks.to(sums)).clamp_max(len(rows) - 1).to(rows.device)
            )
            scales = (energies.sum() / count / energies[picked].clamp_min(1e-37)).sqrt()
            rows = rows[picked] * scales[:, None]
        rows = self.layer.by_group(rows)
        if rows.shape[2] > self.quotas.widest_curvature:
            self._squares = self._squares + rows.square().sum(1)
        else:
            self._products.add(rows)

    def result(self) -> Statistics:
        blocks = [(at, *one.result()) for at, one in zip(self.indices, self.moments, strict=True)]
        curvature = self._squares if self._squares.ndim else self._products.result()
        diagonal = curvature if curvature.ndim == 2 else curvature.diagonal(dim1=1, dim2=2)
        diagonal += CURVATURE_DAMPING * diagonal.mean() + 1e-20
        root = curvature.sqrt() if curvature.ndim == 2 else cholesky(curvature)
        return Statistics(self.layer, blocks, self.file.put(root))


class _Probed(Masked):
    """Hands each layer's input, and later the gradient at its output, to the layer's tally."""

    is_lowered = True

    def __init__(
        self, plan: Plan, tallies: dict[Layer, _Tally], chunk: int, unfreezes: bool, copies: bool
    ) -> None:
        """If it `unfreezes`, gradients pass the model's `no_grad` and `detach`. If it `copies` what
        the backward pass needs, the model may overwrite that, or ask for it to be computed again.
        """
        super().__init__(plan, {})
        self.tallies, self.chunk, self._unfreezes, self._copies = tallies, chunk, unfreezes, copies
        self.probe: Tensor | None = None
        self.waiting: dict[tuple[Layer, int], tuple[Reading, torch.Size, Tensor]] = {}
        """Calls whose gradient is yet to come, with their output's shape and a sample's norm."""

    def run(self, inputs: Any) -> Any:
        self.recording = Recording(inputs, next(self.network.model.parameters()).device)
        return super().run(inputs)

    def make_call(self, place: Place, func: Any, args: Any, kwargs: Any) -> Any:
        passing, given = func, args
        if self._unfreezes and place.function in ("detach", "data"):
            passing = _alias
        elif place.function in ("numpy", "array"):
            given = args[0].detach(), *args[1:]
        with ExitStack() as stack:
            if self._unfreezes:
                stack.enter_context(torch.enable_grad())
            if self._copies:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_copy, lambda x: x))
            result = super().make_call(place, passing, given, kwargs)
        self.recording.note(place, func, args, kwargs, result)
        return result

    def after(self, reading: Reading, output: Tensor) -> Tensor:
        if reading.layer not in self.tallies or not output.numel():
            return output
        if self.probe is None:
            self.probe = output.new_zeros((), requires_grad=True)
        # The hook of a view would be lost if the view were changed in place.
        if output._is_view() or not output.requires_grad or not self.waiting:
            output = output + self.probe
        shortcut = None if reading.shortcut is None else reading.shortcut.detach().clone()
        key = reading.layer, reading.use
        size = output.detach()[0].norm()
        self.waiting[key] = replace(reading, shortcut=shortcut), output.shape, size
        if output.requires_grad:
            output.register_hook(partial(self._arrived, key))
        return output

    def _arrived(self, key: tuple[Layer, int], gradient: Tensor | None) -> None:
        if gradient is not None:
            reading, *_ = self.waiting.pop(key)
            self.tallies[reading.layer].add(reading, gradient, self.chunk)


def _alias(x: Tensor) -> Tensor:
    return x.view_as(x) if x.requires_grad else x.detach()


def _copy(x: Tensor) -> Tensor:
    return x if isinstance(x, nn.Parameter) else x.detach().clone()
