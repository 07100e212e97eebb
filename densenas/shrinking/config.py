"""How a genotype is to be derived."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from densenas.darts.threshold import DEFAULT_THRESHOLD
from densenas.digests import text_digest
from densenas.errors import DenseNASError, suggestion
from densenas.graph.cost import Measure
from densenas.quality.measure import Kind
from densenas.settings import Settings
from densenas.shrinking.budget import Budget
from densenas.shrinking.moves import MOVES
from densenas.space.wiring import Wiring
from densenas.stored import ALL_MOVES_IN_FORMAT_2

CROWDED = 10
"""With this many sources, an even share is no more than the default threshold."""

CROWDED_BUDGET = "50%"


def is_by_rule(name: str) -> bool:
    """Whether this is the `name` of some `Rule`."""
    return name.startswith(("budget", "threshold"))


class Rule(Settings):
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    budget: str | None = None
    cost: Literal["params", "multi-adds", "latency"] = "params"
    runtime: Literal["torch", "onnx", "openvino"] = "torch"
    """In which latency is measured."""
    input_size: str | None = None
    """The input at which latency is measured, such as `640x360` for width and height."""
    target_device: str | None = None
    """Where latency is measured, if not on the device that calibrates."""
    repair: bool = True
    moves: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """What a budget may do, if not every move."""
    protect: tuple[str, ...] = ()
    """The paths of modules that must stay as they are. `*` and `?` are wildcards."""
    samples: Annotated[int, Field(ge=1, le=10**7)] = 512
    """The most samples on which to measure, repair and judge."""
    outputs: Kind | None = None
    """The kind of output, by which quality is measured. By default it is recognised."""

    @field_validator("moves", "protect", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return list(filter(None, map(str.strip, value.split(",")))) if type(value) is str else value

    @field_validator("moves")
    @classmethod
    def _in_order(cls, value: tuple[str, ...] | None) -> tuple[str, ...] | None:
        for name in set(value or ()) - MOVES.keys():
            raise ValueError(f"there is no move {name!r}. {suggestion(name, MOVES)}")
        ordered = tuple(name for name in MOVES if name in (value or MOVES))
        return ordered if len(ordered) < len(MOVES) else None

    @field_validator("cost", mode="before")
    @classmethod
    def _canonical_cost(cls, value: Any) -> Any:
        return "multi-adds" if str(value).lower() == "macs" else value

    @field_validator("budget", mode="before")
    @classmethod
    def _canonical_budget(cls, value: Any) -> str | None:
        return None if value is None else str(Budget.parse(value))

    @field_validator("input_size", mode="before")
    @classmethod
    def _canonical_size(cls, value: Any) -> str | None:
        if value is None:
            return None
        size = str(value).lower().replace("×", "x").replace(" ", "")
        if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){0,2}", size):
            raise ValueError(f"{value!r} is not a size. Give width and height, as in 640x360.")
        if math.prod(map(int, size.split("x"))) > 2**24:
            raise ValueError(f"{size} is more than {2**24:,} pixels. Measure at a smaller size.")
        return size

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.threshold is not None and self.budget is not None:
            raise ValueError("give a threshold or a budget, not both.")
        if self.threshold is not None and self.cost != "params":
            raise ValueError("a cost goes with a budget, not with a threshold.")
        has_all_moves = self.moves in (None, ALL_MOVES_IN_FORMAT_2)
        if self.threshold is not None and not has_all_moves:
            raise ValueError("moves go with a budget, not with a threshold.")
        has_target = self.runtime != "torch" or self.input_size or self.target_device
        if has_target and self.cost != "latency":
            raise ValueError("a runtime, its device and an input size go with the cost 'latency'.")
        unit = self.budget and Budget.parse(self.budget).unit
        if unit == "seconds" and self.cost != "latency":
            raise ValueError(f"the budget {self.budget} is a time, so it needs the cost 'latency'.")
        if unit == "count" and self.cost == "latency":
            raise ValueError("a budget of latency is a share (50%) or a time (20ms).")
        return self

    @property
    def measure(self) -> Measure:
        """The count that goes with the cost. For latency that is MACs."""
        return "params" if self.cost == "params" else "multi_adds"

    @property
    def cost_name(self) -> str:
        return {"params": "parameters", "multi-adds": "MACs"}.get(self.cost, self.cost)

    @property
    def name(self) -> str:
        """Fit for a folder, and different for every rule."""
        parts = ["threshold", str(self.threshold)]
        if self.budget is not None:
            parts = ["budget", self.budget.replace("%", "pct"), self.cost.removesuffix("params")]
        if self.cost == "latency":
            parts += [self.runtime, self.input_size or ""]
        digested = {"moves", "protect", "samples", "outputs", "target_device"}
        if others := self.model_dump(include=digested, exclude_defaults=True):
            parts.append(text_digest([repr(others)])[:8])
        return "-".join(filter(None, [*parts, "" if self.repair else "unrepaired"]))

    def __str__(self) -> str:
        if self.budget is None:
            return f"threshold {self.threshold:g}" if self.threshold is not None else "default"
        return f"budget {self.budget} of {self.cost_name}"

    def resolved(
        self, wiring: Wiring | None, usual_budget: str | None = None
    ) -> tuple[Self, list[str]]:
        """This rule with a threshold or a budget, and what to tell the user of it.

        `wiring` is None for a network with no junctions.
        """
        if wiring is None and self.threshold is not None:
            raise DenseNASError("A threshold needs a searched supernet. Give a budget, as in 50%.")
        if self.threshold is not None or self.budget is not None:
            return self, []
        widest = max(len(j.sources) for j in wiring.junctions.values()) if wiring else 0
        if widest >= CROWDED:
            note = (
                f"A junction has {widest} sources, too many for the threshold rule, so the budget "
                f"is {CROWDED_BUDGET}. Give a budget or a threshold to choose otherwise."
            )
            return self.but(budget=CROWDED_BUDGET), [note]
        if usual_budget is not None:
            return self.but(budget=usual_budget), []
        if wiring is None or self.cost != "params":
            raise DenseNASError(f"Give a budget of {self.cost_name}, such as 50%.")
        return self.but(threshold=DEFAULT_THRESHOLD), []
