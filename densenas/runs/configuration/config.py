"""The configuration of a run: a preset or its stored settings, under what the user gave."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import Field, create_model, field_validator

from densenas.darts.search import SearchSettings
from densenas.errors import DenseNASError, suggestion
from densenas.graph.nested import tree_map_only
from densenas.runs import user_code
from densenas.runs.configuration import overrides
from densenas.runs.configuration.overrides import Given, Overrides, flatten, group, value_of
from densenas.runs.configuration.spaces import Space
from densenas.runs.configuration.tasks import DEFAULT_TASK, plugin_class
from densenas.settings import SettingError, Settings
from densenas.shrinking.config import Rule
from densenas.stored import FORMAT
from densenas.tasks.plugin import TaskPlugin
from densenas.tasks.value_range import UNIT, ValueRange
from densenas.training.hyperparameters import Rate, TrainSettings

Preset = Literal["smoke", "quick", "paper"]
Flat = Mapping[str, Any]
"""Settings by dotted key."""
_NONE: Flat = {}
CODE_FLAGS = {"space.name": "--space", "task": "--task"}


class RetrainSettings(TrainSettings):
    lr: Rate | Literal["auto"] = 1e-3  # type: ignore[assignment]
    """With `auto`, short trials choose it."""
    from_scratch: bool = False
    keep: Literal["best", "last"] = "best"
    """Which weights: `last` is for what validation cannot see, such as colour."""

    @field_validator("lr", mode="wrap")
    @classmethod
    def _names_both_forms(cls, value: Any, checked: Callable[[Any], Any]) -> Any:
        try:
            return checked(value)
        except ValueError:
            raise ValueError(f"give a number greater than 0, or auto, not {value!r:.60}.") from None


class Config(Settings):
    """The keys that every run has. `of` adds those of the run's task."""

    format: Annotated[int, Field(ge=1, le=FORMAT)] = FORMAT
    preset: Preset = "quick"
    space: dict[str, Any] = Field(default={"name": "asdcb"})
    """`name`, and the space's own options."""
    weights: Path | None = None
    """The trained state of the space's network."""
    range: ValueRange | None = None
    """The values that it was trained on, such as [0, 255]. A task may find them by itself."""
    model: str | None = None
    """The model that `retrain` starts from: a file, a run folder or a shipped name."""
    task: str = DEFAULT_TASK
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    device: str = "auto"
    search: SearchSettings = SearchSettings()
    derive: Rule = Rule()
    retrain: RetrainSettings = RetrainSettings()

    @field_validator("range")
    @classmethod
    def _rises(cls, value: ValueRange | None) -> ValueRange | None:
        if value and value[0] >= value[1]:
            raise ValueError("give the lowest value and then the highest, as in [0, 255].")
        return value

    @staticmethod
    def of(flat: Flat) -> "Config":
        return _with_keys_of(plugin_class(flat["task"]))(**overrides.nest(flat))

    @staticmethod
    def resolve(given: Overrides, stored: Flat = _NONE, task_options: Flat = _NONE) -> "Config":
        """`given` on top of a run's `stored` settings, or else of the preset.

        `task_options` are those of a model that trains on under a task that has none.
        """
        try:
            return _resolve(given, stored, task_options)
        except SettingError as error:
            related = [g for k, g in given.items() if f"{error.key}.".startswith(f"{k}.")]
            related = related or [g for k, g in given.items() if k.startswith(error.key)]
            where = f"{related[-1].origin}: " if related else ""
            raise DenseNASError(f"{where}{_misplaced(error) or error}") from None

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in self.space.items() if key != "name"}

    @property
    def plugin(self) -> TaskPlugin:
        kind = plugin_class(self.task)
        return kind(**{key: getattr(self, key) for key in kind.model_fields})

    def located(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))

    def flat(self) -> dict[str, Any]:
        """As it is stored: by dotted key, and the user's code without its folder."""
        values = self.located()
        return values | {key: user_code.label(values[key]) for key in CODE_FLAGS}

    def defaults(self) -> dict[str, Any]:
        space = {"name": self.space["name"], **Space(self.space["name"]).defaults}
        return self.model_construct(space=space).located()


@cache
def _with_keys_of(plugin: type[TaskPlugin]) -> Any:
    return create_model("Config", __base__=(Config, plugin))


def as_yaml(flat: Flat) -> str:
    values = overrides.nest(flat)
    ordered = {key: values[key] for key in (*Config.model_fields, *values) if key in values}
    return yaml.safe_dump(ordered, sort_keys=False, allow_unicode=True)


def preset_values(name: str, space: Space, state: str | None) -> dict[str, Any]:
    """`state` is `trained` or `rescaled` for a network that does not start afresh."""
    presets = overrides.read_yaml(Path(__file__).with_name("presets.yaml"))
    values = flatten(presets[name]) | flatten(space.preset(name))
    return values | flatten(presets[state]) if state and name != "paper" else values


def absolute(path: Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's may raise)


def _resolve(given: Overrides, stored: Flat, task_options: Flat) -> Config:
    usual = Config().located() | dict(stored)
    code = {key: _code_name(key, given.get(key, Given(usual[key], ""))) for key in CODE_FLAGS}
    space = Space(code["space.name"])
    fields = _with_keys_of(plugin_class(code["task"])).model_fields
    preset = value_of(given, "preset", usual["preset"])
    if preset not in get_args(Preset):
        problem = f"there is no preset {preset!r}. {suggestion(str(preset), get_args(Preset))}"
        raise SettingError("preset", problem)
    if (preset, space.name) != (stored.get("preset"), stored.get("space.name")):
        stored = preset_values(preset, space, "trained" if value_of(given, "weights") else None)
    for key in given:
        if group(key) not in fields and group(key) in plugin_class().model_fields:
            raise SettingError(key, f"this does not apply, as {code['task']} brings its own data.")
    base = {k: Given(v, "") for k, v in stored.items() if group(k) in fields and k != "format"}
    if stored.get("weights") and "range" not in stored:  # Format 1 took all weights for 0..1.
        base["range"] = Given(UNIT, "")
    # A group whose keys are all commented out is no error.
    groups = {key for key in fields if isinstance(fields[key].default, Settings | dict)}
    given = {key: g for key, g in given.items() if not (key in groups and g.value is None)}
    config = Config.of({key: g.value for key, g in overrides.overlay(base, given).items()} | code)
    space = Space(code["space.name"], config.plugin.space_options() or task_options)
    options = space.checked(config.options)
    values = tree_map_only(Path, absolute, config.model_dump())
    return config.but(**values | {"space": {"name": code["space.name"]} | options})


def _code_name(key: str, given: Given) -> str:
    if not isinstance(given.value, str):
        raise SettingError(key, f"expected a name, not {given.value!r}.")
    if user_code.is_code(given.value) and not given.is_flag:
        raise user_code.must_repeat(CODE_FLAGS[key], given.value)
    return given.value


def _misplaced(error: SettingError) -> str | None:
    """For a key that was given without its group."""
    known = [*_with_keys_of(plugin_class())().flat(), "space.blocks", "space.layers"]
    keys = [key for key in (*known, "space.channels") if key.endswith(f".{error.key}")]
    meant = " or ".join(f"'{key}'" for key in keys if error.problem.startswith("unknown"))
    return f"{error.key}: unknown key. Did you mean {meant}?" if meant else None
