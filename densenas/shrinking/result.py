"""What a derivation hands back."""

from dataclasses import dataclass, field

from torch import nn

import densenas
from densenas.deploy.latency import Timing
from densenas.graph.cost import Cost
from densenas.quality.fidelity import RUINED, Fidelity
from densenas.shrinking.config import Rule
from densenas.shrinking.summary import LayerSummary, moves_text, pinned_text
from densenas.space.genotype import Genotype
from densenas.text import amount


@dataclass(frozen=True)
class TaskMetric:
    """On the task's validation samples."""

    name: str
    before: float
    after: float
    higher_is_better: bool

    @property
    def is_clearly_worse(self) -> bool:
        """By a tenth."""
        lost = self.before - self.after if self.higher_is_better else self.after - self.before
        return not lost <= 0.1 * abs(self.before)

    @property
    def ruined(self) -> bool:
        """Whether a score has lost a tenth. A loss or an error has no such scale."""
        return self.higher_is_better and self.is_clearly_worse

    def __str__(self) -> str:
        text = f"The task's {self.name} went from {self.before:.4g} to {self.after:.4g}."
        return text + RUINED * self.ruined


@dataclass(frozen=True)
class Derivation:
    """A smaller network, with its genotype and its cost beside the original's. Print it.

    >>> import densenas
    >>> from densenas.search_spaces.asdcn import ASDCN
    >>> supernet = ASDCN(blocks=1, layers=2, channels=4, tail="subpixel")
    >>> found = densenas.derive(supernet, densenas.SuperResolution(), threshold=0.6, repair=False)
    >>> found.genotype.connections, found.dense_cost.params - found.cost.params
    (2, 144)
    """

    model: nn.Module = field(repr=False)
    genotype: Genotype = field(repr=False)
    cost: Cost
    dense_cost: Cost
    rule: Rule
    timing: Timing | None = None
    """Measured under a budget of latency."""
    fidelity: Fidelity | None = None
    layers: tuple[LayerSummary, ...] = field(default=(), repr=False)
    pinned: dict[str, str] = field(default_factory=dict, repr=False)
    """Why a layer or another weight could not be narrowed, by its path."""
    metric: TaskMetric | None = None
    """With a task, its deciding metric before and after."""

    def __str__(self) -> str:
        now, dense = self.cost, self.dense_cost
        lines = []
        for name, measure in (("Parameters", "params"), ("MACs", "multi_adds")):
            after, before = getattr(now, measure), getattr(dense, measure)
            share = after / max(before, 1)
            lines.append(f"{name}: {amount(before)} to {amount(after)} ({share:.1%})")
        if timing := self.timing:
            times = f"{1000 * timing.dense_seconds:.3g} ms to {1000 * timing.seconds:.3g} ms"
            lines.append(f"Latency: {times} ({timing.speed_up:.2f} times as fast)")
        lines += [moves_text(self.layers), *map(str, filter(None, [self.fidelity, self.metric]))]
        if reasons := pinned_text(self.pinned):
            lines += ["Kept at their width:", *reasons]
        return "\n".join(lines)

    def _repr_svg_(self) -> str | None:
        return densenas.plot(self)
