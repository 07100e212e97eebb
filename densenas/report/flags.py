"""Stored settings as the flags that give them again."""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from densenas.errors import DenseNASError
from densenas.runs import user_code
from densenas.runs.config import CODE_FLAGS, IMAGE_TASKS, Request, preset_values
from densenas.runs.spaces import Space
from densenas.runs.yaml_files import flag_layer
from densenas.shrinking.rule import Rule

Flag = tuple[str, ...]
"""An option, and its value if it takes one."""

_NAMED = ("preset", "scale", "seed", "derive.threshold", "derive.budget", "derive.cost")
_PATHS = {"weights": "--weights", "data.train": "--data", "data.val": "--val"}
_UNNEEDED = ("format", "device", "data.cache", "model", *CODE_FLAGS)
_STATES = (None, "trained", "rescaled")
_RULE_NAME = re.compile(
    r"(threshold-(?P<threshold>.+?)|budget-(?P<budget>.+?)(-(?P<cost>multi-adds|latency)"
    r"(-(?P<runtime>torch|onnx)(-(?P<input_size>[\dx]+))?)?)?)(?P<unrepaired>-unrepaired)?"
)


def flags(wanted: Mapping[str, Any], given: Mapping[str, Any]) -> list[Flag]:
    """For those of the `wanted` settings that are not `given` already."""
    unused = () if wanted.get("task", "sr") in IMAGE_TASKS else ("data", "loss", "scale")
    return [
        flag
        for key, value in wanted.items()
        if key not in _UNNEEDED and key.partition(".")[0] not in unused
        if key not in given or given[key] != value
        if key not in _PATHS or value or given.get(key)
        for flag in _flags_for(key, value)
    ]


def implied(settings: Mapping[str, Any], code: Mapping[str, str]) -> dict[str, Any]:
    """What the space and preset set by themselves. Unknown, and so empty, without their code."""
    if user_code.is_code(settings["space.name"]) and "space.name" not in code:
        return {}
    chosen = {key: settings[key] for key in (*CODE_FLAGS, "preset", "weights")} | dict(code)
    with suppress(DenseNASError):
        config = Request([flag_layer({k: (k, v) for k, v in chosen.items()})]).resolve()
        values = config.flat() | {"preset": "quick", "weights": None}
        if settings.get("model") is None:
            return values
        # Some depend on the model that a training starts from, so those are never implied.
        space = Space(config.space["name"])
        fresh, *others = (preset_values(config.preset, space, state) for state in _STATES)
        varied = {key for own in others for key in own if own[key] != fresh.get(key)}
        return {key: value for key, value in values.items() if key not in {*varied, "scale"}}
    return {}


def rule_settings(folder_name: str) -> dict[str, Any] | None:
    """The rule that a derivation is named for, if a rule made it.

    >>> rule_settings("budget-50pct-latency-onnx-64x36-unrepaired")["derive.input_size"]
    '64x36'
    """
    if (match := _RULE_NAME.fullmatch(folder_name.replace("pct", "%"))) is None:
        return None
    parts: dict[str, Any] = {key: value for key, value in match.groupdict().items() if value}
    rule = Rule(repair=not parts.pop("unrepaired", None), **parts)
    return {f"derive.{key}": value for key, value in rule.model_dump().items()}


def discreet(path: str | Path) -> str:
    """The shortest name for a file from here or from home, which tells least of the machine."""
    path = Path(path).absolute()
    ways = [str(path)]
    with suppress(ValueError):
        near = str(path.relative_to(Path.cwd()))
        ways += [] if near.startswith("~") else [near]
    with suppress(ValueError, RuntimeError):
        ways.append(f"~/{path.relative_to(Path.home())}")
    return min(ways, key=len)


def quoted(word: str) -> str:
    """For a POSIX shell, which is left to expand the ~ of `discreet`.

    >>> print(quoted("~/my photos"), quoted("$(date)"), quoted("33%"))
    ~/'my photos' '$(date)' 33%
    """
    return f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(word)


def _flags_for(key: str, value: Any) -> list[Flag]:
    if key in _PATHS and value:
        paths = value if isinstance(value, list) else [value]
        return [(_PATHS[key], discreet(path)) for path in paths]
    if key in _NAMED:
        return [] if value is None else [(f"--{key.removeprefix('derive.')}", str(value))]
    plain = f"{key}={value}"
    if isinstance(value, str) and flag_layer({}, [plain])[key].value == value:
        return [("--set", plain)]
    return [("--set", f"{key}={json.dumps(value, ensure_ascii=False)}")]
