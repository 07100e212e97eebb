"""The configuration of a run: preset or stored settings, then the file, then the flags."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import Field

from densenas.darts.search import SearchSettings
from densenas.errors import DenseNASError, suggestion
from densenas.runs import user_code
from densenas.runs.spaces import Space
from densenas.runs.yaml_files import Given, Layer, flatten, nest, read_yaml
from densenas.settings import SettingError, Settings
from densenas.shrinking.rule import Rule
from densenas.stored import FORMAT
from densenas.tasks.sr.settings import DataSettings, LossSettings
from densenas.training.settings import TrainSettings

Preset = Literal["smoke", "quick", "paper"]
IMAGE_TASKS = ("sr", "distill")
CODE_FLAGS = {"space.name": "--space", "task": "--task"}

# Giving one of these drops those of an earlier layer that could not go with it.
_DISPLACES = {
    "derive.threshold": ["derive.budget", "derive.cost", "derive.runtime", "derive.input_size"],
    "derive.budget": ["derive.threshold"],
}


class RetrainSettings(TrainSettings):
    from_scratch: bool = False


class Config(Settings):
    format: Annotated[int, Field(ge=1, le=FORMAT)] = FORMAT
    preset: Preset = "quick"
    space: dict[str, Any] = Field(default={"name": "asdcb"})
    """`name`, and the space's own options."""
    weights: Path | None = None
    """The trained state of the space's network."""
    model: str | None = None
    """The model that `retrain` starts from: a file, a run folder or a shipped name."""
    task: str = "sr"
    scale: Annotated[int, Field(ge=2, le=8)] = 2
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    device: str = "auto"
    data: DataSettings = DataSettings()
    loss: LossSettings = LossSettings()
    search: SearchSettings = SearchSettings()
    derive: Rule = Rule()
    retrain: RetrainSettings = RetrainSettings()

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in self.space.items() if key != "name"}

    @property
    def image_scale(self) -> int | None:
        return self.scale if self.task in IMAGE_TASKS else None

    def flat(self) -> dict[str, Any]:
        """As it is stored: by dotted key, with code named but not located."""
        values = flatten(self.model_dump(mode="json"))
        return values | {key: user_code.label(values[key]) for key in CODE_FLAGS}

    def to_yaml(self) -> str:
        return as_yaml(self.flat())


def as_yaml(flat: Mapping[str, Any]) -> str:
    values = nest(flat)
    unused = () if values["task"] in IMAGE_TASKS else ("scale", "data", "loss")
    ordered = {key: values[key] for key in Config.model_fields if key not in unused}
    return yaml.safe_dump(ordered, sort_keys=False, allow_unicode=True)


@dataclass(frozen=True)
class Request:
    """The settings that the user gave: layers, of which a later beats an earlier."""

    layers: Sequence[Layer] = field(default_factory=list)

    @property
    def given(self) -> Layer:
        return {key: given for layer in self.layers for key, given in layer.items()}

    def value(self, key: str, default: Any = None) -> Any:
        return self.given[key].value if key in self.given else default

    def resolve(self, stored: Mapping[str, Any] | None = None) -> Config:
        """On top of a run's `stored` settings, or else of the preset."""
        try:
            return self._resolve(stored or {})
        except SettingError as error:
            related = [g for k, g in self.given.items() if f"{error.key}.".startswith(f"{k}.")]
            related = related or [g for k, g in self.given.items() if k.startswith(error.key)]
            where = f"{related[-1].origin}: " if related else ""
            raise DenseNASError(f"{where}{_in_a_group(error.key) or error}") from None

    def _resolve(self, stored: Mapping[str, Any]) -> Config:
        name = self._code_name("space.name", stored.get("space.name", "asdcb"))
        task = self._code_name("task", stored.get("task", "sr"))
        if task not in IMAGE_TASKS:
            self._check_own_task(task)
        space = Space(name)
        preset = self.value("preset", stored.get("preset", "quick"))
        if preset not in get_args(Preset):
            problem = f"there is no preset {preset!r}. {suggestion(str(preset), get_args(Preset))}"
            raise SettingError("preset", problem)
        if any(
            "format" in la and la.get("preset", Given(preset, "")).value != preset
            for la in self.layers
        ):
            raise SettingError(
                "preset",
                "the file is a run's whole configuration, and leaves a preset nothing to set.",
            )
        values = dict(stored)
        if (preset, space.name) != (stored.get("preset"), stored.get("space.name")):
            state = None if self.value("weights") is None else "trained"
            values = preset_values(preset, space, state)
        for layer in self.layers:
            _apply(layer, values)
        config = Config(**nest(values | {"space.name": name, "task": task}))
        data = config.data
        return config.but(
            space={"name": name} | space.checked(config.options, config.image_scale),
            weights=absolute(config.weights),
            data=data.but(
                train=[absolute(folder) for folder in data.train],
                val=absolute(data.val),
                cache=absolute(data.cache),
            ),
        )

    def _code_name(self, key: str, stored: str) -> str:
        given = self.given.get(key, Given(stored, "the run"))
        if not isinstance(given.value, str):
            raise SettingError(key, f"expected a name, not {given.value!r}.")
        if user_code.is_code(given.value) and not given.is_flag:
            raise user_code.must_repeat(CODE_FLAGS[key], given.value)
        return given.value

    def _check_own_task(self, task: str) -> None:
        if not user_code.is_code(task):
            hint = suggestion(task, IMAGE_TASKS)
            raise SettingError("task", f"there is no task '{task}'. {hint} Yours is file.py:name.")
        for key in self.given:
            if key.partition(".")[0] in ("data", "loss", "scale"):
                raise SettingError(key, f"this is for images, and {task} brings its own data.")


def _in_a_group(key: str) -> str | None:
    """For a key that was given without its group."""
    known = [*Config().flat(), *(f"space.{name}" for name in ("blocks", "layers", "channels"))]
    meant = " or ".join(f"'{full}'" for full in known if full.endswith(f".{key}"))
    return f"{key}: unknown key. Did you mean {meant}?" if meant else None


def preset_values(name: str, space: Space, state: str | None) -> dict[str, Any]:
    """`state` is `trained` or `rescaled` for a network that does not start afresh."""
    presets = read_yaml(Path(__file__).with_name("presets.yaml"))
    values = flatten(presets[name]) | flatten(space.preset(name))
    return values | flatten(presets[state]) if state and name != "paper" else values


def _apply(layer: Layer, values: dict[str, Any]) -> None:
    groups = {key.partition(".")[0] for key in Config().flat() if "." in key}
    for key, given in layer.items():
        if given.value is not None:
            for displaced in _DISPLACES.get(key, []):
                values.pop(displaced, None)
    if "derive.cost" in layer and layer["derive.cost"].value != "latency":
        values.pop("derive.runtime", None)
        values.pop("derive.input_size", None)
    # A group whose keys are all commented out is no error.
    values |= {k: g.value for k, g in layer.items() if not (k in groups and g.value is None)}


def absolute(path: Path | None) -> Path | None:
    return path and Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's may raise)
