"""The values that a study may give to one key: a list of choices, or an interval."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from densenas.errors import DenseNASError
from densenas.runs.configuration.config import Config
from densenas.runs.configuration.overrides import Given
from densenas.runs.stages.compare import WIDTH_OPTIONS
from densenas.settings import SettingError, Settings
from densenas.shrinking.budget import Budget

RATES = ("search.lr", "search.alpha_lr", "retrain.lr")
RATE_FACTOR = 4
SIZE_OPTIONS = ("blocks", "layers", *WIDTH_OPTIONS)
_BUDGET_UNITS = {"share": (100, "%"), "seconds": (1000, "ms"), "count": (1, "")}


@dataclass(frozen=True)
class Choices:
    """Optuna draws an index, since it takes only scalars as choices."""

    values: list[Any]

    @property
    def distribution(self) -> BaseDistribution:
        return CategoricalDistribution(range(len(self.values)))

    def value(self, drawn: float) -> Any:
        return self.values[int(drawn)]

    def drawn(self, value: Any) -> int:
        return self.values.index(value)


@dataclass(frozen=True)
class Interval:
    distribution: FloatDistribution | IntDistribution
    unit: str = ""

    def value(self, drawn: float) -> Any:
        span = self.distribution
        if isinstance(span, FloatDistribution):  # three digits are as good, and can be read
            digits = 3 if span.step is None else 12
            drawn = min(max(float(f"{drawn:.{digits}g}"), span.low), span.high)
        return f"{drawn:.12g}{self.unit}" if self.unit else drawn

    def drawn(self, value: Any) -> float:
        return float(value.removesuffix(self.unit)) if self.unit else value


Range = Choices | Interval


class _Bounds(Settings):
    low: float | str
    high: float | str
    log: bool = False
    step: float | str | None = None


def parse_range(key: str, given: Given, checked: Callable[[Any], Any]) -> Range:
    """`checked` refuses a value that the key cannot take, and returns others in the key's type."""
    try:
        if isinstance(given.value, list) and given.value:
            for value in given.value:
                checked(value)
            return Choices(given.value)
        if not isinstance(given.value, dict):
            raise ValueError("expected choices, as in [1, 2], or bounds, as in {low: 1, high: 4}.")
        bounds = _Bounds(**{str(name): value for name, value in given.value.items()})
        low, high = checked(given.value["low"]), checked(given.value["high"])
        if key == "derive.budget":
            return _budgets(bounds)
        if not {type(low), type(high)} <= {int, float}:
            raise ValueError("this is not a number. List its choices, as in [a, b].")
        return _interval(low, high, bounds.step, bounds.log)
    except (ValueError, SettingError) as error:
        raise DenseNASError(f"{given.origin}: {key}: {error}") from None


def usual_ranges(config: Config) -> dict[str, Any]:
    """Around the values of `config`, in the form of a ranges file."""
    values = config.flat()
    ranges: dict[str, Any] = {
        key: {"low": values[key] / RATE_FACTOR, "high": values[key] * RATE_FACTOR, "log": True}
        for key in RATES
        if values[key] != "auto"
    }
    ranges["search.warmup"] = {"low": 0, "high": 0.4}
    if config.derive.threshold is None and config.derive.budget is None:
        ranges["derive.budget"] = {"low": "25%", "high": "75%"}
    if config.weights is None:  # trained weights fit one shape only
        for name, size in config.options.items():
            if name in SIZE_OPTIONS and type(size) is int:
                low, high = math.ceil(size / 2), math.ceil(size * 1.5)
                ranges[f"space.{name}"] = {"low": low, "high": high}
    return ranges


def _budgets(bounds: _Bounds) -> Interval:
    budgets = [Budget.parse(b) for b in (bounds.low, bounds.high, bounds.step) if b is not None]
    if len({budget.unit for budget in budgets}) > 1:
        raise ValueError("give all as shares (33%), all as counts (50K) or all as times (20ms).")
    factor, unit = _BUDGET_UNITS[budgets[0].unit]
    low, high, *step = ((float if unit else int)(budget.amount * factor) for budget in budgets)
    return _interval(low, high, step[0] if step else None, bounds.log, unit)


def _interval(low: Any, high: Any, step: Any, log: bool, unit: str = "") -> Interval:
    whole = isinstance(low, int) and isinstance(high, int)
    if low >= high:
        raise ValueError("low must be less than high.")
    if log and (low <= 0 or step is not None):
        raise ValueError("with log, low must be above zero, and there can be no step.")
    if step is not None:
        if isinstance(step, str) or step <= 0 or (whole and step % 1):
            raise ValueError(f"step must be a {'whole ' * whole}number above zero.")
        if round((high - low) / step, 9) % 1:
            raise ValueError("high is not a whole number of steps from low. Change one of them.")
    if whole:
        return Interval(IntDistribution(low, high, log, int(step or 1)), unit)
    return Interval(FloatDistribution(low, high, log, step), unit)
