"""The verdict on one candidate."""

import math
from dataclasses import dataclass

from densenas.quality.recognition import MEASURES

MOST_SAMPLES = 10**6
ADVICE = "Give it a larger budget, more samples, or steps of training."
RUINED = f" It is RUINED: it has lost a tenth of its score or more. {ADVICE}"
MAY_BE_RUINED = f" It may be RUINED: that is near a tenth of its score. {ADVICE}"
UNCLEAR = " The kind of output was unclear: if it is not plain values, name it in `outputs`."


@dataclass(frozen=True)
class Fidelity:
    """What a result has lost, estimated with no labels on samples that it was not fitted to.

    >>> import densenas
    >>> print(densenas.Fidelity(0.1, None, 64, kind="upscaling", drop=0.05, low=0.04, high=0.06))
    On 64 samples held out, it loses about 0.05 dB of PSNR (0.04 to 0.06).
    """

    error: float
    """The root mean square of the difference, over the standard deviation of the original's."""
    agreement: float | None
    """The share of the original's answers, tags, boxes or nearest neighbours that stay."""
    samples: int
    """0 if there were too few to hold any out."""
    imitates: bool = True
    """False after training on a task's loss or teacher, by which it may differ and be better."""
    kind: str = "values"
    drop: float = math.nan
    """In the unit of `max_drop`: 0.01 is a point, or 1%. For upscalers it is in dB."""
    low: float = math.nan
    high: float = math.nan
    """`low` to `high` is a 90% interval, for the choice of samples."""
    loss: float = math.nan
    """Steadier than the drop, and about additive over small changes: rank candidates by it."""
    worst: str = ""
    """The column or the output that the drop is for, if there are several."""
    is_recognised: bool = True
    """False if the kind of output was unclear."""

    def __post_init__(self) -> None:
        for name in ("drop", "low", "high"):
            if math.isnan(getattr(self, name)):
                object.__setattr__(self, name, self.error)

    @property
    def ruined(self) -> bool:
        """Whether it may well have lost a tenth of its score."""
        return self.imitates and MEASURES[self.kind].is_ruined(self.drop, self.high)

    def samples_needed(self, max_drop: float) -> int:
        """About how many samples would put the whole interval on one side of `max_drop`."""
        reach = self.high - self.drop if self.drop <= max_drop else self.drop - self.low
        if not reach > 0:
            return self.samples
        ratio = reach / max(abs(max_drop - self.drop), 1e-9 * reach)
        return min(math.ceil(max(self.samples, 1) * ratio**2), MOST_SAMPLES)

    def __str__(self) -> str:
        where = f"{self.samples} sample{'s' * (self.samples > 1)} held out"
        measure = MEASURES[self.kind]
        figures = measure.describe(self.drop, self.low, self.high)
        if self.agreement is not None:
            figures += measure.agreement_clause.format(self.agreement)
        if not math.isfinite(self.drop):
            figures = "its outputs are not finite, or not of the original's shape"
        text = f"On {where if self.samples else 'the sample it was fitted to'}, {figures}"
        text += f", in {self.worst}." if self.worst else "."
        if not self.is_recognised:
            text += UNCLEAR
        if not self.imitates:
            return f"{text} It was trained on the task, so judge it by the task's metrics."
        is_doubtful = self.low < 1.5 * measure.ruinous_drop
        return text + (MAY_BE_RUINED if is_doubtful else RUINED) * self.ruined
