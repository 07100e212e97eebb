"""The model that is being shrunk: its working copy, and the networks that plans make of it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.copying import aliased, copied
from densenas.graph.cost import count
from densenas.graph.layer import PLAIN_LAYERS
from densenas.graph.nested import map_tensors
from densenas.graph.network import Network
from densenas.graph.paths import Paths, ancestors, path_matcher
from densenas.graph.running import call, placed_like
from densenas.graph.tape import Op, record
from densenas.graph.token_merging import merges_tokens, unmerged
from densenas.graph.trials import attempt
from densenas.shrinking.apply.call_sizes import resizes_for
from densenas.shrinking.apply.changes import changes_of
from densenas.shrinking.apply.masks import Fits, with_fits
from densenas.shrinking.moves.branches import DroppedBranch
from densenas.shrinking.moves.connections import Connections
from densenas.shrinking.moves.low_rank import LowRank
from densenas.shrinking.search.plan import Plan
from densenas.space.baking import computes_weights
from densenas.space.changes import Change, indices, spans
from densenas.space.derived import extract, genotype_of, mark
from densenas.space.genotype import Genotype
from densenas.space.junction import Junction
from densenas.space.skipping import skippable
from densenas.space.surgery import replace_layers, resize_calls
from densenas.space.unpacked_attention import can_unpack
from densenas.space.wiring import Wiring


def working_copy(model: nn.Module, device: torch.device, copy: Any = copied) -> nn.Module:
    """In eval mode, and in at least single precision."""
    model = copy(model).eval()
    is_double = any(weight.dtype == torch.float64 for weight in model.parameters())
    return (model if is_double else model.float()).to(device)


class Original:
    """Any model. What plans make of it is of its own class."""

    branches: set[str] | None = None
    """The layers that may be dropped from their sums, if not all."""
    bakes = True

    def __init__(self, model: nn.Module, inputs: Any, device: torch.device, protect: Paths) -> None:
        """`inputs` are a sample or two, as the working copy takes them."""
        if merges_tokens(model):  # Any cut would reorder its tokens, and repair pairs them up.
            raise DenseNASError("This model merges tokens. Shrink its original to a lower budget.")
        protected = path_matcher(model, protect, empty=False)
        self.inputs = inputs
        self.start, self.base = copied(model).eval(), genotype_of(model)
        """A copy of the user's model with its blocks folded, and the genotype that makes that."""
        self._modes = {path: module.training for path, module in model.named_modules()}
        modules = [(path, m) for path, m in model.named_modules() if not protected(path)]
        if computing := [path for path, m in modules if self.bakes and computes_weights(m)]:
            self._begin_with(dict.fromkeys(computing, Change(baked=True)))
        if self.bakes and (packed := self._packed_attentions(protected, device)):
            self._begin_with(packed)
        if folds := self._folds(self.start, device):
            with torch.no_grad():  # brings computed kernels up to date
                call(self.start, map_tensors(Tensor.clone, placed_like(model, inputs)))
            self._begin_with(folds)
        working = working_copy(self.start, device, aliased)
        self.network = Network(working, inputs, protected, self._junctions())
        self.network.model.requires_grad_(False)

    def _begin_with(self, changes: dict[str, Change]) -> None:
        replace_layers(self.start, changes)
        self.base = Genotype({}, changes=changes, base=self.base)

    @cached_property
    def multi_adds(self) -> int:
        """For the tape's inputs."""
        return count(self.network.model, self.inputs).multi_adds

    def genotype(self, plan: Plan) -> Genotype:
        changes = changes_of(plan)
        narrowed = extract(self.network.model, Genotype({}, changes=changes), fill=False)
        with unmerged(narrowed):
            for path, calls in resizes_for(plan, narrowed, self.inputs).items():
                changes[path] = changes.get(path, Change()).but(calls=calls)
            resize_calls(narrowed, changes)  # refuses what cannot be wrapped
            removed = [path for path, change in changes.items() if change.removed]
            for path, skip in skippable(narrowed, self.inputs, removed).items():
                changes[path] = changes.get(path, Change()).but(skipped=skip)
        return Genotype({}, changes=changes, base=self.base)

    def built(self, plan: Plan, genotype: Genotype, fits: Fits, working: bool = False) -> nn.Module:
        """The shrunk network, like the user's model or else like the working copy."""
        fitted = with_fits(self.network.model if working else self.start, plan, fits)
        network = mark(extract(fitted, replace(genotype, base=None), fill=bool(fits)), genotype)
        if not working:
            network.train(self._modes[""])
            for path, module in network.named_modules():
                known = filter(self._modes.__contains__, ancestors(path)[::-1])
                module.training = self._modes[next(known)]
        return network

    def _junctions(self) -> set[str] | None:
        return None

    def _packed_attentions(
        self, protected: Callable[[str], bool], device: torch.device
    ) -> dict[str, Change]:
        """Empty if the model reads their weights itself, or its library must be able to load it."""
        modules = dict(self.start.named_modules())
        paths = [path for path, module in modules.items() if path and can_unpack(module)]
        paths = [path for path in paths if not protected(f"{path}.out_proj")]
        if paths and not any(hasattr(module, "save_pretrained") for module in modules.values()):
            changes = dict.fromkeys(paths, Change(unpacked=True))
            with attempt(), torch.no_grad():
                replace_layers(trial := working_copy(self.start, device), changes)
                call(trial, map_tensors(Tensor.clone, self.inputs))
                return changes
        return {}

    def _folds(self, model: nn.Module, device: torch.device) -> dict[str, Change]:
        """Junctions lose their gates, and a block that is one layer in eval mode becomes it."""
        modules = dict(model.named_modules())
        folds = dict.fromkeys(_junctions_of(model), Change(folded="layer"))
        tape = record(working_copy(model, device, aliased), self.inputs, training=False)
        within: dict[str, list[Op]] = defaultdict(list)
        for op in (op for op in tape.ops if op.activations):
            for path in ancestors(op.module)[1:]:
                within[path].append(op)
        for path, (op, *others) in within.items():
            if others or op.module == path or type(modules[op.module]) not in PLAIN_LAYERS:
                continue
            # Its other parameters only compute this layer's, as it runs.
            weight = tape.held.get(f"{op.module}.weight")
            writes = (use for use in weight.consumers if use.module == path) if weight else ()
            if any(use.name in ("set", "copy") for use in writes):
                folds[path] = Change(folded=op.module.removeprefix(f"{path}."))
        return folds


