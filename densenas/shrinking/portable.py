"""Structured pruning of a transformers model to sizes that its own `config.json` can describe.

A config has one width for all feed-forward layers and one number of heads, and the hidden size goes
with the heads unless `head_dim` is a field. So the search is over configs: for each number of
heads, the feed-forward width takes what is left of the budget. Which channels and heads stay is
still chosen layer by layer. Whole layers are not dropped: on DistilBERT that lost more.
"""

import copy
import math
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from densenas.errors import DenseNASError
from densenas.graph.nested import floating_tensors
from densenas.graph.network import DependencyGroup
from densenas.graph.running import call
from densenas.graph.tape import results_of
from densenas.quality.judge import Judge
from densenas.shrinking.apply.verification import TOLERANCE
from densenas.shrinking.config import Rule
from densenas.shrinking.cost.meters import Meter
from densenas.shrinking.engine import Engine
from densenas.shrinking.moves.channels import Width
from densenas.shrinking.pipeline import Shrinker
from densenas.shrinking.result import Derivation
from densenas.shrinking.search.greedy import GreedySearch
from densenas.shrinking.search.plan import Plan
from densenas.shrinking.search.planner import Choice, Planner
from densenas.space.derived import mark

FEED_FORWARD_FIELDS = (
    *("intermediate_size", "hidden_dim", "n_inner", "ffn_dim", "d_ff"),
    *("encoder_ffn_dim", "decoder_ffn_dim"),
)
HEAD_FIELDS = ("num_attention_heads", "num_key_value_heads")

HEAD_STEPS = 12
"""At most so many numbers of heads are candidates. Each one that is tried costs a quick repair."""
JUDGING_SHARE = 0.5
"""Candidates are compared on this last share of the samples. A quick repair fits to the first."""
ROUNDS = 4
"""The units go in so many rounds, and are scored anew for each."""

REMEDY = "For any widths, leave out portable=True, or give --out a .onnx or .safetensors file."


class ConfigSizes(NamedTuple):
    fields: dict[str, int]
    """Those of the config that change."""
    kept: dict[DependencyGroup, int]
    """The number of units of each group that those narrow."""


class PortableShrinker(Shrinker):
    """For a transformers model, or a module that holds one, as a sentence-transformer does."""

    def _planner(self, rule: Rule, meter: Meter | None = None) -> Planner:
        path = _path_of_transformer(self.model)
        usual = super()._planner(rule, meter)
        self._last = PortablePlanner(usual.engine, usual.meter, usual.moves, path)
        return self._last

    def _finished(
        self, engine: Engine, choice: Choice | None, *args: Any, **kwargs: Any
    ) -> Derivation:
        found = super()._finished(engine, choice, *args, **kwargs)
        fields = self._last.fields_of(choice.plan) if choice else {}
        model = _rebuilt(found.model, self._last.path, fields)
        return replace(found, model=mark(model, found.genotype))


