"""How each operation ties, pins and passes on the channels of its tensors.

An operation with no rule pins all that it touches, so the unknown is safe and only costs savings.
"""

from densenas.graph.channels import OUTPUT, Channels
from densenas.graph.rules import arithmetic, layers, modules, views  # noqa: F401 (they register)
from densenas.graph.rules.registry import RULES, Unsupported
from densenas.graph.tape import Tape


def follow(tape: Tape, channels: Channels) -> None:
    """Labels every value of `tape`."""
    for op in tape.ops:
        if not op.inputs:
            continue
        try:
            if layers.applies_weight(op) and 0 in op.outputs[0].shape:
                raise Unsupported("ran on no rows")
            RULES.get(op.name, arithmetic.if_pointwise)(channels, op)
        except Unsupported as problem:
            for value in op.inputs:
                channels.pin_all(value, f"{op} {problem}")
    for value in tape.results:
        channels.pin_all(value, OUTPUT)
    for op in tape.ops:
        if op.activations and not any(v.consumers or v in tape.results for v in op.outputs):
            for value in op.outputs:
                channels.pin_all(value, f"the result of {op} goes where densenas cannot follow")
