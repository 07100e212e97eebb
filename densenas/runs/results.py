"""What the stages report. Each is stored beside its work, and marks that work as finished."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self

from densenas.graph.cost import Cost
from densenas.space.genotype import Genotype, States
from densenas.stored import JsonFile, write_json


@dataclass(frozen=True)
class NetworkSize:
    params: int
    multi_adds: int
    connections: int
    full: int
    pointwise: int
    removed_layers: list[str]
    dense_params: int
    dense_multi_adds: int
    dense_connections: int

    @staticmethod
    def counted(genotype: Genotype, cost: Cost, dense: Cost) -> "NetworkSize":
        """The connections are those of the latest step that had junctions."""
        while genotype.base and not genotype.junctions:
            genotype = genotype.base
        return NetworkSize(
            params=cost.params,
            multi_adds=cost.multi_adds,
            connections=genotype.connections,
            full=genotype.count("full"),
            pointwise=genotype.count("pointwise"),
            removed_layers=genotype.removed,
            dense_params=dense.params,
            dense_multi_adds=dense.multi_adds,
            dense_connections=genotype.connections + genotype.count("cut"),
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
class DerivationResult(NetworkSize, Stored):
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
    changes: dict[str, Any] = field(default_factory=dict)
    base: dict[str, Any] = field(default_factory=dict)
    """With `junctions` and `shares`, these two are the genotype."""
    fidelity: dict[str, Any] | None = None
    layers: list[dict[str, Any]] = field(default_factory=list)
    """A `LayerSummary` of each."""
    notes: list[str] = field(default_factory=list)
    """The moves that were made, the fidelity and what was pinned, in words."""

    @classmethod
    def of(cls, name: str, rule: str, genotype: Genotype, size: NetworkSize, **rest: Any) -> Self:
        rest |= {"shares": {}, **genotype.to_dict(), **asdict(size)}
        return cls(name=name, rule=rule, **rest)

    @property
    def genotype(self) -> Genotype:
        keys = ("junctions", "shares", "changes", "base")
        return Genotype.from_dict({key: getattr(self, key) for key in keys})

    def drawable(self) -> Any:
        """What `plot` needs of a `Derivation`."""
        return SimpleNamespace(
            layers=[SimpleNamespace(**layer) for layer in self.layers],
            genotype=self.genotype,
            cost=Cost(self.params, self.multi_adds),
            dense_cost=Cost(self.dense_params, self.dense_multi_adds),
        )


@dataclass(frozen=True)
class Front(Stored):
    kind = "front"

    folder: str
    cost: str
    metric: str
    points: list[dict[str, Any]]
    """From the smallest to dense: `budget`, `params`, `multi_adds`, `connections`, `metrics`,
    and `seconds` where the cost is latency."""
