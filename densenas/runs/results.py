"""What the stages report. Each is stored beside its work, and marks that work as finished."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from densenas.space.genotype import Genotype, States
from densenas.space.wiring import Wiring
from densenas.stored import JsonFile, write_json


@dataclass(frozen=True)
class Size:
    params: int
    multi_adds: int
    connections: int
    full: int
    pointwise: int
    removed_layers: list[str]
    dense_params: int
    dense_multi_adds: int
    dense_connections: int


def size_of(genotype: Genotype, wiring: Wiring) -> Size:
    dense = wiring.dense()
    cost, dense_cost = wiring.cost(genotype), wiring.cost(dense)
    return Size(
        params=cost.params,
        multi_adds=cost.multi_adds,
        connections=genotype.connections,
        full=genotype.count("full"),
        pointwise=genotype.count("pointwise"),
        removed_layers=genotype.removed,
        dense_params=dense_cost.params,
        dense_multi_adds=dense_cost.multi_adds,
        dense_connections=dense.connections,
    )


class Stored:
    """A dataclass that lives in `result.json`."""

    kind: ClassVar[str]

    def save(self, folder: Path) -> None:
        write_json(folder / "result.json", self.kind, asdict(self))  # type: ignore[call-overload]

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        if not (folder / "result.json").is_file():
            return None
        content = JsonFile(folder / "result.json", cls.kind).content
        return cls(**{f.name: content[f.name] for f in fields(cls) if f.name in content})  # type: ignore[arg-type]


@dataclass(frozen=True)
class TrainingResult(Stored):
    kind = "training result"

    model: str
    """Paths are relative to the run folder, which may move."""
    steps: int
    metrics: dict[str, float]
    metrics_at_start: dict[str, float]


@dataclass(frozen=True)
class DerivationResult(Size, Stored):
    kind = "derivation result"

    name: str
    """That of its folder."""
    rule: str
    junctions: dict[str, States]
    shares: dict[str, dict[str, float]]
    model: str | None = None
    """With inherited weights. None where there were none to inherit."""
    metrics: dict[str, float] | None = None
    dense_metrics: dict[str, float] | None = None
    """Of the network that it was derived from, where no search scored that."""
    seconds: float | None = None
    """Latency, where the budget was one of latency."""
    dense_seconds: float | None = None

    @classmethod
    def of(cls, name: str, rule: str, genotype: Genotype, wiring: Wiring, **rest: Any) -> Self:
        rest |= {"junctions": genotype.junctions, "shares": genotype.shares}
        return cls(**asdict(size_of(genotype, wiring)), name=name, rule=rule, **rest)

    def genotype(self, wiring: Wiring) -> Genotype:
        return wiring.genotype(self.junctions, self.shares)


@dataclass(frozen=True)
class Front(Stored):
    kind = "front"

    folder: str
    cost: str
    metric: str
    points: list[dict[str, Any]]
    """From the smallest to dense: `budget`, `params`, `multi_adds`, `connections`, `metrics`,
    and `seconds` where the cost is latency."""
