"""What a study holds fixed, what it varies, and what it aims for. All checked before any work."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from densenas.errors import DenseNASError
from densenas.runs.config import Config, Request
from densenas.runs.session import Session
from densenas.runs.setup import Setup
from densenas.runs.yaml_files import Given, Layer, file_layer
from densenas.shrinking.budget import Budget
from densenas.tune.ranges import Range, parse_range
from densenas.tune.usual_ranges import usual_ranges

_RULES = {"derive.threshold", "derive.budget"}
_COMMON_GROUND = {
    *("format", "preset", "space.name", "weights", "model", "task", "scale", "seed", "device"),
    *("data.train", "data.val", "data.cache"),
}
"""Trials that differed in these could not be compared, or would differ in nothing."""


class Plan:
    """What the user does not give is taken from `stored`, the record of a study that exists."""

    def __init__(
        self,
        request: Request,
        ranges_file: Path | None,
        max_params: str | None,
        stored: Mapping[str, Any],
        session: Session,
    ) -> None:
        self._request, self._stored_settings = request, stored.get("settings")
        self.max_params = stored.get("max_params") if max_params is None else _count(max_params)
        written = {k: Given(v, "the study") for k, v in stored.get("ranges", {}).items()}
        if ranges_file is not None:
            written = _read(ranges_file)
        self._base = self.config({})
        if not written.keys() & _RULES:
            self._spend_the_limit()
        written = written or self._usual_ranges()
        self.written_ranges = {key: written[key].value for key in sorted(written)}
        self.ranges = {key: self._range(key, written[key]) for key in sorted(written)}
        self.setup = Setup(self._base, session)
        _ = self.setup.way_of_deriving
        self.setup.check()
        if not any(key.startswith(("space.", "derive.")) for key in written):
            _ = self.setup.rule  # refuses a budget that would fail every trial

    def config(self, values: Mapping[str, Any], origin: str = "the trial") -> Config:
        layer = {key: Given(value, origin) for key, value in values.items()}
        return Request([*self._request.layers, layer]).resolve(self._stored_settings)

    def setup_with(self, values: Mapping[str, Any]) -> Setup:
        changed = {k: v for k, v in self.config(values) if v != getattr(self._base, k)}
        return self.setup.but(**changed)

    def merit(self, quality: float) -> float:
        """Signed so that more is better."""
        return quality if self.setup.task.higher_is_better else -quality

    def _spend_the_limit(self) -> None:
        """With no other rule, the best network under a limit is the one derived to that limit."""
        rule = self._base.derive
        if self.max_params and (rule.threshold, rule.budget, rule.cost) == (None, None, "params"):
            budget = {"derive.budget": Given(self.max_params, "--max-params")}
            self._request = Request([*self._request.layers, budget])
            self._base = self.config({})

    def _usual_ranges(self) -> Layer:
        usable = {}
        for key, value in usual_ranges(self._base).items():
            given = Given(value, "the usual ranges")
            with suppress(DenseNASError):  # a space may refuse the sizes around its own
                if key not in self._request.given and self._range(key, given):
                    usable[key] = given
        if not usable:
            raise DenseNASError("The settings fix all that tune usually varies. Add --ranges FILE.")
        return usable

    def _range(self, key: str, given: Given) -> Range:
        for fixed in _COMMON_GROUND & {key, key.partition(".")[0]}:
            raise DenseNASError(f"{given.origin}: all trials share one {fixed}. Take it out.")
        return parse_range(key, given, partial(self._checked, key, given.origin))

    def _checked(self, key: str, origin: str, value: Any) -> Any:
        before, after = self._base.flat(), self.config({key: value}, origin).flat()
        for name, given in self._request.given.items():
            if given.is_flag and (name == key or before.get(name) != after.get(name)):
                raise DenseNASError(
                    f"{origin}: the range of {key} would override {given.origin}. Keep one."
                )
        return after.get(key)


def _read(path: Path) -> Layer:
    if not path.is_file():
        raise DenseNASError(f"There is no ranges file at {path}.")
    ranges = file_layer(path)
    if ranges.keys() >= _RULES:
        origin = ranges["derive.budget"].origin
        raise DenseNASError(f"{origin}: vary the threshold or the budget, not both.")
    return ranges


def _count(text: str) -> int:
    with suppress(ValueError):
        budget = Budget.parse(text)
        if budget.unit == "count" and budget.amount > 1:
            return int(budget.amount)
    raise DenseNASError(f"--max-params takes a count such as 50K or 1.5M, not '{text}'.")
