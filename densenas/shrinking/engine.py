"""Measures a network once, and then finds a plan for any budget."""

import itertools
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import nn

from densenas.graph.layer import Layer
from densenas.graph.nested import tensors
from densenas.graph.running import call, quiet_trial
from densenas.shrinking import checking
from densenas.shrinking.calibration import Calibration
from densenas.shrinking.choosing import Chooser, Leaning, smallest
from densenas.shrinking.fidelity import Judge
from densenas.shrinking.masking import Fits, Masked, unrepaired
from densenas.shrinking.measuring import Statistics, Targets, measure
from densenas.shrinking.meters import Meter
from densenas.shrinking.plan import Move, Plan
from densenas.shrinking.pricing import rough_time_prices
from densenas.shrinking.repair import repair
from densenas.shrinking.sampling import Quotas, chunk_size
from densenas.shrinking.sensitivity import Sensitivity
from densenas.shrinking.subject import Subject
from densenas.shrinking.trial_cuts import MOST_TRIALS, correct
from densenas.space.genotype import Genotype
from densenas.tasks.base import batch_size

Report = Callable[[str, int, int], None]
"""Takes a stage, a step and the number of steps."""

CORRECTIONS = 5
TRIAL_PASSES, FEWEST_TRIAL_SAMPLES, MOST_TRIAL_SAMPLES = 2, 4, 32
"""The trial cuts of all layers take about as long as this many passes over the samples."""


class Choice(NamedTuple):
    """A plan whose network has been built, checked and measured."""

    plan: Plan
    genotype: Genotype
    amount: float


