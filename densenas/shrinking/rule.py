"""How a genotype is to be derived."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from densenas.darts.threshold import DEFAULT_THRESHOLD
from densenas.errors import DenseNASError
from densenas.graph.cost import Measure
from densenas.settings import Settings
from densenas.shrinking.budget import Budget
from densenas.shrinking.selection import smallest
from densenas.space.wiring import Wiring

CROWDED = 10
"""With this many sources, an even share is no more than the default threshold."""

CROWDED_BUDGET = "50%"


class Rule(Settings):
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    budget: str | None = None
    cost: Literal["params", "multi-adds", "latency"] = "params"
    runtime: Literal["torch", "onnx"] = "torch"
    """Where latency is measured."""
    input_size: str | None = None
    """The input at which latency is measured, such as `640x360` for width and height."""
    repair: bool = True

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
        if self.cost != "latency" and (self.runtime != "torch" or self.input_size):
            raise ValueError("a runtime and an input size go with the cost 'latency'.")
        unit = self.budget and Budget.parse(self.budget).unit
        if unit == "seconds" and self.cost != "latency":
            raise ValueError(f"the budget {self.budget} is a time, so it needs the cost 'latency'.")
        if unit == "count" and self.cost == "latency":
            raise ValueError("a budget of latency is a share (50%) or a time (20ms).")
        return self

    @property
    def measure(self) -> Measure:
        """What the choice counts. Multiply-adds steer it toward a measured latency too."""
        return "params" if self.cost == "params" else "multi_adds"

    @property
    def name(self) -> str:
        """Fit for a folder, and different for every rule."""
        parts = ["threshold", str(self.threshold)]
        if self.budget is not None:
            parts = ["budget", self.budget.replace("%", "pct"), self.cost.removesuffix("params")]
        if self.cost == "latency":
            parts += [self.runtime, self.input_size or ""]
        return "-".join(filter(None, [*parts, "" if self.repair else "unrepaired"]))

    def __str__(self) -> str:
        if self.budget is None:
            return f"threshold {self.threshold:g}" if self.threshold is not None else "default"
        return f"budget {self.budget} of {'parameters' if self.cost == 'params' else self.cost}"

    def resolved(self, wiring: Wiring, usual_budget: str | None = None) -> tuple[Self, list[str]]:
        """This rule with a threshold or a possible budget, and what to tell the user of it."""
        if self.threshold is not None or self.budget is not None:
            self.refuse_impossible(wiring)
            return self, []
        widest = max(len(junction.sources) for junction in wiring.junctions.values())
        budget = CROWDED_BUDGET if widest >= CROWDED else usual_budget
        if budget is None and self.cost != "params":
            raise DenseNASError(f"The cost '{self.cost}' needs a budget, such as 50%.")
        if budget is None:
            return self.but(threshold=DEFAULT_THRESHOLD), []
        rule, notes = self.but(budget=budget), []
        if widest >= CROWDED:
            notes.append(
                f"A junction has {widest} sources, too many for the threshold rule, so the budget "
                f"is {budget}. Give a budget or a threshold to choose otherwise."
            )
        try:
            rule.refuse_impossible(wiring)
        except DenseNASError:
            if self.cost != "params":
                raise
            note = f"This network cannot go down to the default budget of {budget}, so the "
            return self.but(threshold=DEFAULT_THRESHOLD), [f"{note}threshold rule is used."]
        return rule, notes

    def refuse_impossible(self, wiring: Wiring) -> None:
        """Refuses a budget of parameters or multiply-adds that no genotype meets."""
        if self.budget is None or self.cost == "latency":
            return
        dense = wiring.cost(wiring.dense())[self.measure]
        least = wiring.cost(smallest(wiring, self.measure))[self.measure]
        if least > Budget.parse(self.budget).limit(dense):
            raise DenseNASError(
                f"No genotype meets the {self}. The smallest possible budget is {least} "
                f"({math.ceil(1000 * least / dense) / 10:g}% of the dense network's {dense})."
            )
