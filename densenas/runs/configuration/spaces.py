"""Finding a search space by name, and building it from checked options."""

import copy
import inspect
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, create_model
from torch import nn

from densenas.errors import DenseNASError, suggestion
from densenas.runs import user_code
from densenas.runs.configuration.overrides import read_yaml
from densenas.runs.model_files import community
from densenas.settings import SettingError, Settings

MAX_PARAMETERS = 200_000_000
MAX_TENSORS = 10_000


def installed_spaces() -> list[str]:
    return sorted(entry_points(group="densenas.spaces").names)


def installed_name(factory: type) -> str | None:
    place = f"{factory.__module__}:{factory.__qualname__}"
    return next((e.name for e in entry_points(group="densenas.spaces") if e.value == place), None)


class Space:
    """A module, or a class or function that makes one.

    Its arguments are the space's options, apart from those that the task sets: `task_options`.
    """

    def __init__(self, name: str, task_options: Mapping[str, Any] = {}) -> None:
        self.name = user_code.label(name)
        if user_code.is_code(name):
            self.factory = user_code.load(name)
        elif name == community.SPACE:
            self.factory = community.build
        elif name in installed_spaces():
            self.factory = entry_points(group="densenas.spaces")[name].load()
        else:
            hint = suggestion(name, installed_spaces())
            raise DenseNASError(f"There is no space '{name}'. {hint} Your own is file.py:name.")
        if not callable(self.factory):
            raise DenseNASError(f"{name} is neither a module nor something that makes one.")
        parameters = _parameters(self.factory)
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        self._parameters = {each.name: each for each in parameters if each.kind in named}
        self._fixed = {k: v for k, v in task_options.items() if k in self._parameters}

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.factory) or "").partition("\n")[0]

    @property
    def defaults(self) -> dict[str, Any]:
        """The options whose defaults can be written down."""
        return {
            name: parameter.default
            for name, parameter in self._parameters.items()
            if name not in self._fixed and isinstance(parameter.default, bool | int | float | str)
        }

    def preset(self, name: str) -> Mapping[str, Any]:
        """From the attribute `presets`: a mapping, or the path of a YAML file."""
        presets: Any = getattr(self.factory, "presets", {})
        return (read_yaml(presets) if isinstance(presets, Path) else presets).get(name, {})

    def checked(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """`options` in the types that the space declares, with its defaults filled in."""
        known = [name for name in self._parameters if name not in self._fixed]
        for name in options.keys() & self._fixed if self._takes_any else options.keys() - known:
            hint = f"Use the key '{name}'." if name in self._fixed else suggestion(name, known)
            raise SettingError(f"space.{name}", f"unknown key for the space {self.name}. {hint}")
        values = {**options, **self._fixed}
        for name, parameter in self._parameters.items():
            if parameter.default is parameter.empty and name not in values:
                raise SettingError(f"space.{name}", f"a value is required. Add --set space.{name}=")
        checked = {name: self._validated(name, value) for name, value in values.items()}
        return self.defaults | {name: checked[name] for name in options}

    def build(self, options: Mapping[str, Any]) -> nn.Module:
        if isinstance(self.factory, nn.Module):
            return copy.deepcopy(self.factory)
        arguments = self.checked(options) | self._fixed
        if any(self.defaults.get(name) != value for name, value in options.items()):
            self._refuse_absurd(arguments)
        try:
            model = self.factory(**arguments)
        except Exception as error:
            raise DenseNASError(f"{self.name} failed: {type(error).__name__}: {error}") from error
        if not isinstance(model, nn.Module):
            raise DenseNASError(f"{self.name} made a {type(model).__name__}, not an nn.Module.")
        return model

    def _validated(self, name: str, value: Any) -> Any:
        annotation = self._parameters[name].annotation if name in self._parameters else ""
        if annotation is inspect.Parameter.empty or isinstance(annotation, str):
            return value
        try:
            option: Any = create_model("Option", __base__=_Option, value=(annotation, ...))
            return option(value=value).value
        except SettingError as error:
            key = name if name in self._fixed else f"space.{name}"
            raise SettingError(key, error.problem) from None

    def _refuse_absurd(self, arguments: dict[str, Any]) -> None:
        """A trial on the meta device takes no memory. Other faults show in the real build."""
        sizes: list[int] = []

        def count(_: nn.Module, name: str, parameter: nn.Parameter) -> None:
            sizes.append(parameter.numel())
            if len(sizes) > MAX_TENSORS or sum(sizes) > MAX_PARAMETERS:
                raise _TooLarge

        hook = nn.modules.module.register_module_parameter_registration_hook
        try:
            with hook(count), suppress(Exception), torch.device("meta"):
                self.factory(**arguments)
        except _TooLarge:
            raise DenseNASError(
                f"With these options {self.name} has over {MAX_PARAMETERS:,} parameters or "
                f"{MAX_TENSORS:,} weight tensors. Make it narrower or shallower."
            ) from None


class _TooLarge(BaseException):
    """Not an `Exception`, so that a space's own handlers let it pass."""


class _Option(Settings):
    model_config = ConfigDict(arbitrary_types_allowed=True, use_attribute_docstrings=False)


def _parameters(factory: Any) -> list[inspect.Parameter]:
    if isinstance(factory, nn.Module):
        return []
    signature = inspect.signature(factory)
    with suppress(NameError):  # annotations that exist only for type checkers
        signature = inspect.signature(factory, eval_str=True)
    return list(signature.parameters.values())
