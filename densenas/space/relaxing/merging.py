"""Merges the traces of several runs into one graph, which takes each run's path when it should.

Calls are aligned across the traces. Where a call or an argument differs, the latest decisions
that account for the difference select it at run time. A decision that went only one way
becomes a requirement, so a path that was never seen raises.
"""

from collections.abc import Hashable
from difflib import SequenceMatcher
from typing import Any

from torch import fx

from densenas.space.relaxing import runtime
from densenas.space.relaxing.calls import Call, Decision, Trace, flatten, map_nested

Row = list[Call | None]
"""One call as each trace made it, or did not."""

MODE = "densenas_mode"
"""Where the graph expects a `runtime.Mode`."""


class Unexplained(Exception):
    """Traces differ although they made the same decisions. The argument is where."""


def merge(traces: list[Trace]) -> fx.Graph:
    """Nodes that always run hold their call, from the first trace, as `meta["call"]`."""
    return _Merger(traces).graph


class _Merger:
    def __init__(self, traces: list[Trace]) -> None:
        self.graph = fx.Graph()
        self.nodes: dict[Call, fx.Node] = {}
        self.outcomes: dict[fx.Node, list] = {}
        """The decisions so far that went more than one way, with each trace's outcome."""
        self.requirements: list[fx.Node] = []
        self.cases: dict[tuple, fx.Node] = {}
        self.used: set[fx.Node] = set()
        for row in _align(traces):
            call = _first_call(row)
            self.where = call.where
            if call.op != "placeholder" and not self.outcomes:
                self.outcomes[self.graph.call_module(MODE)] = [trace.training for trace in traces]
            node = self._decision(row) if call.decision else self._operation(row)
            self.nodes |= {each: node for each in row if each}

    def _operation(self, row: Row) -> fx.Node:
        call = _first_call(row)
        args, kwargs = self._arguments(row)
        if call.op == "output":
            self._require_coincidences()
        if call.op == "output" and self.requirements:
            args = (self.graph.call_function(runtime.after, (*args, *self.requirements)),)
        if all(row) or call.op == "get_attr":
            node = self.graph.create_node(call.op, call.target, args, kwargs)
            node.meta["call"] = call
        elif call.op == "call_module":
            args = (self._ran(row), self.graph.get_attr(call.target), *args)
            node = self.graph.call_function(runtime.when, args, kwargs)
        else:
            args = (self._ran(row), *args)
            node = self.graph.call_function(runtime.conditional(call.target), args, kwargs)
        node.meta["reads"], node.meta["writes"] = (
            {self.nodes[owner] for each in row if each for owner in getattr(each, access)}
            for access in ("reads", "writes")
        )
        return node

    def _decision(self, row: Row) -> fx.Node:
        call = _first_call(row)
        (value,), _ = self._arguments(row)
        outcomes = [each and each.outcome for each in row]
        if any(each.outcome != call.outcome for each in row if each):
            if call.decision is Decision.PIN:
                raise Unexplained(call.where)
            self.outcomes[value], value.meta["where"] = outcomes, call.where
        # A check of an inner size is dropped: it would keep a layer alive after it was cut.
        elif call.decision is not Decision.CHECK or _is_about_inputs(call):
            reached = () if all(row) else (self._ran(row),)
            arguments = (value, call.outcome, call.where, *reached)
            self.requirements.append(self.graph.call_function(runtime.require, arguments))
        return value

    def _require_coincidences(self) -> None:
        """A decision that always went with another may be the cause of what that one selects."""
        for decision, outcomes in list(self.outcomes.items())[1:]:
            for other in self.outcomes if decision not in self.used else ():
                pairs = dict.fromkeys(zip(outcomes, self.outcomes[other], strict=True))
                if other in self.used and len(pairs) == 2:
                    arguments = ((decision, other), tuple(pairs.items()), decision.meta["where"])
                    self.requirements.append(self.graph.call_function(runtime.look_up, arguments))

    def _arguments(self, row: Row) -> tuple[tuple, dict]:
        def as_node(value: Any) -> Any:
            return self.nodes[value] if isinstance(value, Call) else value

        calls = {index: call for index, call in enumerate(row) if call}
        values = {i: map_nested(as_node, (call.args, call.kwargs)) for i, call in calls.items()}
        arguments = self._unify(values, len(row))
        if any(isinstance(part, fx.Node) for part in arguments):
            raise Unexplained(self.where)
        return arguments

    def _unify(self, values: dict[int, Any], count: int) -> Any:
        """One value that is, in each trace, what that trace had."""
        options = list({repr(value): value for value in values.values()}.values())
        first = options[0]
        if len(options) == 1:
            return first
        if all(_outline(option) == _outline(first) for option in options) and _outline(first):
            keys = list(first) if isinstance(first, dict) else range(len(first))
            items = [self._unify({i: v[key] for i, v in values.items()}, count) for key in keys]
            if isinstance(first, dict):
                return dict(zip(keys, items, strict=True))
            return type(first)(items)

        def cases(order: list) -> list:
            texts = list(map(repr, order))
            return [texts.index(repr(values[i])) if i in values else None for i in range(count)]

        # In the order that lets a decision be the index, which also exports best.
        if cases(options[::-1]) in self.outcomes.values():
            options.reverse()
        return self.graph.call_function(runtime.choose, (self._case(cases(options)), *options))

    def _ran(self, row: Row) -> fx.Node:
        return self._case([int(call is not None) for call in row])

    def _case(self, cases: list) -> fx.Node:
        """A node whose value is `cases[i]` on the path of trace i."""

        def table(decisions: list[fx.Node]) -> dict[tuple, Any] | None:
            found: dict[tuple, Any] = {}
            for index, case in enumerate(cases):
                outcomes = tuple(self.outcomes[decision][index] for decision in decisions)
                if found.setdefault(outcomes, case) != case:
                    return None
            return found

        needed = list(self.outcomes)
        if table(needed) is None:
            raise Unexplained(self.where)
        for decision in self.outcomes:
            if table(fewer := [other for other in needed if other is not decision]) is not None:
                needed = fewer
        self.used.update(needed)
        if len(needed) == 1 and self.outcomes[needed[0]] == cases:
            return needed[0]
        if (key := (*needed, *cases)) not in self.cases:
            arguments = (tuple(needed), tuple((table(needed) or {}).items()), self.where)
            self.cases[key] = self.graph.call_function(runtime.look_up, arguments)
        return self.cases[key]


