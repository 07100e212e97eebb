"""Scoring a model on a folder of images."""

from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from torch import nn

from densenas.digests import text_digest
from densenas.tasks.sr.data.cache import Cache, Progress
from densenas.tasks.sr.data.dataset import read_scorable
from densenas.tasks.sr.data.degradations import degraded_pair
from densenas.tasks.sr.data.pairs import refuse_own_reductions
from densenas.tasks.sr.data_settings import Degradation
from densenas.tasks.sr.enlarging.tiling import Enlarger
from densenas.tasks.sr.scoring.luminance_metrics import mean_scores, score
from densenas.text import listed


@dataclass(frozen=True)
class Scores:
    """Means over a set of images."""

    psnr: float
    ssim: float
    linf: float
    images: int
    per_image: dict[str, dict[str, float]]
    seen: list[str]
    """The images that the model was also trained on."""
    notes: list[str]
    """What the user should be told, `seen` included."""


class ScoringSet:
    """A folder of images, checked and decoded once, on which any number of models can be scored."""

    def __init__(
        self,
        folder: Path,
        scale: int,
        *,
        degradation: Degradation | None = None,
        cache: Path | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.folder = Path(folder)
        self.scale = scale
        self.pairs, self.notes = read_scorable(self.folder, scale, Cache(cache, progress))
        self.fingerprint = text_digest(sorted(pair.content for pair in self.pairs))
        if degradation is not None:
            if degradation.reduces:
                refuse_own_reductions(self.pairs, "A kernel")
            self.pairs = [degraded_pair(pair, degradation) for pair in self.pairs]
            self.fingerprint = text_digest([self.fingerprint, degradation])

    def score(self, model: nn.Module, trained_on: Collection[str] = ()) -> Scores:
        enlarge = Enlarger(model, self.scale, frozen=True)
        enlarge.expect(sum(pair.small.size // 3 for pair in self.pairs))
        scoring: dict[str, Future[dict[str, float]]] = {}
        with ThreadPoolExecutor(1) as pool:  # One image is scored while the next is enlarged.
            for pair in self.pairs:
                made = enlarge(pair.small)
                wait(islice(reversed(scoring.values()), 1))
                scoring[pair.name] = pool.submit(score, made, pair.large, self.scale)
        per_image = {name: scores.result() for name, scores in scoring.items()}
        known = set(trained_on)
        seen = [pair.name for pair in self.pairs if pair.digest in known]
        warning = f"The score is too high, as the model was trained on {listed(seen)}."
        return Scores(
            **mean_scores(per_image.values()),
            images=len(per_image),
            per_image=per_image,
            seen=seen,
            notes=[*self.notes, warning] if seen else [*self.notes],
        )
