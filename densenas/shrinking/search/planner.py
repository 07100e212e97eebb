"""The search under a budget: it compares a few candidates, and corrects its aim by measuring."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import NamedTuple

from densenas.graph.running import full_precision
from densenas.quality.fidelity import Fidelity
from densenas.shrinking.cost.meters import Meter
from densenas.shrinking.engine import Engine
from densenas.shrinking.search.greedy import GreedySearch
from densenas.shrinking.search.move import MOVES, MoveOptions
from densenas.shrinking.search.plan import Plan
from densenas.space.genotype import Genotype

RANK_FACTORS = (0.5, 2.5)
"""On the estimated losses of low rank, for each candidate. The other moves all drop features,
and are estimated alike. Which of the two kinds repair mends better differs between networks."""

NARROWING_MOVES = ("width", "rank")
"""They repair best, but a runtime pads thin layers, and each factor is one more call."""
CLEARLY_FASTER = 1.25
"""A smaller ratio of estimated times is within the estimate's error."""
LIKELY_FASTER, SLIGHT_DROP = 1.1, 0.2
"""Whole layers gain more than is estimated, so this ratio is worth this share of `max_drop`."""

CORRECTIONS, MOST_CORRECTIONS = 5, 12
"""Each builds and measures a network. The first follow the slope, and the rest bisect, for as long
as more than `UNUSED` of the budget would go unused."""
UNUSED = 0.1


class Choice(NamedTuple):
    """A plan whose network has been built, checked and measured."""

    plan: Plan
    genotype: Genotype
    amount: float


class _Candidate(NamedTuple):
    factors: Mapping[str, float]
    """The moves that made it, each with a factor on its estimated losses."""
    plan: Plan
    time: float


class Point(NamedTuple):
    estimate: float
    amount: float


def _secant(low: Point, high: Point, amount: float, slopes: tuple[float, float]) -> float:
    """The estimate at which to expect `amount`. The slope is bounded against a clock's noise."""
    slope = (high.amount - low.amount) / max(high.estimate - low.estimate, 1e-12)
    return low.estimate + (amount - low.amount) / min(max(slope, slopes[0]), slopes[1])


