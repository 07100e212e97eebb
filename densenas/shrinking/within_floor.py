"""The cheapest network that loses at most `max_drop`."""

from dataclasses import replace

from densenas.shrinking.apply.original import working_copy
from densenas.shrinking.calibration.samples import CalibrationSet
from densenas.shrinking.config import Rule
from densenas.shrinking.finetune import BATCH
from densenas.shrinking.pipeline import Shrinker
from densenas.shrinking.result import Derivation
from densenas.shrinking.search.floor import HELD_OUT, QualityFloor, search_cuts

JUDGING_BATCH = 8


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

    def cost(found: Derivation) -> float:
        return found.timing.seconds if found.timing else found.cost[rule.measure]

    def attempt(share: float) -> float:
        nonlocal best
        found = shrinker.near(planner, rule, share, steps=steps, judged=False)
        loss = floor.estimate(model := working_copy(found.model, shrinker.device))
        if best is None or cost(found) <= cost(best):
            loss = floor.confirm(model) if floor.may_admit(loss) else loss
            doubts.append(floor.doubt(loss))
            best = replace(found, fidelity=loss.fidelity) if floor.admits(loss) else best
        return floor.used(loss)

    search_cuts(attempt)
    if best is not None:
        return best, []
    note = f"No smaller network could be shown to be within max_drop. {max(doubts)}"
    return shrinker.near(planner, rule, 1), [note.strip()]