class Engine:
    def __init__(self, subject: Subject, calibration: Calibration, report: Report) -> None:
        self.subject, self.network, self.report = subject, subject.network, report
        self.calibration, self.dense = calibration, Plan.dense(subject.network)
        self.chunk_size = chunk_size(self.network, batch_size(subject.inputs))
        self.fitted, held = calibration.chunks(self.chunk_size)
        self._chunks = [partial(calibration.placed, chunk) for chunk in self.fitted]
        self.quotas = Quotas(
            self.network, [_size(own) / _size(subject.inputs) for own in self.fitted]
        )
        self.judge = Judge(
            self.runner(self.network.model), held or self.fitted, sum(map(batch_size, held))
        )
        self.time = rough_time_prices(self.network)
        self.barred: dict[checking.Suspect, str] = {}
        """What was found to break the model, and how."""
        self._targets: Targets = {}
        self._trials = checking.trial_inputs(self.network, calibration, subject.inputs)

    def runner(self, model: nn.Module) -> Callable[[Any], Any]:
        return lambda batch: call(model, self.calibration.placed(batch, model))

    def smallest(self, meter: Meter, moves: Collection[Move]) -> Choice:
        """It needs no statistics, so an impossible budget is refused at once."""
        return self._checked(
            lambda: smallest(self.dense, meter.prices, self._leaning(meter, moves)), meter
        )

    def could_be_impossible(self, meter: Meter, limit: float, moves: Collection[Move]) -> bool:
        least = smallest(self.dense, meter.prices, self._leaning(meter, moves))
        return meter.estimate(least) > 0.7 * limit

    def within(self, meter: Meter, limit: float, moves: Collection[Move]) -> Choice | None:
        """The best plan found that measures at most `limit`."""
        leaning = self._leaning(meter, moves)
        aim, best = limit * (1 - meter.slack / 2), None
        for _ in range(CORRECTIONS):
            choice = self._checked(lambda aim=aim: self.choose(meter, aim, leaning), meter)  # type: ignore[misc]
            estimate = meter.estimate(choice.plan)
            if choice.amount <= limit and (best is None or choice.amount > best.amount):
                best = choice
            is_too_large = choice.amount > limit
            was_overestimated = choice.amount < min(estimate * 0.99, limit * (1 - meter.slack))
            if (
                not (is_too_large or was_overestimated)
                or estimate > aim + 0.5 * (choice.amount - aim) > aim
            ):
                break
            whole = meter.estimate(self.dense)
            slope = min(max((meter.dense - choice.amount) / max(whole - estimate, 1e-12), 0.25), 4)
            aim = estimate + (limit * (1 - meter.slack / 2) - choice.amount) / slope
        return best

    def choose(self, meter: Meter, aim: float, leaning: Leaning) -> Plan:
        chooser = Chooser(self.dense, self.sensitivities, meter.prices, self.time, leaning)
        whole, limit = meter.prices.total(self.dense), aim / meter.prices.scale
        chooser.reach(
            limit,
            lambda cost: self.report("choose", int(100 * (whole - cost) / (whole - limit)), 100),
        )
        self.report("choose", 100, 100)
        return chooser.plan

    def repaired(self, plan: Plan, chunks: int | None = None, quick: bool = False) -> Fits:
        progress = partial(self.report, "repair")
        statistics = self.statistics
        return repair(
            plan,
            self._chunks[:chunks],
            self.quotas,
            self._targets,
            statistics,
            progress,
            quick=quick,
        )

    def judged(self, plan: Plan, fits: Fits) -> Any:
        return self.judge(self._masked(plan, fits))

    @cached_property
    def statistics(self) -> dict[Layer, Statistics]:
        progress = partial(self.report, "measure")
        return measure(
            self.dense, {}, self._chunks, self.quotas, self.judge.yardstick, self._targets, progress
        )

    @cached_property
    def sensitivities(self) -> dict[Layer, Sensitivity]:
        found = {layer: Sensitivity(layer, own) for layer, own in self.statistics.items()}
        count = round(TRIAL_PASSES * self.calibration.count / max(min(len(found), MOST_TRIALS), 1))
        batches = self.calibration.divided(self.judge.batches, max(count, FEWEST_TRIAL_SAMPLES))
        sizes = itertools.accumulate(map(batch_size, batches))
        batches = batches[: 1 + sum(size < min(count, MOST_TRIAL_SAMPLES) for size in sizes)]
        judge = Judge(self.runner(self.network.model), batches, 0, self.judge.yardstick)
        correct(found, lambda fits: judge(self._masked(self.dense, fits))[0], partial(self.report, "probe"))
        return found

    def _masked(self, plan: Plan, fits: Fits) -> Callable[[Any], Any]:
        return lambda batch: Masked(plan, fits).run(self.calibration.placed(batch))

    def _leaning(self, meter: Meter, moves: Collection[Move]) -> Leaning:
        return Leaning(
            dict.fromkeys(moves, 1.0), meter.alignment, self.barred, self.subject.branches
        )

    def _checked(self, planner: Callable[[], Plan], meter: Meter) -> Choice:
        """Plans again, without the moves at fault, until the network is right."""
        while True:
            plan = planner()
            try:
                genotype, network = self._tried(plan)
            except Exception:
                found = checking.faults(plan, self._problem)
                if not found.keys() - self.barred.keys():
                    raise
                self.barred |= found
            else:
                return Choice(plan, genotype, meter.measure(network))

    def _tried(self, plan: Plan) -> tuple[Genotype, nn.Module]:
        with quiet_trial():
            genotype, fits = self.subject.genotype(plan), unrepaired(plan)
            network = self.subject.built(plan, genotype, fits, working=True)
            checking.check(network, plan, fits, self._trials)
        return genotype, network

    def _problem(self, plan: Plan) -> str | None:
        try:
            self._tried(plan)
        except checking.Mismatch as error:
            return str(error)
        except Exception as error:  # the model's own code may raise anything
            return (
                f"the model raises {type(error).__name__}: {str(error).partition(chr(10))[0]:.120}"
            )
        return None


def _size(inputs: Any) -> int:
    return sum(x.numel() for x in tensors(inputs).values())
