"""From a trained network to a smaller one, by a budget, a threshold or a given genotype."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from densenas.darts.threshold import threshold_states
from densenas.deploy.latency import Stopwatch, Timing
from densenas.deploy.runtimes import RUNTIMES
from densenas.deploy.runtimes.base import Target
from densenas.errors import DenseNASError, OutOfMemory, is_out_of_memory
from densenas.graph.copying import aliased, copied, require_rebuildable
from densenas.graph.cost import Cost, count
from densenas.graph.nested import tensors
from densenas.graph.paths import path_matcher
from densenas.graph.running import precision_of, seeded
from densenas.shrinking.apply.masks import unrepaired
from densenas.shrinking.apply.original import Original, Supernet, working_copy
from densenas.shrinking.calibration.memory import release_free_memory, require_memory
from densenas.shrinking.calibration.samples import CalibrationSet, Data
from densenas.shrinking.config import Rule
from densenas.shrinking.cost.meters import Count, Latency, Meter
from densenas.shrinking.engine import Engine
from densenas.shrinking.finetune import BATCH, SelfDistillation, recover
from densenas.shrinking.moves import MOVES
from densenas.shrinking.result import Derivation, TaskMetric
from densenas.shrinking.search.planner import Choice, Planner
from densenas.shrinking.summary import pinned, pinned_text, summaries
from densenas.space.derived import extract, genotype_of, mark
from densenas.space.genotype import Genotype
from densenas.space.junction import searched_junctions
from densenas.space.wiring import Wiring
from densenas.tasks.base import BaseTask, validate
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
        model = checked_model(model)
        self.model, self.data, self.seed = model, data, seed
        self.device, self.callbacks = pick_device(device), callbacks
        if device == "auto" and self.device.type == "mps" and precision_of(model) == torch.float64:
            self.device = torch.device("cpu")  # Apple's GPUs have no float64
        require_memory(model, self.device)
        self.wiring = Wiring(model) if searched_junctions(model) and not keep_class else None
        self.samples: CalibrationSet | None = None
        """If they have been drawn already."""
        self._engines: dict[tuple[Any, ...], Engine] = {}
        self._meters: dict[tuple[Engine, Target], Latency] = {}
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
        return count(working_copy(self._dense(), self.device, aliased), self.example)

    def _dense(self) -> nn.Module:
        wiring = self.wiring
        return extract(wiring.module, wiring.dense()) if wiring else copied(self.model)

    def derive(self, rule: Rule, steps: int = 0) -> Derivation:
        """`rule` must be resolved. `steps` of training follow."""
        if rule.threshold is not None:
            assert self.wiring is not None
            shares = self.wiring.shares()
            states = threshold_states(shares, rule.threshold)
            protected = path_matcher(self.wiring.module, rule.protect, empty=False)
            dense = self.wiring.dense().junctions
            states |= {name: dense[name] for name in dense if protected(f"{name}.layer")}
            return self._adopted(self.wiring.genotype(states, shares), rule)
        with self._repeatable():
            if steps:
                _require_gradients(self._engine(rule, steps))
            planner = self._planner(rule)
            limit = _possible_limit(planner, rule)
            choice = planner.within(limit) if limit < planner.meter.dense else None
            if choice is not None and choice.amount > limit:
                raise _refusal(planner, rule)
            planner.forget()
            return self._finished(planner.engine, choice, rule, planner.meter, steps)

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
        planner = self.planner(rule)
        with self._repeatable():
            least = max(planner.least.amount / planner.meter.dense, SMALLEST_FRONT_SHARE)
        # Geometric steps: the small end is where quality changes.
        shares = [math.ceil(100 * least**x) / 100 for x in np.linspace(0, 1, FRONT_POINTS)]
        points = (self.near(planner, rule, share, quick=True) for share in shares)
        return iter({point.rule.budget: point for point in points}.values())

    def near(self, planner: Planner, rule: Rule, share: float, **options: Any) -> Derivation:
        """The network that is estimated at `share` of the cost. Its budget is what it measured.

        `options` are the last three of `_finished`. Quick falling shares go on from each other.
        """
        with self._repeatable():
            dense = planner.meter.dense
            choice = planner.near(share * dense) if share < 1 else None
            percent = min(math.ceil(100 * choice.amount / dense), 100) if choice else 100
            rule = rule.but(budget=f"{percent}%")
            if not options.get("quick"):
                planner.forget()
            return self._finished(planner.engine, choice, rule, planner.meter, **options)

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
        judged: bool = True,
    ) -> Derivation:
        """A `quick` repair is to compare candidates by. Unless `judged`, it has no fidelity."""
        plan = choice.plan if choice else engine.dense
        if choice is not None:
            genotype, repairs = choice.genotype, rule.repair and plan != engine.dense
            fits = engine.best_fits(plan, quick=quick) if repairs else unrepaired(plan)
            model = engine.original.built(plan, genotype, fits)
            del fits
        elif self.wiring is not None:
            genotype = self.wiring.genotype(self.wiring.dense().junctions, self.wiring.shares())
            model = extract(self.wiring.module, genotype)
        else:
            genotype = genotype_of(self.model) or Genotype({})
            model = mark(copied(self.model), genotype)
        imitates = True
        if steps:
            task = self.recovery_task(rule)
            has_gained = recover(
                model, task, steps, self.seed, self.device, self.callbacks, rule.protect
            )
            imitates = not has_gained or (
                isinstance(task, SelfDistillation) and task.follows_original
            )
        release_free_memory()
        # Going to eval mode may change weights in place, as LoRA's merging does.
        working = working_copy(model, self.device, copied if model.training else aliased)
        fidelity = replace(engine.fidelity(working), imitates=imitates) if judged else None
        timing = None
        if isinstance(meter, Latency):
            timing = Timing(choice.amount if choice else meter.dense, meter.dense)
        layers = summaries(plan, engine.checker.barred, self._scale(engine))
        reasons = pinned(plan, engine.checker.barred)
        costs = count(working, self.example), self.dense_cost
        return Derivation(model, genotype, *costs, rule, timing, fidelity, layers, reasons)

    def task_metric(self, model: nn.Module) -> TaskMetric | None:
        """The original's and `model`'s, if the data is a task."""
        if not isinstance(task := self.data, BaseTask):
            return None
        with self._repeatable():
            scores = [validate(working_copy(x, self.device), task) for x in (self._dense(), model)]
        before, after = (score[task.metric] for score in scores)
        return TaskMetric(task.metric, before, after, task.higher_is_better)

    def recovery_task(self, rule: Rule) -> BaseTask:
        """The task itself if it has its own loss, or else to match its teacher or the original."""
        if isinstance(self.data, Distillation):
            return SelfDistillation(
                self._engine(rule), working_copy(self.data.teacher, self.device)
            )
        return (
            self.data if isinstance(self.data, BaseTask) else SelfDistillation(self._engine(rule))
        )

    def _engine(self, rule: Rule, steps: int = 0) -> Engine:
        key = rule.protect, rule.samples, rule.outputs
        if key not in self._engines:
            working, wiring = working_copy(self.model, self.device), self.wiring
            drawing = self.data, rule.samples, self.seed, steps * BATCH
            calibration = copy.copy(self.samples) or CalibrationSet(working, *drawing)
            calibration.model = working
            where = calibration.to_record(), self.device, rule.protect
            original = Supernet(wiring, *where) if wiring else Original(self.model, *where)
            calibration.model = original.network.model
            self._engines[key] = Engine(original, calibration, self._report, rule.outputs)
        return self._engines[key]

    def planner(self, rule: Rule, meter: Meter | None = None) -> Planner:
        """Planners of one `protect`, `samples` and `outputs` share their statistics."""
        with self._repeatable():
            return self._planner(rule, meter)

    def _planner(self, rule: Rule, meter: Meter | None = None) -> Planner:
        engine = self._engine(rule)
        if meter is None and rule.cost == "latency":
            meter = self._latency_meter(engine, self.target(rule))
        elif meter is None:
            scale, whole = self._scale(engine), self.dense_cost[rule.measure]
            meter = Count(engine.original, self.example, scale, rule.measure, whole)
        return Planner(engine, meter, rule.moves or tuple(MOVES))

    def target(self, rule: Rule) -> Target:
        device = pick_device(rule.target_device or self.device)
        return Target(RUNTIMES[rule.runtime], device, precision_of(self.model), rule.input_size)

    def original(self, rule: Rule) -> Original:
        with self._repeatable():
            return self._engine(rule).original

    def _latency_meter(self, engine: Engine, target: Target) -> Latency:
        if (engine, target) not in self._meters:
            watch = Stopwatch(self._dense(), self.example, target)
            self._meters[engine, target] = Latency(engine.original, watch)
        return self._meters[engine, target]

    def _scale(self, engine: Engine) -> float:
        """The MACs for `example` over those on the tape."""
        if engine not in self._scales:
            whole = count(engine.network.model, self.example).multi_adds
            self._scales[engine] = whole / max(engine.original.multi_adds, 1)
        return self._scales[engine]

    def _report(self, stage: str, step: int, steps: int) -> None:
        for callback in self.callbacks:
            callback(Progress(stage, step, steps))

    def _repeatable(self) -> AbstractContextManager[None]:
        return repeatable(self.seed, self.device)


def checked_model(model: nn.Module) -> nn.Module:
    """Out of its wrapper, if it is under `torch.compile`."""
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise DenseNASError(f"Give an nn.Module with parameters, not a {type(model).__name__}.")
    require_rebuildable(model := getattr(model, "_orig_mod", model))
    return model


@contextmanager
def repeatable(seed: int, device: torch.device) -> Iterator[None]:
    """Whatever modes the caller is in."""
    with ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad()):
            stack.enter_context(context)
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(seeded(seed, device))
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error) or isinstance(error, OutOfMemory):
                raise
            other = ', or device="cpu"' * (device.type != "cpu")
            raise OutOfMemory(
                f"Shrinking ran out of memory on {device}. Give fewer samples, smaller "
                f"inputs{other}."
            ) from error


@torch.enable_grad()
def _require_gradients(engine: Engine) -> None:
    output = engine.runner(aliased(engine.network.model).requires_grad_())(engine.original.inputs)
    if not any(x.requires_grad for x in tensors(output).values()):
        raise DenseNASError(
            "steps cannot train a model whose forward runs under no_grad or inference_mode. "
            "Take that out of forward, or give no steps."
        )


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
    lines += ["These must keep their width:", *reasons] if reasons else []
    return DenseNASError("\n".join(lines))


def _after(genotype: Genotype, done: Genotype | None) -> Genotype:
    """`genotype` without the steps that the model has been through."""
    base = genotype.base
    return replace(genotype, base=None if base is None or base == done else _after(base, done))
