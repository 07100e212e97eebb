"""The cheapest network that loses at most `max_drop`."""

from dataclasses import replace

from densenas.deploy.latency import CLEARLY
from densenas.shrinking.apply.original import working_copy
from densenas.shrinking.calibration.samples import CalibrationSet
from densenas.shrinking.config import Rule
from densenas.shrinking.finetune import BATCH
from densenas.shrinking.pipeline import Shrinker
from densenas.shrinking.result import Derivation
from densenas.shrinking.search.floor import HELD_OUT, QualityFloor, search_cuts

JUDGING_BATCH = 8
"""Larger batches are hardly quicker on a CPU, and take more memory."""


def within_floor(
    shrinker: Shrinker, rule: Rule, max_drop: float, steps: int
) -> tuple[Derivation, list[str]]:
    """With what to tell the user. If nothing smaller is within it, that is the original."""
    original = working_copy(shrinker.model, shrinker.device)
    samples = CalibrationSet(original, shrinker.data, rule.samples, shrinker.seed, steps * BATCH)
    samples.held_out = HELD_OUT
    fitting, choosing, confirming = samples.three_parts()
    held = [samples.on_demand(rows, JUDGING_BATCH) for rows in (choosing or fitting, confirming)]
    floor = QualityFloor(samples, held[0], held[1], shrinker.data, max_drop, rule.outputs)
    shrinker.samples = samples
    planner, doubts = shrinker.planner(rule), [""]
    best: Derivation | None = None

    def is_cheapest(found: Derivation) -> bool:
        if found.timing:
            return found.timing.speed_up > (
                best.timing.speed_up if best and best.timing else CLEARLY
            )
        return found.cost[rule.measure] < (best.cost if best else found.dense_cost)[rule.measure]

    def attempt(share: float) -> float:
        nonlocal best
        found = shrinker.near(planner, rule, share, steps=steps, judged=False)
        loss = floor.estimate(model := working_copy(found.model, shrinker.device))
        if is_cheapest(found):
            loss = floor.confirm(model) if floor.may_admit(loss) else loss
            doubts.append(floor.doubt(loss))
            best = replace(found, fidelity=loss.fidelity) if floor.admits(loss) else best
        return floor.used(loss)

    try:
        search_cuts(attempt)
    except KeyboardInterrupt:
        if best is None:
            raise
        return best, ["This is the best so far: it was interrupted."]
    if best is not None:
        return best, []
    note = f"No cheaper network could be shown to be within max_drop. {max(doubts)}"
    return shrinker.near(planner, rule, 1), [note.strip()]
