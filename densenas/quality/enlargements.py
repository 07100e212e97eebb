"""An enlarged picture. The drop is in dB of PSNR on luma, averaged over the pictures.

A change of mean square e costs 10·log10(1 + e / m), where m is the original's own error. The true
large picture is not known, so m is measured one scale down: the original enlarges a reduced copy
of the input, and is compared with the input.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from densenas.graph.nested import TreePath
from densenas.quality.measure import KEPT_VALUES, Measure, Observation, Positions, Rerun
from densenas.quality.outputs import Outputs

LUMA = (0.299, 0.587, 0.114)
COLOUR_SHARE = 0.25
"""Of the loss, for the plain error of all the channels. PSNR on luma does not see a tint."""
FINER_ERROR = 0.7
"""Over the root of the scale: the true error as a share of that one scale down, where detail is
denser. Set by the PSNR that rounded weights cost at ×2 and ×4."""
PICTURE_PIXELS = 128**2
"""A smaller input is a patch. A flat one has next to no error of its own, which a whole picture
never has, so its error is drawn towards the mean of all the samples."""
SMOOTHER_PICTURES = 0.5
"""Of the drop, added to its interval. The same change costs a smooth picture more: an int8 IMDN
that is estimated at 0.086 dB on DIV2K loses 0.083 there, and 0.18 on T91."""
LEAST_ERROR = 1 / 12 / 255**2
"""That of rounding to 8 bits, for values from 0 to 1."""


@dataclass(frozen=True)
class _Picture:
    positions: Positions
    pixels: Tensor
    original_error: Tensor | None = None
    """Each sample's, as a mean square."""
    sample_weight: float = 0.0


class Enlargements(Measure[_Picture]):
    name, default_max_drop, ruinous_drop = "upscaling", 0.1, 1.0

    def __init__(self, path: TreePath, seen: Sequence[Observation]) -> None:
        super().__init__(path, seen)
        pixels = torch.cat([self.reference(batch, True).pixels.flatten() for batch in seen])
        self.spread = float(pixels.std(correction=0)) or 1.0
        inputs = (small_picture(batch, path) for batch in seen)
        peak = max(float(x.max()) for x in inputs if x is not None)
        self.least_error = LEAST_ERROR * (255 if peak > 16 else 1) ** 2

    def reference(self, original: Observation, compact: bool) -> _Picture:
        x = original.outputs[self.path]
        positions = Positions.of(x, 1, {}, KEPT_VALUES // x.shape[1] if compact else None)
        return _Picture(positions, positions(x))

    def kept(self, original: Observation, run: Rerun) -> _Picture:
        reference = self.reference(original, compact=True)
        small = small_picture(original, self.path)
        assert small is not None
        (height, width), large = small.shape[2:], original.outputs[self.path]
        scale = large.shape[3] / width
        size = [max(1, int(side // scale)) for side in (height, width)]
        truth = small[..., : round(size[0] * scale), : round(size[1] * scale)].float()
        reduced = interpolate(truth, size, mode="bicubic", antialias=True)
        # Mirrored up to the input's size, which may be the only one that the model takes.
        reduced = reduced[:, :, _mirrored(size[0], height)][..., _mirrored(size[1], width)]
        made = run(small, reduced.to(small))[self.path][..., : truth.shape[2], : truth.shape[3]]
        errors = _luma((made.float() - truth.to(made.device)).movedim(1, -1)).square().mean((1, 2))
        error = FINER_ERROR / scale**0.5 * errors
        weight = 0.9 * min(1, height * width / PICTURE_PIXELS) ** 0.25
        return replace(reference, original_error=error, sample_weight=weight)

    def residuals(self, outputs: Outputs, reference: _Picture) -> list[Tensor]:
        errors = reference.positions(outputs[self.path]) - reference.pixels
        errors = errors * (reference.positions.weights[..., None].sqrt() / self.spread)
        colours = errors * (COLOUR_SHARE / errors.shape[2]) ** 0.5
        return [_luma(errors) * (1 - COLOUR_SHARE) ** 0.5, colours]

    def statistics(self, outputs: Outputs, reference: _Picture) -> Tensor:
        """The change's mean square, the original's own error, and how far to trust that."""
        assert reference.original_error is not None
        errors = _luma(reference.positions(outputs[self.path]) - reference.pixels).square().mean(1)
        weights = errors * 0 + reference.sample_weight
        return torch.stack([errors, reference.original_error, weights], dim=1)

    def pooled(self, statistics: Tensor) -> Tensor:
        changes, errors, sample_weight = statistics.T
        errors = errors.mean().lerp(errors, sample_weight).clamp_min(self.least_error)
        return 10 * (1 + changes / errors).log10()[:, None]

    def unseen(self, statistics: Tensor) -> float:
        return SMOOTHER_PICTURES * float(self.pooled(statistics).mean())

    def drop(self, means: Tensor) -> Tensor:
        return means[..., 0]

    @classmethod
    def describe(cls, drop: float, low: float, high: float) -> str:
        return f"it loses about {drop:.2f} dB of PSNR ({low:.2f} to {high:.2f})"


def small_picture(seen: Observation, path: TreePath) -> Tensor | None:
    """The input that has the output's channels, and its proportions at a smaller size."""
    large = seen.outputs[path]
    for x in seen.inputs.values():
        if x.ndim == large.ndim == 4 and x.shape[:2] == large.shape[:2] and x.is_floating_point():
            down, across = (large.shape[axis] / x.shape[axis] for axis in (2, 3))
            if across > 1.1 and abs(down / across - 1) < 0.05:
                return x
    return None


def is_enlargement(seen: Observation, path: TreePath) -> bool:
    """Whether the output, reduced again, is much like the input."""
    if (small := small_picture(seen, path)) is None:
        return False
    small = small.float()
    again = interpolate(seen.outputs[path].float().to(small), small.shape[2:], mode="area")
    return bool((again - small).square().mean() < 0.5 * small.var(correction=0))


def _luma(pixels: Tensor) -> Tensor:
    """Of the last axis."""
    return pixels @ pixels.new_tensor(LUMA) if pixels.shape[-1] == 3 else pixels.mean(-1)


def _mirrored(size: int, length: int) -> Tensor:
    phase = torch.arange(length) % (2 * size)
    return torch.minimum(phase, 2 * size - 1 - phase)
