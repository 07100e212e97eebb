"""Budgets as people type them."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

_BUDGET = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d*\.?\d+(?:e[+-]?\d{1,2})?)\s*(%|k|m|g|ms|)")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


@dataclass(frozen=True)
class Budget:
    amount: Decimal
    unit: Literal["share", "count", "seconds"]

    @classmethod
    def parse(cls, value: object) -> "Budget":
        """`33%` or 0.33 is a share of the dense network, `200K` a count, `20ms` a time."""
        match = _BUDGET.fullmatch(str(value).strip().lower())
        if match is None or match[1].startswith("0,"):
            raise ValueError(
                f"{value!r} is not a budget. Give a share (33%), a count (200K) or a time (20ms)."
            )
        number, suffix = Decimal(match[1].replace(",", "")), match[2]
        if suffix == "ms":
            return cls(number / 1000, "seconds")
        if suffix == "%" and number > 100:
            raise ValueError(f"{value} is more than the dense network. Give at most 100%.")
        if suffix == "%":
            return cls(number / 100, "share")
        if not suffix and number <= 1:
            return cls(number, "share")
        return cls(number * _MULTIPLES[suffix], "count")

    def limit(self, dense: float) -> float:
        return float(self.amount * Decimal(dense) if self.unit == "share" else self.amount)

    def __str__(self) -> str:
        if self.unit == "count":
            suffix = next((s for s in "gmk" if self.amount >= _MULTIPLES[s]), "")
            return f"{(self.amount / _MULTIPLES[suffix]).normalize():f}{suffix.upper()}"
        factor, suffix = (100, "%") if self.unit == "share" else (1000, "ms")
        return f"{(self.amount * factor).normalize():f}{suffix}"
