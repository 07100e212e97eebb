"""Super-resolution as a task for the engine."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.tasks.base import BaseTask, Batch, Part
from densenas.tasks.sr.data.cache import Cache, Progress
from densenas.tasks.sr.data.dataset import Dataset
from densenas.tasks.sr.data.dead_leaves import dead_leaves
from densenas.tasks.sr.data.degradations import degraded_pair
from densenas.tasks.sr.data.pairs import Pair, refuse_own_reductions
from densenas.tasks.sr.data.patches import Crops, Patches, cut_ahead
from densenas.tasks.sr.data.zooms import with_zooms
from densenas.tasks.sr.data_settings import DataSettings, LossSettings
from densenas.tasks.sr.enlarging.tiling import Enlarger
from densenas.tasks.sr.scoring.luminance_metrics import mean_scores, score, smallest_side
from densenas.text import counted

# Validation is frequent, so it scores central crops. Sizes are those of the model's output.
_VALIDATION_PIXELS = 400_000
_LARGEST_CROP = 288
_MOST_VALIDATED = 100


def example_720p(scale: int) -> tuple[Tensor]:
    """The input that makes a 720p picture, at which the literature counts MACs."""
    return (torch.empty(1, 3, 720 // scale, 1280 // scale, device="meta"),)


def _luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


class SuperResolution(BaseTask):
    """Learns to undo a reduction by `scale`, on your images or on embedded photographs.

    >>> task = SuperResolution(scale=2)
    >>> task.describe()
    '9 training and 2 validation images'
    >>> small, large = next(task.batches("all", seed=0))
    >>> tuple(small.shape), tuple(large.shape)
    ((8, 3, 24, 24), (8, 3, 48, 48))
    """

    metric = "psnr"
    higher_is_better = True
    replayable = True

    def __init__(
        self,
        scale: int = 2,
        data: DataSettings | None = None,
        loss: LossSettings | None = None,
        *,
        progress: Progress | None = None,
    ) -> None:
        if not 2 <= scale <= 8:
            raise DenseNASError(f"The scale must be from 2 to 8, not {scale}.")
        self.scale = scale
        self.data = data = data or DataSettings()
        loss = loss or LossSettings()
        self.beta, self.fourier, self.chroma = loss.beta, loss.fourier, loss.chroma
        side = data.patch if data.patch_of == "small" else max(data.patch // scale, 1)
        reduction, cache = self._reduction(), Cache(data.cache, progress)
        self._images = images = Dataset(data, reduction, side, cache)
        if data.zooms or data.reduces:
            setting = "data.zooms" if data.zooms else "data.kernels"
            refuse_own_reductions(images.weights + images.alpha, setting)
        if data.reduces:  # Validation images may be another set.
            refuse_own_reductions(images.validation, "data.kernels")
        leaves = dead_leaves(side * reduction) if data.generated else []
        generated = cache.pairs(leaves[0].stamp(), leaves, reduction) if leaves else []
        weights, alpha = (
            with_zooms(part, data.zooms, reduction, side, cache)
            for part in (images.weights, images.alpha)
        )
        varied = generated, data.generated, data.recolour, data, data.candidates
        self._patches = {
            "weights": Patches(weights, reduction, side, *varied),
            "alpha": Patches(alpha, reduction, side, degradation=data),
            "all": Patches(weights + alpha, reduction, side, *varied),
        }
        self.validation = [degraded_pair(p, data) for p in images.validation[:_MOST_VALIDATED]]
        self._crops = [self._centre(pair) for pair in self.validation]
        self.trained_on = sorted({pair.digest for pair in images.weights + images.alpha})
        self.validated_on = {pair.digest: pair.name for pair in images.validation}
        self.notes = images.notes
        if len(images.validation) > _MOST_VALIDATED:
            images.notes.append(
                f"Validating on {_MOST_VALIDATED} of {len(images.validation)} images."
            )

    def batches(self, part: Part, seed: int, start: int = 0) -> Iterator[Batch]:
        return (self._cut(part, seed, number).finished() for number in count(start))

    def batches_for(
        self, device: torch.device, part: Part, seed: int, start: int = 0
    ) -> Iterator[Batch]:
        if type(self).batches is not SuperResolution.batches:
            return self.batches(part, seed, start)
        place = device if device.type == "cuda" else torch.device("cpu")
        # Only trainings come here. In calibration, dithering would outweigh all the photographs.
        cut = partial(self._cut, part, seed, dithered=self.data.dithered * (part != "alpha"))
        return (crops.finished(place) for crops in cut_ahead(cut, start))

    def inputs(self, batch: Batch) -> tuple[Tensor]:
        return (batch[0],)

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        target = batch[1]
        if output.shape != target.shape:
            raise DenseNASError(
                f"The model makes {tuple(output.shape)} of {tuple(batch[0].shape)},"
                f" but ×{self.scale} is {tuple(target.shape)}. Check the model and the scale."
            )
        error = output - target
        if len(batch) > 2:
            # No reduction makes dithering, so its true luma is unknown. A guess would cost 0.1 dB.
            error = error - _luma(error) * batch[2].view(-1, 1, 1, 1)
        if self.chroma != 1:
            error = torch.lerp(_luma(error), error, self.chroma)
        sizes = error.abs()
        loss = sizes.mean()
        if self.beta:
            loss = (1 - self.beta) * loss + self.beta * sizes.amax(dim=(1, 2, 3)).mean()
        if self.fourier:
            spectrum = torch.view_as_real(torch.fft.rfft2(error.float(), norm="ortho"))
            loss = loss + self.fourier * spectrum.abs().mean()
        return loss

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        enlarge = Enlarger(model, self.scale)
        return mean_scores([score(enlarge(low), high, self.scale) for low, high in self._crops])

    def example(self) -> tuple[Tensor]:
        return example_720p(self.scale)

    def fingerprint(self) -> str:
        return self._images.fingerprint

    def describe(self) -> str:
        held = counted(len(self.validated_on), "validation image")
        return f"{len(self.trained_on)} training and {held}"

    def _cut(self, part: Part, seed: int, number: int, dithered: float = 0) -> Crops:
        random = np.random.default_rng([get_args(Part).index(part), number, seed % 2**64])
        return self._patches[part].cut(self.data.batch, random, dithered)

    def _reduction(self) -> int:
        """How many times smaller than the images the model's inputs are."""
        return self.scale

    def _centre(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        share = _VALIDATION_PIXELS // min(len(self._images.validation), _MOST_VALIDATED)
        side = max(min(math.isqrt(share), _LARGEST_CROP), smallest_side(self.scale)) // self.scale
        top, left = (max(length - side, 0) // 2 for length in pair.small.shape[:2])
        k = self._reduction()
        return (
            pair.small[top : top + side, left : left + side],
            pair.large[top * k : (top + side) * k, left * k : (left + side) * k],
        )
