"""The base of every validated group of settings."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from densenas.errors import DenseNASError, suggestion


class SettingError(DenseNASError):
    """A bad key or value. `key` is its dotted path, so that a caller can say where it was set."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key = key
        self.problem = problem


class Settings(BaseModel):
    """Frozen settings that refuse unknown keys and bad values with a `SettingError`."""

    model_config: ClassVar[ConfigDict] = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _explained(error, type(self)) from None

    # Otherwise pydantic calls __init__ for nested groups, and errors lose their path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @field_validator("*", mode="before")
    @classmethod
    def _truth_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        expected = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and expected is not Any and "bool" not in str(expected):
            raise ValueError(f"{str(value).lower()} is not a value for this setting.")
        return value

    def but(self, **changes: Any) -> Self:
        """A validated copy with some values changed."""
        return type(self)(**{**dict(self), **changes})


def _explained(error: ValidationError, settings: type[BaseModel]) -> SettingError:
    first = error.errors()[0]
    path = [str(part) for part in first["loc"]]
    if first["type"] == "extra_forbidden":
        problem = f"unknown key. {suggestion(path[-1], _keys_at(settings, path[:-1]))}"
    elif first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        problem = "a value is required."
    elif first["type"] == "model_type":
        problem = f"expected a group of keys, not {first['input']!r:.60}."
    else:
        problem = f"{first['msg'].removeprefix('Input ')}, not {first['input']!r:.60}."
    return SettingError(".".join(path), problem)


def _keys_at(settings: Any, path: list[str]) -> Mapping[str, Any]:
    fields = getattr(settings, "model_fields", {})
    return _keys_at(fields[path[0]].annotation, path[1:]) if path and fields else fields
