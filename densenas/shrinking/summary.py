"""What became of each layer, and why some could not change."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from densenas.graph.channels import OUTPUT
from densenas.graph.layer import Layer
from densenas.graph.network import DependencyGroup
from densenas.shrinking.apply.verification import Suspect
from densenas.shrinking.cost.prices import mac_prices, parameter_prices, shape_of
from densenas.shrinking.moves import MOVES
from densenas.shrinking.moves.low_rank import LowRank
from densenas.shrinking.search.plan import Plan


@dataclass(frozen=True)
class LayerSummary:
    """One convolution or linear layer. Each pair is the result's figure, then the original's."""

    name: str
    inputs: tuple[int, int]
    outputs: tuple[int, int]
    pointwise: int
    """How many of the inputs it reads through its centre tap alone."""
    rank: int | None
    removed: bool
    params: tuple[int, int]
    """Of its weight."""
    multi_adds: tuple[int, int]
    moves: tuple[str, ...]
    reads: tuple[str, ...]
    """The layers that feed it."""
    pinned: str | None
    """Why the channels that it writes cannot go."""


def summaries(plan: Plan, barred: Mapping[Suspect, str], scale: float) -> tuple[LayerSummary, ...]:
    """`scale` turns MACs on the tape into those for the example."""
    network, readers = plan.network, plan.readers()
    dense, params, macs = Plan.dense(network), parameter_prices(network), mac_prices(network)
    reasons, found = pinned(plan, barred), []
    for name, layer in network.layers.items():
        now, before = shape_of(plan, layer), shape_of(dense, layer)
        removed = plan.reads_nothing(layer) if name in readers else layer.is_replaceable
        share, weights, factorised = int(not removed), params.layers[name], now.form.get(LowRank)
        groups, counts = layer.groups, macs.layers[name]
        if now.full == before.full:  # whole groups went, if any
            groups = groups * now.outputs // before.outputs
        found.append(
            LayerSummary(
                name,
                (share * max(groups, 1) * (now.full + now.pointwise), layer.groups * before.full),
                (share * now.outputs, before.outputs),
                share * now.pointwise,
                None if removed or not factorised else factorised.rank,
                removed,
                (share * round(weights.of_weights(now)), round(weights.of_weights(before))),
                (share * round(scale * counts(now)), round(scale * counts(before))),
                _moves(plan, layer) if name in readers else (),
                tuple(filter(set(dense.feeds(layer)).__contains__, network.layers)),
                reasons.get(name),
            )
        )
    return tuple(found)


def pinned(plan: Plan, barred: Mapping[Suspect, str]) -> dict[str, str]:
    """Why a layer or another weight kept its width or its form, by its path."""
    network, reasons = plan.network, {}
    groups = [group for group in barred if isinstance(group, DependencyGroup)]
    by_unit = {int(unit): barred[group] for group in groups for unit in group.units}
    for name, layer in network.layers.items():
        broken = next((by_unit[unit] for unit in layer.outputs.tolist() if unit in by_unit), None)
        if broken is not None:
            reasons[name] = f"with fewer of its channels, {broken}"
        elif name in barred:
            reasons[name] = f"with this layer in another form, {barred[name]}"
        elif reason := network.why_pinned(layer):
            reasons[name] = reason
    return reasons | network.unknown_weights()


def pinned_text(reasons: Mapping[str, str], most: int = 5) -> list[str]:
    """A line for each of the first few, leaving out what is plain to anyone."""
    lines = [f"  {name or 'the model'}: {why}" for name, why in reasons.items() if why != OUTPUT]
    return lines[:most] + ([f"  and {len(lines) - most} more"] if len(lines) > most else [])


def moves_text(layers: Sequence[LayerSummary]) -> str:
    counts = Counter(move for layer in layers for move in layer.moves)
    parts = [f"{move} in {counts[move]}" for move in MOVES if counts[move]]
    if removed := sum(layer.removed for layer in layers):
        parts.append(f"{removed} removed")
    return f"Of {len(layers)} layers: {', '.join(parts) or 'none changed'}."


def _moves(plan: Plan, layer: Layer) -> tuple[str, ...]:
    if plan.reads_nothing(layer):
        return tuple(move.name for move in plan.form(layer))
    return tuple(name for name, move in MOVES.items() if move.is_made(plan, layer))
