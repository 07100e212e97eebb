"""The search under a budget: it compares two candidates, and corrects its aim by measuring."""

import math
from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

from densenas.graph.running import full_precision
from densenas.shrinking.cost.meters import Meter
from densenas.shrinking.engine import Engine
from densenas.shrinking.search.greedy import GreedySearch
from densenas.shrinking.search.move import MOVES, MoveOptions
from densenas.shrinking.search.plan import Plan
from densenas.space.genotype import Genotype

RANK_FACTORS = (0.5, 2.5)
"""On the estimated losses of low rank, for each candidate. The other moves all drop features,
and are estimated alike. Which of the two kinds repair mends better differs between networks."""

CORRECTIONS, MOST_CORRECTIONS = 5, 12
"""Each builds and measures a network. The first follow the slope, and the rest bisect, for as long
as more than `UNUSED` of the budget would go unused."""
UNUSED = 0.1


class Choice(NamedTuple):
    """A plan whose network has been built, checked and measured."""

    plan: Plan
    genotype: Genotype
    amount: float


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
        self._rank_factor: float | None = None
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
        plan, options = self.engine.dense.copy(), self._options(1)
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
        if self._rank_factor is None:
            self._judge_candidates(aim)
        judged, self._judged = self._judged, None
        first = [judged] if judged else []
        return self._checked(lambda: first.pop() if first else self._plan(aim))

    def forget(self) -> None:
        """The search holds every inverse covariance, which would add to a repair's memory."""
        self._search = None

    def _judge_candidates(self, aim: float) -> None:
        factors = RANK_FACTORS if "rank" in self.moves and len(self.moves) > 1 else (1.0,)
        plans = []
        for factor in factors:
            self._rank_factor, self._search = factor, None
            plans.append(self._plan(aim))
        if any(plan != plans[0] for plan in plans):
            self.forget()
            engine = self.engine
            losses = [engine.loss(plan, engine.repaired(plan, quick=True)) for plan in plans]
            best = losses.index(min(losses))
            self._rank_factor, self._judged = factors[best], plans[best]

    @full_precision()
    def _plan(self, aim: float) -> Plan:
        engine, prices = self.engine, self.meter.prices
        last_aim, barred = self._reached
        if self._search is None or aim > last_aim or barred != len(engine.checker.barred):
            self._search = None  # so that two are not in memory at once
            options, overhead = self._options(self._rank_factor or 1), self.meter.overhead
            self._search = GreedySearch(
                engine.dense, engine.sensitivities, prices, overhead, options
            )
        self._reached = aim, len(engine.checker.barred)
        whole, limit = prices.total(engine.dense), aim / prices.scale
        for cost in self._search.rounds(limit):
            engine.report("choose", int(100 * (whole - cost) / (whole - limit)), 100)
        engine.report("choose", 100, 100)
        return self._search.plan.copy()

    def _options(self, rank_factor: float) -> MoveOptions:
        factors = {move: rank_factor if move == "rank" else 1.0 for move in self.moves}
        barred, branches = self.engine.checker.barred, self.engine.original.branches
        return MoveOptions(factors, self.meter.alignment, barred, branches, self.engine.trial_loss)

    def _checked(self, planner: Callable[[], Plan]) -> Choice:
        """Plans again, without the moves at fault, until the network is right."""
        while (found := self.engine.checker.passed(plan := planner())) is None:
            pass
        return Choice(plan, found[0], self.meter.measure(plan, found[1]))
