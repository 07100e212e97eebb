"""Options that several commands share, and the request that they add up to."""

import functools
import inspect
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from densenas.errors import DenseNASError

Command = TypeVar("Command", bound=Callable[..., None])

# torchrun takes --run for a short form of its own --run-path, hence the second name.
Run = Annotated[Path | None, Option("--run", "--run-dir", metavar="DIR", help="The run folder.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
MaxTime = Annotated[
    str | None,
    Option(metavar="TIME", help="Save and stop after 90s, 30m, 4h or 3:55:00, with status 75."),
]
Tests = Annotated[
    list[Path] | None,
    Option("--test", metavar="DIR", help="Also score finished networks here. Repeatable."),
]
ModelName = Annotated[
    str | None,
    Option(
        "--model",
        metavar="MODEL",
        help="A run folder, model file or shipped model such as x2. Default: the newest run.",
    ),
]
ModelSpace = Annotated[
    str | None,
    Option("--space", metavar="FILE.py:NAME", help="The model's space, if it is your own code."),
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1 or mps.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]

# For each option: the configuration key that it sets, its type, its placeholder and its help.
_SETTINGS: dict[str, tuple[str, Any, str, str]] = {
    "space": ("space.name", str, "NAME", "One of 'densenas spaces', or your own as file.py:name."),
    "weights": ("weights", Path, "FILE", "The trained state of that network."),
    "model": ("model", str, "MODEL", "Train on from a model file, run folder or shipped model."),
    "task": ("task", str, "NAME", "sr (default), distill, or your own as file.py:name."),
    "preset": ("preset", str, "NAME", "smoke, quick (default) or paper."),
    "data": ("data.train", list[Path], "DIR", "Training images. Repeatable."),
    "val": ("data.val", Path, "DIR", "Validation images. Default: a few held back."),
    "scale": ("scale", int, "N", "The enlargement: 2 (default), 3 or 4."),
    "seed": ("seed", int, "N", "The random seed."),
    "device": ("device", str, "NAME", "auto (default), cpu, cuda, cuda:1 or mps."),
    "steps": ("retrain.steps", int, "N", "Steps of each stage."),
    "order": ("search.order", int, "1|2", "First- or second-order DARTS."),
    "threshold": ("derive.threshold", float, "T", "Cut connections with a share under T."),
    "budget": ("derive.budget", str, "B", "A share of dense (33%), a count (200K) or 20ms."),
    "cost": ("derive.cost", str, "NAME", "What the budget counts: params, multi-adds or latency."),
    "runtime": ("derive.runtime", str, "NAME", "Where latency is measured: torch or onnx."),
    "input_size": ("derive.input_size", str, "WxH", "The input at which latency is measured."),
    "repair": ("derive.repair", bool, "--repair/--no-repair", "Refit the weights that are kept."),
    "from_scratch": ("retrain.from_scratch", bool, "--from-scratch/--inherit", "Start afresh."),
}
NETWORK = ("space", "weights", "task", "preset")
TRAINING = (*NETWORK, "data", "val", "scale", "steps", "seed", "device")
RULE = ("threshold", "budget", "cost", "runtime", "input_size", "repair")


def settings(*names: str) -> Callable[[Command], Command]:
    """Replaces a command's `request` parameter by these options, `--config` and `--set`.

    A command that has `--order` searches, and its `--steps` is of both stages.
    """
    options = {name: _annotation(*_SETTINGS[name][1:]) for name in names}
    options["config"] = _annotation(Path, "FILE.yaml", "A configuration file. Flags beat it.")
    options["set"] = _annotation(list[str], "KEY=VALUE", "Any key, as in space.blocks=4.")

    def decorate(command: Any) -> Any:
        @functools.wraps(command)
        def with_request(**values: Any) -> None:
            from densenas.runs.config import Request
            from densenas.runs.yaml_files import file_layer, flag_layer

            flags = {_SETTINGS[n][0]: (f"--{n.replace('_', '-')}", values.pop(n)) for n in names}
            if "order" in names:
                flags["search.steps"] = flags["retrain.steps"]
            file, flagged = values.pop("config"), flag_layer(flags, values.pop("set") or ())
            command(request=Request([file_layer(file) if file else {}, flagged]), **values)

        keyword = inspect.Parameter.KEYWORD_ONLY
        own = inspect.signature(command).parameters.values()
        parameters = [
            *(
                inspect.Parameter(n, keyword, default=None, annotation=a)
                for n, a in options.items()
            ),
            *(p.replace(kind=keyword) for p in own if p.name != "request"),
        ]
        with_request.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_request.__annotations__ = {p.name: p.annotation for p in parameters}
        return with_request

    return decorate


def _annotation(kind: Any, placeholder: str, explanation: str) -> Any:
    if kind is bool:
        return Annotated[bool | None, Option(placeholder, help=explanation, show_default=False)]
    return Annotated[kind | None, Option(metavar=placeholder, help=explanation)]


def seconds(duration: str | None) -> float:
    if duration is None:
        return math.inf
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", duration):
        parts = (int(part or 0) for part in clock.groups())
        return sum(part * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=True))
    if plain := re.fullmatch(r"(\d*\.?\d+) ?([smhd]?)", duration.lower()):
        return float(plain[1]) * {"m": 60, "h": 3600, "d": 86400}.get(plain[2], 1)
    raise DenseNASError(
        f"--max-time takes a time such as 90s, 30m, 4h or 3:55:00, not '{duration}'."
    )
