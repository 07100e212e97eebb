"""What a study holds fixed, what it varies, and what it aims for. All checked before any work."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from densenas.errors import DenseNASError
from densenas.runs.configuration.config import Config
from densenas.runs.configuration.overrides import Given, Overrides, from_file, group, overlay
from densenas.runs.run import Run
from densenas.runs.session import Session
from densenas.shrinking.budget import Budget
from densenas.tune.value_ranges import Range, parse_range, usual_ranges

_RULES = {"derive.threshold", "derive.budget"}
_COMMON_GROUND = {
    "format",
    "preset",
    "space.name",
    "weights",
    "range",
    "model",
    "task",
    "seed",
    "device",
}
"""Trials that differed in these could not be compared, or would differ in nothing."""


class StudySpec:
    """What the user does not give is taken from `stored`, the record of a study that exists."""

    def __init__(
        self,
        given: Overrides,
        ranges_file: Path | None,
        max_params: str | None,
        stored: Mapping[str, Any],
        session: Session,
    ) -> None:
        self._given, self._stored_settings = given, stored.get("settings", {})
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
        self.run = Run(self._base, session)
        self.run.checked_rule()
        if any(key.startswith(("space.", "derive.")) for key in written):
            self.run.check()
        else:
            self.run.check_for_search()  # refuses a budget that would fail every trial

    def config(self, values: Mapping[str, Any], origin: str = "the trial") -> Config:
        drawn = {key: Given(value, origin) for key, value in values.items()}
        return Config.resolve(overlay(self._given, drawn), self._stored_settings)

    def run_with(self, values: Mapping[str, Any]) -> Run:
        changed = {k: v for k, v in self.config(values) if v != getattr(self._base, k)}
        return self.run.but(**changed)

    def merit(self, quality: float) -> float:
        """Signed so that more is better."""
        return quality if self.run.task.higher_is_better else -quality

    def _spend_the_limit(self) -> None:
        """With no other rule, the best network under a limit is the one derived to that limit."""
        rule = self._base.derive
        if self.max_params and (rule.threshold, rule.budget, rule.cost) == (None, None, "params"):
            budget = {"derive.budget": Given(self.max_params, "--max-params")}
            self._given = overlay(self._given, budget)
            self._base = self.config({})

    def _usual_ranges(self) -> Overrides:
        usable = {}
        for key, value in usual_ranges(self._base).items():
            given = Given(value, "the usual ranges")
            with suppress(DenseNASError):  # a space may refuse the sizes around its own
                if key not in self._given and self._range(key, given):
                    usable[key] = given
        if not usable:
            raise DenseNASError("The settings fix all that tune usually varies. Add --ranges FILE.")
        return usable

    def _range(self, key: str, given: Given) -> Range:
        plugin = self._base.plugin
        shared = {*_COMMON_GROUND, *plugin.locations, *plugin.space_options()}
        for fixed in shared & {key, group(key)}:
            raise DenseNASError(f"{given.origin}: all trials share one {fixed}. Take it out.")
        return parse_range(key, given, partial(self._checked, key, given.origin))

    def _checked(self, key: str, origin: str, value: Any) -> Any:
        before, after = self._base.flat(), self.config({key: value}, origin).flat()
        for name, given in self._given.items():
            if given.is_flag and (name == key or before.get(name) != after.get(name)):
                raise DenseNASError(
                    f"{origin}: the range of {key} would override {given.origin}. Keep one."
                )
        return after.get(key)


def _read(path: Path) -> Overrides:
    if not path.is_file():
        raise DenseNASError(f"There is no ranges file at {path}.")
    ranges = from_file(path)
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
