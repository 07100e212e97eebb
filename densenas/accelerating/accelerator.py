"""The candidates for one model: float32, int8 alone, and pruned ones. It keeps the best."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, cast

import onnx_ir as ir
import torch
from torch import nn

from densenas.accelerating.bench import Bench
from densenas.accelerating.mixed_precision import PrecisionSearch
from densenas.accelerating.options import AccelerationOptions
from densenas.accelerating.result import Acceleration, Candidate
from densenas.deploy.flat_model import Feed
from densenas.deploy.inference import filled
from densenas.deploy.latency import CLEARLY, sized
from densenas.deploy.quantising.quantiser import FULL_LEVELS, SAFE_LEVELS, Quantiser, Recipe
from densenas.deploy.rewrites.editing import graph_bytes, shape
from densenas.deploy.rewrites.structure import simplified
from densenas.deploy.rewrites.weighted_nodes import weighted_nodes
from densenas.deploy.runtimes import ONNX_RUNTIMES
from densenas.deploy.runtimes.base import Target
from densenas.deploy.runtimes.onnx import OnnxRuntime
from densenas.graph.nested import tensors
from densenas.graph.paths import Paths, path_matcher
from densenas.shrinking.apply.original import working_copy
from densenas.shrinking.calibration.drawing import DataRow, JoinedOnDemand
from densenas.shrinking.calibration.memory import release_free_memory, require_memory
from densenas.shrinking.calibration.samples import CalibrationSet, Data
from densenas.shrinking.config import Rule
from densenas.shrinking.cost.meters import EstimatedLatency
from densenas.shrinking.pipeline import Shrinker, checked_model
from densenas.shrinking.result import Derivation
from densenas.shrinking.search.floor import HELD_OUT, Assessment, QualityFloor, search_cuts
from densenas.tasks.base import BaseTask, batch_size
from densenas.text import counted
from densenas.training.progress import Callback, Progress

CALIBRATION_RUNS = 96
"""Half of them set the channels' scales, and half the ranges. Twice as many gain little."""

CALIBRATION_VALUES, JUDGING_VALUES = 2**24, 2**28
"""The activations of one run. Calibration holds them all at once."""

MOST_IN_A_BATCH = 16

CONFIRMATIONS = 3
"""Each further one lets the confirming samples choose a little."""

REWRITES_AT_MOST = 1.5
"""Rewrites alone make no network this much faster, so a faster int8 need not be set beside them."""

SURELY_FASTER = 1.5
"""More threads take less than this off a gain that was timed on fewer."""


