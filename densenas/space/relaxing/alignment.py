"""Lines up the calls of several traces, as a diff does lines of text."""

from collections.abc import Hashable
from difflib import SequenceMatcher

from densenas.space.relaxing.trace import Call, Trace

Row = list[Call | None]
"""One call as each trace made it, or did not."""


def align(traces: list[Trace]) -> list[Row]:
    def site(call: Call) -> Hashable:
        # Arithmetic on sizes is too alike to be told apart without its line.
        is_number = call.shape is None and call.op in ("call_function", "call_method")
        return (call.op, call.target, call.scope, is_number and call.where)

    rows: list[Row] = []
    for count, trace in enumerate(traces):
        known = [site(first_call(row)) for row in rows]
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
                blocks, key=lambda rows: not any(first_call(r).decision for r in rows)
            ):
                merged += block
        rows = merged
    return rows


def first_call(row: Row) -> Call:
    return next(call for call in row if call)
