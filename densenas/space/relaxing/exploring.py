"""Decides which modules to trace through, and on which inputs.

Only modules that hold or read a concatenation are opened. All others stay whole, with their
Python live, so most of a model is never traced at all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import fx, nn

from densenas.errors import DenseNASError
from densenas.graph.paths import ancestors
from densenas.space.channelwise import NORMS
from densenas.space.junction import Junction
from densenas.space.relaxing.calls import Decision, Trace
from densenas.space.relaxing.example import Example
from densenas.space.relaxing.merging import Unexplained, merge
from densenas.space.relaxing.sites import LAYERS, Site, find_sites
from densenas.space.relaxing.working_copy import WorkingCopy


@dataclass
class Explorer:
    replica: WorkingCopy
    example: Example
    included: Callable[[str], bool]
    excluded: Callable[[str], bool]
    skipped: dict[str, str] = field(default_factory=dict)
    untraceable: set[str] = field(default_factory=set)

    def run(self) -> tuple[fx.Graph, list[Trace]]:
        """The graph, and the traces that it came from: the example's in eval mode is first."""
        opened = self._survey()
        traces = self._both_modes(opened)
        while self._adjust(opened, traces):
            traces = self._both_modes(opened)
        try:
            graph = merge(traces)
        except Unexplained as error:
            raise DenseNASError(
                f"The model cannot be traced: two runs differ at {error}, not by size or mode "
                "alone. Move that code into a module of its own, without the concatenation."
            ) from None
        if any(call.decision is Decision.BRANCH for trace in traces for call in trace.calls):
            for probe in self.example.probes():
                graph = self._widen(traces, probe, opened) or graph
        return graph, traces

    def is_chosen(self, site: Site) -> bool:
        return self.included(site.name) and not self.excluded(site.name)

    def _survey(self) -> set[str]:
        """Traces through all that has submodules, to see which are worth opening."""
        modules = self.replica.model.named_modules()
        opened = {path for path, module in modules if any(module.children())}
        opened = {path for path in opened if self._can_open(path)} | {""}
        while True:
            trace = self.replica.trace(self.example, opened, training=False)
            trace.leaking |= trace.concatenating
            # Problems matter only in modules that stay open, unless they end the run.
            if trace.calls:
                trace.problems.clear()
            if not self._adjust(opened, [trace]):
                break
        sites, skipped = find_sites(merge([trace]), self.replica.model, trace.uses)
        self.skipped |= skipped
        unwanted = [site.name for site in sites if not self.is_chosen(site)]
        unwanted += sorted(filter(self.excluded, trace.concatenating))
        self.skipped |= dict.fromkeys(unwanted, "include or exclude leaves it out")
        nodes = [
            node
            for site in filter(self.is_chosen, sites)
            for node in (*site.cats(), *(step.node for step in site.steps), site.reader)
        ]
        return {path for node in nodes for path in ancestors(node.meta["call"].scope)} | {""}

    def _adjust(self, opened: set[str], traces: list[Trace]) -> bool:
        """Opens the leaves that leak, or else closes the modules that cannot be traced."""
        leaking = {path for t in traces for leaf in t.leaking for path in ancestors(leaf)}
        if more := {path for path in leaking - opened if self._can_open(path)}:
            opened |= more
            return True
        problems = {path: why for trace in traces for path, why in trace.problems.items()}
        if "" in problems:
            raise DenseNASError(
                f"The model cannot be traced: its forward {problems['']}. Move that code into a "
                "module of its own, or relax the part of the model that concatenates."
            )
        self.untraceable |= problems.keys()
        self.skipped |= {path: f"it cannot be traced: it {why}" for path, why in problems.items()}
        opened -= {path for path in opened if problems.keys() & ancestors(path)}
        return bool(problems)

    def _can_open(self, path: str) -> bool:
        whole = (*LAYERS, *NORMS, Junction, nn.MultiheadAttention, nn.RNNBase)
        return not any(
            outer in self.untraceable
            or self.excluded(outer)
            or isinstance(self.replica.model.get_submodule(outer), whole)
            for outer in ancestors(path)[1:]
        )

    def _both_modes(self, opened: set[str]) -> list[Trace]:
        evaluating = self.replica.trace(self.example, opened, training=False)
        training = self.replica.trace(self.example, opened, training=True)
        if not training.calls:  # BatchNorm cannot train on a single value.
            training = self.replica.trace(self.example.resized(batch=2), opened, training=True)
        return [evaluating, training] if training.calls else [evaluating]

    def _widen(self, traces: list[Trace], probe: Example, opened: set[str]) -> fx.Graph | None:
        """Adds the probe's traces, if they take new paths through the same layers."""
        new = [self.replica.trace(probe, opened, training=False)]
        if new[0].problems or _path(new[0]) in map(_path, traces):
            return None
        new.append(self.replica.trace(probe, opened, training=True))
        pairs = zip(new, traces[:2], strict=False)
        new = [
            a for a, b in pairs if not a.problems and not a.leaking - b.leaking and a.uses == b.uses
        ]
        try:
            graph = merge(traces + new)
        except Unexplained:
            return None
        traces += new
        return graph


def _path(trace: Trace) -> list:
    return [trace.training, *((call.target, call.outcome) for call in trace.calls if call.decision)]
