"""What a set of paired scores shows: means, spreads, intervals, and a verdict in words."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.stats import t

CONFIDENCE = 0.95
EQUAL_COST = ("shuffled", "alpha", "narrow", "thumb", "thumb-longer")
BOTH_STAGES = ("thumb-longer", "dense-longer")
_OUTCOMES = {
    "better": "it beat",
    "worse": "it lost to",
    "unclear": "these seeds cannot tell it from",
}
CONTENDERS = {
    "searched": "the searched genotype",
    "dense": "every connection",
    "shuffled": "the same states at random",
    "alpha": "the same states, ranked by α",
    "narrow": "dense, made narrower",
    "thumb": "full from the last, else pointwise",
    "thumb-longer": "the same, for both stages' steps",
    "inherited": "searched, from repaired weights",
    "repaired": "searched, with no retraining",
    "dense-longer": "dense, for both stages' steps",
}


@dataclass(frozen=True)
class Lead:
    """By how much one network beats another that was trained with the same seeds."""

    mean: float
    interval: tuple[float, float] | None
    """Student's paired 95% interval. One seed gives none."""
    outcome: Literal["better", "worse", "unclear"]


@dataclass(frozen=True)
class Entry:
    """One network of one seed."""

    params: int
    multi_adds: int
    score: float
    sets: dict[str, float]
    """The score on the validation samples and on each test set."""


@dataclass(frozen=True)
class Contender:
    name: str
    params: int
    multi_adds: int
    scores: list[float]
    mean: float
    spread: float | None
    sets: dict[str, float]
    lead: Lead | None
    """Of the searched genotype, trained from scratch, over this one."""
    inherited_lead: Lead | None
    """Of `inherited`, over one that had as many steps in all."""


@dataclass(frozen=True)
class Comparison:
    run: str
    rule: str
    metric: str
    scored_on: list[str]
    seeds: list[int]
    contenders: list[Contender]
    skipped: dict[str, str]
    verdict: str


def contenders(
    entries: dict[str, list[Entry]], *, higher_is_better: bool, is_pretrained: bool = False
) -> list[Contender]:
    """Those that were trained for every seed. No control has a pretrained supernet's steps."""
    ours = [entry.score for entry in entries["searched"]]
    inherited = [entry.score for entry in entries.get("inherited", ())]

    def summarised(name: str, seeds: list[Entry]) -> Contender:
        scores = [entry.score for entry in seeds]
        is_its_match = inherited and name in BOTH_STAGES and not is_pretrained
        return Contender(
            name=name,
            params=round(statistics.fmean(entry.params for entry in seeds)),
            multi_adds=round(statistics.fmean(entry.multi_adds for entry in seeds)),
            scores=scores,
            mean=statistics.fmean(scores),
            spread=statistics.stdev(scores) if len(scores) > 1 else None,
            sets={
                key: statistics.fmean(entry.sets[key] for entry in seeds) for key in seeds[0].sets
            },
            lead=None if name == "searched" else lead(ours, scores, higher_is_better),
            inherited_lead=lead(inherited, scores, higher_is_better) if is_its_match else None,
        )

    return [summarised(name, seeds) for name, seeds in entries.items() if len(seeds) == len(ours)]


def lead(ours: Sequence[float], theirs: Sequence[float], higher_is_better: bool) -> Lead:
    sign = 1 if higher_is_better else -1
    differences = [sign * (a - b) for a, b in zip(ours, theirs, strict=True)]
    mean, seeds = statistics.fmean(differences), len(differences)
    if seeds < 2:
        return Lead(mean, None, "unclear")
    quantile = float(t.ppf((1 + CONFIDENCE) / 2, seeds - 1))
    margin = quantile * statistics.stdev(differences) / math.sqrt(seeds)
    low, high = mean - margin, mean + margin
    return Lead(mean, (low, high), "better" if low > 0 else "worse" if high < 0 else "unclear")


def in_words(table: Sequence[Contender]) -> str:
    """Each control is set against the searched network that had as many steps."""
    controls = [row for row in table if row.name in EQUAL_COST]
    leads = {row.name: found for row in controls if (found := row.inherited_lead or row.lead)}
    names = {key: ", ".join(n for n in leads if leads[n].outcome == key) for key in _OUTCOMES}
    if not names["worse"] and not names["unclear"]:
        return f"The search won: it beat every control of its cost ({names['better']})."
    parts = [f"{words} {names[outcome]}" for outcome, words in _OUTCOMES.items() if names[outcome]]
    opening = "did not win against every control" if names["better"] else "did not win"
    return f"The search {opening}: {'; '.join(parts)}."