class Planner:
    def __init__(self, engine: Engine, meter: Meter, moves: Collection[str]) -> None:
        self.engine, self.meter, self.moves = engine, meter, moves
        self._factors: Mapping[str, float] | None = None
        self._settled = math.inf
        """The least aim for which `_factors` were chosen."""
        self._judged: Plan | None = None
        """The candidate that won, until it is handed on."""
        self._search: GreedySearch | None = None
        self._reached = math.inf, 0
        """The search's last aim, and how much was barred then."""

    @cached_property
    def least(self) -> Choice:
        """The smallest network. It needs no statistics."""
        return self._checked(self._smallest)

    def _smallest(self) -> Plan:
        plan, options = self.engine.dense.copy(), self._options()
        for name in self.moves:
            MOVES[name].exhaust(plan, self.meter.prices, options)
            plan.drop_unread_units(options.barred)
        return plan

    def is_impossible(self, limit: float) -> bool:
        """Quick, and builds no network for a budget that is plainly possible."""
        return self.meter.estimate(self._smallest()) > limit / 2 and self.least.amount > limit

    def within(self, limit: float) -> Choice:
        """The best choice found that measures at most `limit`, or else the smallest."""
        meter, best = self.meter, None
        aim = target = limit * (1 - meter.slack / 2)
        over, under = Point(meter.estimate(self.engine.dense), meter.dense), None
        floor = meter.estimate(self._smallest())
        for tries in range(1, MOST_CORRECTIONS + 1):
            choice = self.near(aim)
            last, last_but_one = Point(meter.estimate(choice.plan), choice.amount), over
            if last.amount > limit:
                over = last
            elif under is None or last.estimate > under.estimate:
                best, under = choice, last
            # A plan ends a little under its aim, and may end as far under the limit.
            enough = min(0.99 * last.estimate * target / aim, limit * (1 - meter.slack))
            is_stuck = last.estimate > aim and over is last  # no move was left
            if enough <= last.amount <= limit or is_stuck:
                break
            if tries >= CORRECTIONS and under and under.amount > (1 - UNUSED) * limit:
                break
            if tries >= CORRECTIONS:
                aim = ((under.estimate if under else floor) + over.estimate) / 2
            elif under:
                aim = _secant(under, over, target, (0.5, math.inf))
            else:  # each miss allows a longer step, but at most half way to the smallest network
                aim = _secant(last, last_but_one, target, (0.5**tries, 4))
                aim = max(aim, (floor + last.estimate) / 2)
        return best or self.least

    def near(self, aim: float) -> Choice:
        """The choice that is estimated at `aim`. Falling aims go on from each other."""
        # Falling aims may pass what whole layers can reach, or can reach well.
        if self._factors is None or (len(self._factors) < len(self.moves) and aim < self._settled):
            self._settled = 0.9 * aim
            self._judge_candidates(aim)
        judged, self._judged = self._judged, None
        first = [judged] if judged else []
        return self._checked(lambda: first.pop() if first else self._plan(aim))

    def forget(self) -> None:
        """The search holds every inverse covariance, which would add to a repair's memory."""
        self._search = None

    def _judge_candidates(self, aim: float) -> None:
        """Settles the moves: those that lose least, unless others make a much faster network."""
        factors = RANK_FACTORS if "rank" in self.moves and len(self.moves) > 1 else (1.0,)
        candidates = [
            self._candidate({move: factor if move == "rank" else 1.0 for move in self.moves}, aim)
            for factor in factors
        ]
        candidates += self._unnarrowed(candidates, aim)
        best = candidates[-1]  # whose search is still at hand
        if any(candidate.plan != best.plan for candidate in candidates):
            self.forget()
            best = self._best_of(candidates)
        self._factors, self._judged = best.factors, best.plan

    def _candidate(self, factors: Mapping[str, float], aim: float) -> _Candidate:
        self._factors = factors
        self.forget()
        plan, overhead = self._plan(aim), self.meter.overhead
        return _Candidate(factors, plan, overhead.time(plan) if overhead else 1)

    def _unnarrowed(self, others: list[_Candidate], aim: float) -> list[_Candidate]:
        """The plan that cuts connections instead, where thin layers waste much of the saving."""
        overhead, dense = self.meter.overhead, self.engine.dense
        factors = {move: 1.0 for move in self.moves if move not in NARROWING_MOVES}
        may_cut = "connection" in factors and any(x.can_cut for x in dense.live_layers())
        if overhead is None or not may_cut or len(factors) == len(self.moves):
            return []
        needed = max(other.time for other in others) / LIKELY_FASTER
        if overhead.time(dense) * aim / self.meter.estimate(dense) > needed:
            return []
        found = self._candidate(factors, aim)
        self.forget()
        # Its steps are coarse, and one that is faster for being smaller is no gain.
        uses_budget = (1 - UNUSED) * aim <= self.meter.estimate(found.plan) <= aim
        return [found] if uses_budget and found.time <= needed else []

    def _best_of(self, candidates: list[_Candidate]) -> _Candidate:
        """Two that differ by less than the default `max_drop` count as equally good."""
        engine = self.engine
        found = [engine.assessed(x.plan, engine.repaired(x.plan, quick=True)) for x in candidates]
        least, best = min(zip(found, candidates, strict=True), key=lambda pair: pair[0].loss)

        def is_as_good(fidelity: Fidelity, candidate: _Candidate) -> bool:
            share = (fidelity.drop - least.drop) / engine.measure.default_max_drop
            speed_up, is_whole = (
                best.time / candidate.time,
                len(candidate.factors) < len(self.moves),
            )
            return (speed_up >= CLEARLY_FASTER and share <= 1) or (
                is_whole and speed_up >= LIKELY_FASTER and share <= SLIGHT_DROP
            )

        as_good = [
            x for fidelity, x in zip(found, candidates, strict=True) if is_as_good(fidelity, x)
        ]
        return min([best, *as_good], key=lambda candidate: candidate.time)

    @full_precision()
    def _plan(self, aim: float) -> Plan:
        engine, prices = self.engine, self.meter.prices
        last_aim, barred = self._reached
        if self._search is None or aim > last_aim or barred != len(engine.checker.barred):
            self.forget()  # so that two are not in memory at once
            options, overhead = self._options(self._factors), self.meter.overhead
            self._search = GreedySearch(
                engine.dense, engine.sensitivities, prices, overhead, options
            )
        self._reached = aim, len(engine.checker.barred)
        whole, limit = prices.total(engine.dense), aim / prices.scale
        for cost in self._search.rounds(limit):
            engine.report("choose", int(100 * (whole - cost) / (whole - limit)), 100)
        engine.report("choose", 100, 100)
        return self._search.plan.copy()

    def _options(self, factors: Mapping[str, float] | None = None) -> MoveOptions:
        factors = factors or dict.fromkeys(self.moves, 1.0)
        barred, branches = self.engine.checker.barred, self.engine.original.branches
        return MoveOptions(factors, self.meter.alignment, barred, branches, self.engine.trial_loss)

    def _checked(self, planner: Callable[[], Plan]) -> Choice:
        """Plans again, without the moves at fault, until the network is right."""
        while (found := self.engine.checker.passed(plan := planner())) is None:
            pass
        return Choice(plan, found[0], self.meter.measure(plan, found[1]))