class PortablePlanner(Planner):
    def __init__(self, engine: Engine, meter: Meter, moves: Any, path: str) -> None:
        """`path` is that of the transformers model."""
        super().__init__(engine, meter, moves)
        self.path, self._transformer = path, engine.network.model.get_submodule(path)
        self._plans: list[tuple[Plan, ConfigSizes]] = []
        self._faithful: dict[frozenset[str], bool] = {}
        self._shapes: dict[str, dict[str, torch.Size]] = {}
        config: Any = self._transformer.config
        if self._sizes({}) != ConfigSizes({}, {}):
            raise DenseNASError(f"This model is not what its own config describes. {REMEDY}")
        names = [name for name in FEED_FORWARD_FIELDS if hasattr(config, name)]
        # GPT-2 leaves its field at None.
        self._widths = {name: getattr(config, name) or 4 * config.hidden_size for name in names}

    def fields_of(self, plan: Plan) -> dict[str, int]:
        return next(sizes.fields for known, sizes in self._plans if known == plan)

    def is_impossible(self, limit: float) -> bool:
        if super().is_impossible(limit):
            raise DenseNASError(
                "A config describes nothing so small. The smallest possible budget "
                f"{self.meter.describe(self.least.amount)}. The embeddings count as params, but "
                f"not as macs. {REMEDY}"
            )
        return False

    def near(self, aim: float) -> Choice:
        return self._checked(lambda: self._best(aim))

    def _smallest(self) -> Plan:
        options = [self._feed_forward_options(heads)[0] for heads in self._head_options()]
        sizes = min(options, key=self._estimate)
        self._plans.append((plan := self._any_plan(sizes), sizes))
        return plan

    def _best(self, aim: float) -> Plan:
        """Takes fewer heads, and so wider feed-forward layers, for as long as that loses less."""
        candidates = []
        for heads in self._head_options():
            options = self._feed_forward_options(heads)
            if fitting := bisect_right(options, aim, key=self._estimate):
                candidates.append(options[fitting - 1])
            if fitting == len(options):
                break
        best, least = None, math.inf
        for sizes in candidates:
            plan = self._chosen_plan(sizes)
            loss = self._loss(plan) if len(candidates) > 1 else 0
            if best is not None and not loss < least:
                break
            best, least = plan, loss
        return best or self._smallest()

    def _loss(self, plan: Plan) -> float:
        return self.engine.loss(plan, self.engine.repaired(plan, quick=True), self._judge)

    @cached_property
    def _judge(self) -> Judge:
        """The engine's own has too few samples to tell such close candidates apart."""
        engine = self.engine
        batches = engine.fitted[-math.ceil(JUDGING_SHARE * len(engine.fitted)) :]
        return Judge(engine.runner(engine.network.model), batches, engine.measure)

    def _head_options(self) -> Iterator[ConfigSizes]:
        """From all heads down. Those that share keys go together."""
        config: Any = self._transformer.config
        yield ConfigSizes({}, {})
        heads = {name: getattr(config, name) for name in HEAD_FIELDS if getattr(config, name, None)}
        groups = min(heads.values(), default=1)
        step = math.ceil(groups / HEAD_STEPS)
        for kept in range(groups - step, 0, -step):
            fields = self._widths | {name: old * kept // groups for name, old in heads.items()}
            # The hidden size is narrowed only where the heads cannot go without it.
            for hidden in ({}, {"hidden_size": config.hidden_size * kept // groups}):
                sizes = self._sizes(fields | hidden) or ConfigSizes({}, {})
                shares = {n / len(g.units) for g, n in sizes.kept.items() if g.is_heads}
                if shares == {kept / groups} and self._computes_the_same(sizes):
                    yield sizes
                    break

    def _computes_the_same(self, sizes: ConfigSizes) -> bool:
        """Gemma scales its embeddings by the hidden size, and BLOOM's biases go by head number."""
        if (key := frozenset(sizes.fields)) not in self._faithful:
            passed = self.engine.checker.passed(self._any_plan(sizes))
            inputs = self.engine.original.inputs
            self._faithful[key] = passed is not None
            if passed is not None:
                before = floating_tensors(results_of(call(passed[1], inputs)))
                model = _rebuilt(passed[1], self.path, sizes.fields)
                after = floating_tensors(results_of(call(model, inputs)))
                self._faithful[key] = all(
                    (after[at] - x).norm() <= TOLERANCE * x.norm() for at, x in before.items()
                )
        return self._faithful[key]

    def _feed_forward_options(self, heads: ConfigSizes) -> list[ConfigSizes]:
        """From the narrowest up to the original's width."""
        whole = min(self._widths.values(), default=0)
        narrow = self._sizes(dict.fromkeys(self._widths, whole // 2)) if whole else None
        groups = [g for g, n in narrow.kept.items() if n == whole // 2] if narrow else []
        if not narrow or not groups or len(groups) < len(narrow.kept):
            return [heads]
        step = self.meter.alignment(whole)
        return [
            ConfigSizes(
                heads.fields | dict.fromkeys(self._widths, width),
                heads.kept | dict.fromkeys(groups, width),
            )
            for width in range(step, whole, step)
        ] + [heads]

    def _sizes(self, fields: dict[str, int]) -> ConfigSizes | None:
        """By building the model that `fields` describe. None if no allowed moves give it."""
        network, prefix = self.engine.network, f"{self.path}." * bool(self.path)
        if (key := str(fields)) not in self._shapes:
            self._shapes[key] = {}
            with suppress(Exception), torch.device("meta"):  # A config refuses sizes in any way.
                built = _fresh(self._transformer, fields)
                self._shapes[key] = {prefix + at: x.shape for at, x in built.named_parameters()}
        held, shapes, kept = network.tape.held, self._shapes[key], {}
        present = {prefix + name for name, _ in self._transformer.named_parameters()}
        if shapes.keys() != present:
            return None
        for name, shape in shapes.items():
            for dim, units in network.axes(held[name]).items():
                if shape[dim] != len(units):
                    for group in {self._group_of[unit] for unit in units.tolist() if unit}:
                        kept[group] = len(group.units) * shape[dim] // len(units)
        sizes = ConfigSizes(fields, kept)
        keep = self._any_plan(sizes).keep
        for name, value in held.items():
            axes = network.axes(value)
            made = [keep[axes[d]].sum() if d in axes else n for d, n in enumerate(value.shape)]
            if made != list(shapes.get(name, value.shape)):
                return None
        is_allowed = all(("heads" if g.is_heads else "width") in self.moves for g in kept)
        return sizes if is_allowed and kept.keys().isdisjoint(self.engine.checker.barred) else None

    @cached_property
    def _group_of(self) -> dict[int, DependencyGroup]:
        groups = self.engine.network.dependency_groups
        return {unit: group for group in groups for unit in group.units.tolist()}

    def _any_plan(self, sizes: ConfigSizes) -> Plan:
        """One of the right cost, which needs no statistics."""
        plan = self.engine.dense.copy()
        for group, count in sizes.kept.items():
            plan.keep[group.units[: len(group.units) - count]] = False
        return plan

    def _estimate(self, sizes: ConfigSizes) -> float:
        return self.meter.estimate(self._any_plan(sizes))

    def _chosen_plan(self, sizes: ConfigSizes) -> Plan:
        engine, prices = self.engine, self.meter.prices
        search = GreedySearch(engine.dense, engine.sensitivities, prices, None, self._options())
        for left in range(ROUNDS, 0, -1):
            for group, count in sizes.kept.items():
                surplus = int(search.plan.keep[group.units].sum()) - count
                search.units_to_drop[group] = math.ceil(surplus / left)
            Width.finish_round(search)
        self._plans.append((search.plan, sizes))
        return search.plan


def _path_of_transformer(model: nn.Module) -> str:
    kind = getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
    paths = [path for path, module in model.named_modules() if isinstance(module, kind)]
    if not paths or (paths[0] and not all(f"{at}.".startswith(f"{paths[0]}.") for at in paths)):
        raise DenseNASError(
            "portable=True needs a model of transformers, or a module that holds exactly one."
        )
    return paths[0]


def _fresh(transformer: Any, fields: dict[str, int]) -> Any:
    config = copy.deepcopy(transformer.config)
    config.update(fields)
    type(config).from_dict(config.to_dict())  # checks it, as loading will
    return type(transformer)(config)


def _rebuilt(holder: nn.Module, path: str, fields: dict[str, int]) -> nn.Module:
    """Puts at `path` the library's own construction from the new config, with the same weights."""
    narrowed: Any = holder.get_submodule(path)
    model, state = _fresh(narrowed, fields), narrowed.state_dict(keep_vars=True)
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert tensor.shape == state[name].shape
        tensor.requires_grad_(state[name].requires_grad).data = state[name].data.cpu()
    if model.can_generate():
        model.generation_config = narrowed.generation_config
    model.to(narrowed.device).train(narrowed.training)
    if path:
        holder.set_submodule(path, model)
    for module in holder.modules():
        vars(module).pop("save_pretrained", None)  # a refusal that no longer holds
    return holder if path else model