class Supernet(Original):
    """A model with searched junctions. What plans make of it is a graph module of plain layers."""

    bakes = False

    def __init__(self, wiring: Wiring, inputs: Any, device: torch.device, protect: Paths) -> None:
        self.wiring = wiring
        super().__init__(wiring.module, inputs, device, protect)
        self._all = _junctions_of(wiring.module)
        self.branches = set()
        for path, junction in self._all.items():
            layer = self.network.layers.get(f"{path}.layer")
            if layer and layer.epilogue and not junction.searched and not len(junction.steps):
                # What is left of it takes its shape from its first source, which must stay.
                first = layer.sources[0].value.producer
                made = first.inputs[0].producer if first else None
                if made and made.place == layer.epilogue.shortcut:
                    self.branches.add(layer.name)

    def plan_of(self, genotype: Genotype) -> Plan:
        plan = Plan.dense(self.network)
        for name, states in genotype.junctions.items():
            layer = self.network.layers.get(f"{name}.layer")
            if layer and layer.can_cut and set(states.values()) != {"full"}:
                plan.make(layer, Connections(tuple(states.values())))
        for path, change in genotype.changes.items():
            layer = self.network.layers.get(path)
            if layer and change.rank and "pointwise" not in plan.states_of(layer):
                plan.make(layer, LowRank(change.rank, change.split))
            if layer and change.removed:
                DroppedBranch.drop(plan, path)
            for name, kept in change.keep.items():
                held = self.network.tape.held[f"{path}.{name}".lstrip(".")]
                for dim, units in self.network.axes(held).items():
                    if kept[dim]:
                        plan.keep[np.delete(units, indices(spans(kept[dim])))] = False
        return plan

    def genotype(self, plan: Plan) -> Genotype:
        changes, states = changes_of(plan, connections=False), self.wiring.dense().junctions
        readers = plan.readers()
        for path, junction in self._all.items():
            if (layer := self.network.layers.get(f"{path}.layer")) is None:
                continue
            if junction.searched and layer.can_cut and layer.name in readers:
                states[path] = dict(zip(junction.sources, plan.states_of(layer), strict=True))
            if not (kept := torch.from_numpy(plan.keep[layer.inputs])).all():
                widths = [int(part.sum()) for part in kept.split(junction.widths)]
                channels = junction.channels * sum(widths) // sum(junction.widths)
                changes[path] = Change(sizes={"widths": widths, "channels": channels})
        return self.wiring.checked(Genotype(states, self.wiring.shares(), changes=changes))

    def built(self, plan: Plan, genotype: Genotype, fits: Fits, working: bool = False) -> nn.Module:
        fitted = with_fits(self.network.model if working else self.start, plan, fits)
        device, whole = next(fitted.parameters()).device, self.wiring.module
        supernet = working_copy(whole, device) if working else copied(whole)
        with torch.no_grad():
            for junction in _junctions_of(supernet).values():
                if junction.alpha is not None:
                    junction.alpha.zero_()
        supernet.load_state_dict(fitted.state_dict(), strict=False)
        return extract(supernet, genotype, fill=bool(fits))

    def _junctions(self) -> set[str] | None:
        return {f"{name}.layer" for name in self.wiring.junctions}

    def _folds(self, model: nn.Module, device: torch.device) -> dict[str, Change]:
        return dict.fromkeys(_junctions_of(model), Change(folded="layer"))


def _junctions_of(model: nn.Module) -> dict[str, Junction]:
    return {path: module for path, module in model.named_modules() if isinstance(module, Junction)}
