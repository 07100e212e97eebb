"""Checking a trained upscaler against bicubic, and finding the values that it was trained on."""

import math

from torch import nn

from densenas.errors import DenseNASError, Diverged
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.data import embedded
from densenas.tasks.sr.enlarging.tiling import Enlarger
from densenas.tasks.sr.scoring.luminance_metrics import score
from densenas.tasks.value_range import UNIT, InRange, ValueRange

USUAL_RANGES: tuple[ValueRange, ...] = (UNIT, (0.0, 255.0), (-1.0, 1.0))
TOLERATED_DB = 3.0
"""Upscalers that invent texture or remove noise score this far under bicubic on clean input."""
_SIDE = 48


def fitting_range(
    network: nn.Module, scale: int, asked: ValueRange | None, *, is_teacher: bool
) -> tuple[ValueRange, str]:
    """`asked`, or the usual range in which `network` does best, and what to tell the user."""
    pair = embedded.TRAINING[0].read(scale)
    start, end = 60 // scale, 60 // scale + _SIDE  # from the astronaut's face down
    small = pair.small[start:end, 160 // scale :][:, :_SIDE]
    large = pair.large[start * scale : end * scale, 160 // scale * scale :][:, : _SIDE * scale]

    def psnr(model: nn.Module) -> float:
        try:
            return score(Enlarger(model, scale)(small), large, scale)["psnr"]
        except Diverged:
            return -math.inf

    bicubic = psnr(Bicubic(scale))
    leads = {
        bounds: psnr(InRange(network, *bounds)) - bicubic
        for bounds in ([asked] if asked else USUAL_RANGES)
    }
    # A network without biases does alike in every range, and then the first one stays.
    best = next(bounds for bounds in leads if leads[bounds] >= max(leads.values()) - 0.1)
    lead, who = leads[best], "teacher" if is_teacher else "trained network"
    verdict = f"{abs(lead):.1f} dB {'over' if lead >= 0 else 'under'} bicubic on a test photograph"
    if asked or lead >= -TOLERATED_DB:
        return best, f"The {who}, in the range {best[0]:g}..{best[1]:g}, is {verdict}."
    if not is_teacher:
        return UNIT, f"The {who} is {verdict}, at best."
    raise DenseNASError(
        f"In 0..1, 0..255 and -1..1 the teacher is at best {verdict}. Check --weights.\n"
        "If they are right, give the values that it takes, as in --set 'range=[0, 1]'."
    )
