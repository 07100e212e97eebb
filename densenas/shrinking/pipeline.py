"""From a trained network to a smaller one, by a budget, a threshold or a given genotype."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from densenas.darts.threshold import threshold_states
from densenas.deploy.latency import Stopwatch, Timing
from densenas.errors import DenseNASError
from densenas.graph.copying import copied, require_rebuildable
from densenas.graph.cost import Cost, count
from densenas.graph.running import seeded
from densenas.shrinking.apply.masks import unrepaired
from densenas.shrinking.apply.original import Original, Supernet, working_copy
from densenas.shrinking.calibration.samples import CalibrationSet, Data, model_inputs
from densenas.shrinking.config import Rule
from densenas.shrinking.cost.meters import Count, Latency, Meter
from densenas.shrinking.engine import Engine
from densenas.shrinking.finetune import Imitation, recover
from densenas.shrinking.result import Derivation
from densenas.shrinking.search.planner import Choice, Planner
from densenas.shrinking.summary import pinned, pinned_text, summaries
from densenas.space.derived import extract, genotype_of, mark
from densenas.space.genotype import Genotype
from densenas.space.junction import searched_junctions
from densenas.space.wiring import Wiring
from densenas.tasks.base import BaseTask
from densenas.tasks.distillation import Distillation
from densenas.training.devices import pick_device
from densenas.training.progress import Callback, Progress

FRONT_POINTS, SMALLEST_FRONT_SHARE = 10, 0.1


class Shrinker:
    """Derives any number of networks from one model, and measures it only once.

    A supernet gives graph modules of plain layers, unless `keep_class`. Any other model gives
    copies of its own class.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        seed: int = 0,
        device: str | torch.device = "auto",
        callbacks: Sequence[Callback] = (),
        *,
        keep_class: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise DenseNASError(
                f"Give a torch.nn.Module with parameters, not this {type(model).__name__}."
            )
        require_rebuildable(model := getattr(model, "_orig_mod", model))  # under torch.compile
        self.model, self.data, self.seed = model, data, seed
        self.device, self.callbacks = pick_device(device), callbacks
        self.wiring = Wiring(model) if searched_junctions(model) and not keep_class else None
        self._engines: dict[tuple[Any, ...], Engine] = {}
        self._meters: dict[tuple[Any, ...], Meter] = {}
        self._scales: dict[Engine, float] = {}

    @cached_property
    def example(self) -> Any:
        """The input at which costs are counted: the task's, or else the first sample."""
        if isinstance(self.data, BaseTask):
            return self.data.example()
        engine = next(iter(self._engines.values()), None) or self._engine(Rule())
        return engine.calibration.few(1)

    @cached_property
    def dense_cost(self) -> Cost:
        wiring = self.wiring
        return count(
            extract(wiring.module, wiring.dense()) if wiring else copied(self.model), self.example
        )

    def derive(self, rule: Rule, steps: int = 0) -> Derivation:
        """`rule` must be resolved. `steps` of training follow."""
        if rule.threshold is not None:
            assert self.wiring is not None
            shares = self.wiring.shares()
            states = threshold_states(shares, rule.threshold)
            return self._adopted(self.wiring.genotype(states, shares), rule)
        with self._repeatable():
            planner = self._planner(rule)
            limit = _possible_limit(planner, rule)
            choice = planner.within(limit) if limit < planner.meter.dense else None
            if choice is not None and choice.amount > limit:
                raise _refusal(planner, rule)
            engine, meter = planner.engine, planner.meter
            del planner  # its chooser holds a copy of every inverse covariance
            return self._finished(engine, choice, rule, meter, steps)

    def refuse_impossible(self, rule: Rule) -> None:
        """Quickly: it measures no statistics."""
        if rule.budget is not None:
            with self._repeatable():
                _possible_limit(self._planner(rule), rule)

    def adopt(self, genotype: Genotype, *, repair: bool = True) -> Derivation:
        """The network of a genotype that no rule made, such as one that was edited by hand."""
        if self.wiring is not None:
            return self._adopted(self.wiring.checked(genotype), Rule(repair=repair))
        model = extract(self.model, _after(genotype, genotype_of(self.model)))
        cost = count(mark(model, genotype), self.example)
        return Derivation(model, genotype, cost, self.dense_cost, Rule(repair=False))

    def front(self, rule: Rule) -> Iterator[Derivation]:
        """About ten sizes, from dense down, with a quick repair. `rule` says what to count."""
        with self._repeatable():
            planner = self._planner(rule)
            engine, meter = planner.engine, planner.meter
            least = max(planner.least.amount / meter.dense, SMALLEST_FRONT_SHARE)
            found = [self._finished(engine, None, rule.but(budget="100%"), meter)]
            for point in range(1, FRONT_POINTS):
                # Geometric steps: the small end is where quality changes.
                share = math.ceil(100 * least ** (point / (FRONT_POINTS - 1))) / 100
                choice = planner.near(share * meter.dense)
                budget = f"{min(math.ceil(100 * choice.amount / meter.dense), 100)}%"
                if budget not in [own.rule.budget for own in found]:
                    found.append(
                        self._finished(engine, choice, rule.but(budget=budget), meter, quick=True)
                    )
        return iter(found)

    def _adopted(self, genotype: Genotype, rule: Rule) -> Derivation:
        with self._repeatable():
            engine = self._engine(rule)
            assert isinstance(engine.original, Supernet)
            plan = engine.original.plan_of(genotype)
            return self._finished(engine, Choice(plan, genotype, math.nan), rule)

    def _finished(
        self,
        engine: Engine,
        choice: Choice | None,
        rule: Rule,
        meter: Meter | None = None,
        steps: int = 0,
        quick: bool = False,
    ) -> Derivation:
        plan = choice.plan if choice else engine.dense
        if choice is not None:
            genotype = choice.genotype
            fits = (
                engine.repaired(plan, quick=quick)
                if rule.repair and plan != engine.dense
                else unrepaired(plan)
            )
            model = engine.original.built(plan, genotype, fits)
        elif self.wiring is not None:
            genotype = self.wiring.genotype(self.wiring.dense().junctions, self.wiring.shares())
            model = extract(self.wiring.module, genotype)
        else:
            genotype = genotype_of(self.model) or Genotype({})
            model = mark(copied(self.model), genotype)
        task = self.recovery_task(rule, steps) if steps else None
        if task is not None:
            recover(model, task, steps, self.seed, self.device, self.callbacks, rule.protect)
        _, fidelity = engine.judge(engine.runner(working_copy(model, self.device)))
        fidelity = replace(fidelity, imitates=task is not self.data)
        timing = None
        if isinstance(meter, Latency):
            timing = Timing(choice.amount if choice else meter.dense, meter.dense)
        layers = summaries(plan, engine.checker.barred, self._scale(engine))
        reasons = pinned(plan, engine.checker.barred)
        cost = count(copied(model), self.example)
        return Derivation(
            model, genotype, cost, self.dense_cost, rule, timing, fidelity, layers, reasons
        )

    def recovery_task(self, rule: Rule, steps: int) -> BaseTask:
        """The task itself if it has a loss of its own, or else to match the original."""
        if isinstance(self.data, BaseTask) and not isinstance(self.data, Distillation):
            return self.data
        return Imitation(self._engine(rule), steps)

    def _engine(self, rule: Rule) -> Engine:
        key = rule.protect, rule.samples
        if key not in self._engines:
            working = working_copy(self.model, self.device)
            calibration = CalibrationSet(
                working, model_inputs(working, self.data, self.seed), rule.samples
            )
            where = calibration.few(2), self.device, rule.protect
            original = (
                Supernet(self.wiring, *where) if self.wiring else Original(self.model, *where)
            )
            calibration.model = original.network.model
            self._engines[key] = Engine(original, calibration, self._report)
        return self._engines[key]

    def _planner(self, rule: Rule) -> Planner:
        engine = self._engine(rule)
        return Planner(engine, self._meter(engine, rule), rule.moves)

    def _meter(self, engine: Engine, rule: Rule) -> Meter:
        key = engine, rule.cost, rule.runtime, rule.input_size
        if key not in self._meters and rule.cost == "latency":
            wiring = self.wiring
            dense = working_copy(
                extract(wiring.module, wiring.dense()) if wiring else self.model, self.device
            )
            watch = Stopwatch(dense, self.example, rule.runtime, rule.input_size)
            self._meters[key] = Latency(engine.original, watch)
        elif key not in self._meters:
            scale, whole = self._scale(engine), self.dense_cost[rule.measure]
            self._meters[key] = Count(engine.original, self.example, scale, rule.measure, whole)
        return self._meters[key]

    def _scale(self, engine: Engine) -> float:
        """The multiply-adds for `example` over those on the tape."""
        if engine not in self._scales:
            whole = count(engine.network.model, self.example).multi_adds
            self._scales[engine] = whole / max(engine.original.multi_adds, 1)
        return self._scales[engine]

    def _report(self, stage: str, step: int, steps: int) -> None:
        for callback in self.callbacks:
            callback(Progress(stage, step, steps))

    @contextmanager
    def _repeatable(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), seeded(self.seed, self.device):
            yield


def _possible_limit(planner: Planner, rule: Rule) -> float:
    limit = planner.meter.limit(rule.budget)
    if limit < planner.meter.dense and planner.is_impossible(limit):
        raise _refusal(planner, rule)
    return limit


def _refusal(planner: Planner, rule: Rule) -> DenseNASError:
    least = planner.least
    lines = [f"No network meets the {rule}. The smallest possible budget "]
    lines[0] += f"{planner.meter.describe(least.amount)}."
    reasons = pinned_text(pinned(least.plan, planner.engine.checker.barred))
    return DenseNASError(
        "\n".join(lines + ["These must keep their width:"] * bool(reasons) + reasons)
    )


def _after(genotype: Genotype, done: Genotype | None) -> Genotype:
    """`genotype` without the steps that the model has been through."""
    base = genotype.base
    return replace(genotype, base=None if base is None or base == done else _after(base, done))