def _outline(value: Any) -> tuple | None:
    if isinstance(value, tuple | list | dict):
        return (type(value), list(value) if isinstance(value, dict) else len(value))
    return None


def _is_about_inputs(call: Call) -> bool:
    if call.shape is not None:
        return call.op == "placeholder"
    return all(map(_is_about_inputs, flatten(call.args, Call)))


def _align(traces: list[Trace]) -> list[Row]:
    """Lines up the calls of several traces, as a diff does lines of text."""

    def site(call: Call) -> Hashable:
        # Arithmetic on sizes is too alike to be told apart without its line.
        is_number = call.shape is None and call.op in ("call_function", "call_method")
        return (call.op, call.target, call.scope, is_number and call.where)

    rows: list[Row] = []
    for count, trace in enumerate(traces):
        known = [site(_first_call(row)) for row in rows]
        matcher = SequenceMatcher(None, known, [site(call) for call in trace.calls], autojunk=False)
        merged: list[Row] = []
        for tag, start, stop, new_start, new_stop in matcher.get_opcodes():
            old, new = rows[start:stop], trace.calls[new_start:new_stop]
            if tag == "equal":
                merged += [[*row, call] for row, call in zip(old, new, strict=True)]
                continue
            blocks = [[[*row, None] for row in old], [[*[None] * count, call] for call in new]]
            # In `if a or b`, the test of b belongs before the body that a alone led to.
            for block in sorted(
                blocks, key=lambda rows: not any(_first_call(r).decision for r in rows)
            ):
                merged += block
        rows = merged
    return rows


def _first_call(row: Row) -> Call:
    return next(call for call in row if call)