class Accelerator:
    def __init__(
        self,
        model: nn.Module,
        data: Data,
        example: Any,
        options: AccelerationOptions,
        callbacks: Sequence[Callback] = (),
        on_best: Callable[[bytes], None] = lambda graph: None,
        protect: Paths = (),
    ) -> None:
        """Without an `example`, it is the task's or else the first sample."""
        model = checked_model(model)
        path_matcher(model, protect, empty=False)  # A wrong name is refused before any work.
        self._model, self._data, self._options = model, data, options
        self._callbacks, self._on_best = callbacks, on_best
        require_memory(model, torch.device("cpu"))
        original = working_copy(model, torch.device("cpu")).float()
        self._samples = CalibrationSet(original, data, options.samples, options.seed)
        self._samples.held_out = HELD_OUT
        if example is None:
            example = data.example() if isinstance(data, BaseTask) else self._samples.few(1)
        example, runtime = filled(example), ONNX_RUNTIMES[options.runtime]
        inputs = sized(example, options.input_size)
        self.bench = Bench(original, example, inputs, runtime, options.threads)
        fitting, choosing, confirming = self._samples.three_parts()
        batches = self._batches(fitting[: CALIBRATION_RUNS * MOST_IN_A_BATCH], CALIBRATION_VALUES)
        self._feeds = list(map(self.bench.feed, batches[:CALIBRATION_RUNS]))
        held = [self._batches(rows, JUDGING_VALUES) for rows in (choosing or fitting, confirming)]
        self.floor = QualityFloor(
            self._samples, held[0], held[1], data, options.max_drop, options.outputs
        )
        self._exact = Assessment(0.0, 0.0, None, self.floor.metrics)
        self.graph: bytes = self.bench.graph
        self._pruned: Derivation | None = None
        self.best = Candidate("float32", 1.0, len(self.graph), self._exact, is_confirmed=True)
        self.candidates, self.notes = [self.best], list[str]()
        self._int8: Candidate | None = None
        self._recipe: Recipe | None = None
        """That of `_int8`, if that pays."""
        on_best(self.graph)

    def result(self, path: Path) -> Acceleration:
        floor, notes = self.floor, list(self.notes)
        faster = (x for x in self.candidates[::-1] if x.speed_up > CLEARLY * self.best.speed_up)
        if doubt := next(filter(None, (floor.doubt(each.loss) for each in faster)), ""):
            notes.append(f"A faster candidate may be within max_drop too, but {doubt}")
        return Acceleration(
            path=path,
            runtime=self.bench.runtime.title,
            measure=floor.decided_by,
            max_drop=floor.max_drop,
            float_seconds=self.bench.seconds,
            threads=self._options.threads,
            best=self.best,
            candidates=tuple(self.candidates),
            int8=self._int8,
            notes=tuple(notes),
            model=self._pruned.model if self._pruned else None,
        )

    def quantise(self) -> None:
        """With no pruning. Where that does not pay, a note says why."""
        bench, floor = self.bench, self.floor
        if weighted_nodes(bench.model.graph):
            quantiser = self._quantiser(bench.model)
            self._offer_int8(PrecisionSearch(quantiser, bench, floor, self._report))
        if self.best.speed_up < REWRITES_AT_MOST:
            self._offer("float32, rewritten", graph_bytes(bench.model), self._exact)
        if (int8 := self._int8) is self.best:
            return
        self._recipe, reason = None, "it has no layer with an integer kernel"
        if int8 and int8.speed_up > CLEARLY and int8.loss.bound > floor.max_drop:
            reason = f"int8 loses up to {int8.loss.bound:.2g}, and max_drop is {floor.max_drop:g}"
        elif int8 and not floor.admits(int8.loss) and int8.speed_up > CLEARLY:
            reason = "there are too few samples to judge int8 by"
        elif int8:
            reason = f"{int8.name} is {int8.speed_up / self.best.speed_up:.2f} times as fast"
        self.notes.append(f"It stays in float: {reason}.")

    def _offer_int8(self, search: PrecisionSearch) -> None:
        """The fastest recipe, and then safer ones until one is within the floor."""
        floor, recipe = self.floor, search.fastest
        for _ in range(1 + CONFIRMATIONS):
            graph, estimate = search.quantiser.written(recipe), search.estimate(recipe)
            self._int8 = int8 = self._offer("int8", graph, estimate, recipe, search.quantiser)
            self._recipe = recipe
            if int8.loss.bound <= floor.max_drop or int8.speed_up <= CLEARLY:
                return
            if int8.is_confirmed:
                search.reject(recipe, floor.max_drop / int8.loss.bound)
            if (safer := search.within(floor.max_drop)) is None:
                return
            recipe = safer

    def prune(self, rule: Rule, device: str | torch.device) -> None:
        """After `quantise`. Statistics are measured once, for all candidates."""
        bench, floor, unpruned, recipe = self.bench, self.floor, self.best, self._recipe
        del bench.model  # Its weights would add to pruning's memory.
        shrinker = Shrinker(
            self._model, self._data, self._options.seed, device, self._callbacks, keep_class=True
        )
        shrinker.samples, shrinker.example = self._samples, bench.example
        runtime = _in_int8(bench.runtime, recipe) if recipe else bench.runtime
        target = Target(runtime, torch.device("cpu"), threads=self._options.threads)
        seconds = bench.seconds / unpruned.speed_up
        meter = EstimatedLatency(shrinker.original(rule), target, bench.inputs, seconds)
        planner = shrinker.planner(rule, meter)

        def attempt(share: float) -> float:
            pruned = shrinker.near(planner, rule, share, judged=False)
            model = bench.exported(pruned.model)
            quantiser = self._quantiser(model) if recipe else None
            graph = quantiser.written(recipe) if quantiser and recipe else graph_bytes(model)
            del model
            self._report("judge", 0, 1)
            estimate = floor.estimate(bench.as_module(graph))
            name = "int8" if recipe else "float32"
            candidate = self._offer(name, graph, estimate, recipe, quantiser, pruned)
            return floor.used(candidate.loss, unpruned.loss.bound)

        search_cuts(attempt)
        if self.best is unpruned:
            alone = "int8 alone wins" if recipe else "Pruning does not pay"
            self.notes.append(f"{alone}: no pruned network was both faster and within max_drop.")

    def _offer(
        self,
        name: str,
        graph: bytes,
        loss: Assessment,
        recipe: Recipe | None = None,
        quantiser: Quantiser | None = None,
        pruned: Derivation | None = None,
    ) -> Candidate:
        """Times it and, if it promises to be the best, confirms and keeps it."""
        self._report("confirm", 0, 1)
        candidate = Candidate(name, self.bench.speed_up(graph), len(graph), loss)
        if recipe and quantiser:
            kept = tuple(layer for layer in quantiser.layers if layer in recipe.float_nodes)
            name += f" but for {counted(len(kept), 'layer')}" * bool(kept)
            candidate = replace(candidate, name=name, precision="int8", float_layers=kept)
        if pruned:
            macs = pruned.cost.multi_adds / max(pruned.dense_cost.multi_adds, 1)
            candidate = replace(candidate, name=f"{macs:.0%} of the MACs, {name}", macs=macs)
        # Of two pruned networks that are as fast, the one that loses less.
        is_closer = self._pruned is not None and loss.drop < self.best.loss.drop
        is_faster = candidate.speed_up > self.best.speed_up * CLEARLY ** (not is_closer)
        if is_faster and self.floor.may_admit(loss) and not self._may_be_slower(candidate, graph):
            loss = loss if loss is self._exact else self.floor.confirm(self.bench.as_module(graph))
            candidate = replace(candidate, loss=loss, is_confirmed=True)
        self.candidates.append(candidate)
        if candidate.is_confirmed and self.floor.admits(loss):
            self.best, self.graph, self._pruned = candidate, graph, pruned
            self._on_best(graph)
        self._report("confirm", 1, 1)
        return candidate

    def _may_be_slower(self, candidate: Candidate, graph: bytes) -> bool:
        if candidate.speed_up > SURELY_FASTER or not self.bench.is_slower_on_all_cores(graph):
            return False
        self.notes.append(f"On all cores, {candidate.name} is slower than float32.")
        return True

    def _quantiser(self, model: ir.Model) -> Quantiser:
        self._report("calibrate", 0, 1)
        levels = FULL_LEVELS if self._options.cpu else SAFE_LEVELS
        return Quantiser(model, self._feeds, levels)

    def _batches(self, rows: list[DataRow], most_values: int) -> Sequence[Any]:
        """Those that the file takes, as large as `most_values` allows."""
        graph, example = self.bench.model.graph, self.bench.example
        values = sum(math.prod(shape(node.outputs[0])) for node in graph) or 1
        scale = _numel(rows[0].inputs if rows else example) / _numel(example)
        most = min(max(int(most_values / (values * scale)), 1), MOST_IN_A_BATCH)
        for count in (most, batch_size(example)):  # The file may have fixed its batch.
            batches = cast(JoinedOnDemand, self._samples.on_demand(rows, count))
            if len(taken := self._taken(batches)) == len(batches):
                return batches
        if not taken:
            raise self.bench.misfit("the data")
        return taken

    def _taken(self, batches: JoinedOnDemand) -> JoinedOnDemand:
        """Those that the file takes. Only one batch of each shape is joined to find out."""
        shapes = [(rows[0].form, len(rows)) for rows in batches.groups]
        places = {each: at for at, each in enumerate(shapes)}
        takes = {each: self.bench.takes(batches[at]) for each, at in places.items()}
        return JoinedOnDemand(list(compress(batches.groups, map(takes.get, shapes))))

    def _report(self, stage: str, step: int, steps: int) -> None:
        release_free_memory()
        for callback in self._callbacks:
            callback(Progress(stage, step, steps))


def _in_int8(runtime: OnnxRuntime, recipe: Recipe) -> OnnxRuntime:
    """A runtime in 8 bits, for the prices of a network that will be quantised."""

    def prepared(graph: bytes, feed: Feed) -> bytes:
        quantiser = Quantiser(simplified(graph, feed), [feed], SAFE_LEVELS, time_only=True)
        return quantiser.written(recipe)

    twin = copy.copy(runtime)
    twin.name += f"-int8{'-dynamic' * recipe.dynamic}{'-cells' * recipe.space_to_depth}"
    twin.prepared = prepared  # type: ignore[method-assign]
    return twin


def _numel(inputs: Any) -> int:
    return sum(x.numel() for x in tensors(inputs).values()) or 1
