"""What a study varies when the user gives no ranges."""

import math
from typing import Any

from densenas.runs.config import Config
from densenas.runs.narrowing import WIDTH_OPTIONS

RATES = ("search.lr", "search.alpha_lr", "retrain.lr")
RATE_FACTOR = 4
SIZE_OPTIONS = ("blocks", "layers", *WIDTH_OPTIONS)


def usual_ranges(config: Config) -> dict[str, Any]:
    """Around the values of `config`, in the form of a ranges file."""
    values = config.flat()
    ranges: dict[str, Any] = {
        key: {"low": values[key] / RATE_FACTOR, "high": values[key] * RATE_FACTOR, "log": True}
        for key in RATES
    }
    ranges["search.warmup"] = {"low": 0, "high": 0.4}
    if config.derive.threshold is None and config.derive.budget is None:
        ranges["derive.budget"] = {"low": "25%", "high": "75%"}
    if config.weights is None:  # trained weights fit one shape only
        for name, size in config.options.items():
            if name in SIZE_OPTIONS and type(size) is int:
                ranges[f"space.{name}"] = {
                    "low": math.ceil(size / 2),
                    "high": math.ceil(size * 1.5),
                }
    return ranges
