"""What every command has: its shared options, its session, and its output as text or JSON."""

import functools
import inspect
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from densenas.cli.terminal import TerminalSession, results_only, say, show_json
from densenas.errors import DenseNASError, Stopped
from densenas.runs.configuration.overrides import from_file, from_flags, overlay
from densenas.runs.session import OUT_OF_TIME_FILE

OUT_OF_TIME = 75
"""EX_TEMPFAIL, the customary status for 'try again'."""

Output = tuple[Any, Callable[[], None]]
"""The document for --json, and what prints the result without it."""

# torchrun takes --run for a short form of its own --run-path, hence the second name.
Run = Annotated[Path | None, Option("--run", "--run-dir", metavar="DIR", help="The run folder.")]
_MODEL = "A run folder, model file or shipped model such as x2. Default: the newest run."
ModelName = Annotated[str | None, Option("--model", metavar="MODEL", help=_MODEL)]
_SPACE = "The model's space, if it is your own code."
ModelSpace = Annotated[str | None, Option("--space", metavar="FILE.py:NAME", help=_SPACE)]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1 or mps.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]

# For each option: the configuration key that it sets, its type, its placeholder and its help.
_SETTINGS: dict[str, tuple[str, Any, str, str]] = {
    "space": ("space.name", str, "NAME", "One of 'densenas spaces', or your own as file.py:name."),
    "weights": ("weights", Path, "FILE", "The trained state of that network."),
    "model": ("model", str, "MODEL", "A model file, run folder, shipped or community model."),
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
    "cost": ("derive.cost", str, "NAME", "What the budget counts: params, macs or latency."),
    "runtime": ("derive.runtime", str, "NAME", "Where latency is timed: torch, onnx, openvino."),
    "input_size": ("derive.input_size", str, "WxH", "The input at which latency is measured."),
    "moves": ("derive.moves", str, "A,B", "Of connection, width, heads, branch, rank, tokens."),
    "protect": ("derive.protect", list[str], "NAME", "A module to leave as it is. Repeatable."),
    "samples": ("derive.samples", int, "N", "The most calibration samples. Default: 512."),
    "outputs": ("derive.outputs", str, "KIND", "classes, embeddings... Default: recognised."),
    "repair": ("derive.repair", bool, "--repair/--no-repair", "Layer-wise reconstruction."),
    "from_scratch": ("retrain.from_scratch", bool, "--from-scratch/--inherit", "Start afresh."),
}
TRAINING = ("space", "weights", "task", "preset", "data", "val", "scale", "steps", "seed", "device")
RULE = tuple(name for name, (key, *_) in _SETTINGS.items() if key.startswith("derive."))


def command(*settings: str) -> Callable[[Callable[..., Output]], Callable[..., None]]:
    """Adds `--json`, and for `settings` their options, `--config` and `--set`.

    The function may ask for `given` (what those options say), `session` and `json`. With `--steps`
    comes `--max-time`; with `--order` the command searches, and `--steps` is of both stages.
    The fields of its argument `shared`, a dataclass, are options too.
    """
    options = {name: _annotation(*_SETTINGS[name][1:], _flag(name)) for name in settings}
    if settings:
        options["config"] = _annotation(list[Path], "FILE.yaml", "Settings. Repeatable.")
        options["set"] = _annotation(list[str], "KEY=VALUE", "Any key, as in space.blocks=4.")
    if "steps" in settings:
        explanation = "Save and stop after 90s, 30m, 4h or 3:55:00, with status 75."
        options["max_time"] = _annotation(str, "TIME", explanation)
    options["json"] = _annotation(bool, "--json", "Print one JSON document and nothing else.")

    def decorate(function: Callable[..., Output]) -> Callable[..., None]:
        declared = dict(inspect.signature(function).parameters)
        group = declared["shared"].annotation if "shared" in declared else None
        shared = dict(inspect.signature(group).parameters) if group else {}

        @functools.wraps(function)
        def wrapper(**values: Any) -> None:
            flags = {_SETTINGS[n][0]: (_flag(n), values[n]) for n in settings}
            if "order" in settings:
                flags["search.steps"] = flags["retrain.steps"]
            files = map(from_file, values.get("config") or ())
            given = functools.reduce(overlay, [*files, from_flags(flags, values.get("set") or ())])
            session = TerminalSession(seconds(values.get("max_time"), "--max-time"))
            values |= {"given": given, "session": session}
            values["shared"] = group and group(**{name: values[name] for name in shared})
            try:
                with session.listening(), results_only():
                    document, show = function(**{name: values[name] for name in declared})
            except Stopped as stop:
                session.close_bar()
                if session.run and not session.signal:
                    (session.run / OUT_OF_TIME_FILE).touch()
                again = session.run and f" To go on, repeat the command with --run {session.run}"
                say(f"{stop}{again or ''}", stderr=True)
                raise Exit(128 + session.signal if session.signal else OUT_OF_TIME) from None
            finally:
                session.close_bar()
            show_json(document) if values["json"] else show()
            raise Exit(session.status)

        option = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        supplied = "given", "session", "json", "shared"
        kept = [p for name, p in (declared | shared).items() if name not in supplied]
        added = [option(name, default=None, annotation=kind) for name, kind in options.items()]
        wrapper.__signature__ = inspect.Signature([*kept, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in (*kept, *added)}
        return wrapper

    return decorate


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _annotation(kind: Any, placeholder: str, explanation: str, *flags: str) -> Any:
    """Without `flags`, typer 0.27 would call an option --MODEL after its placeholder."""
    if kind is bool:
        return Annotated[bool | None, Option(placeholder, help=explanation, show_default=False)]
    return Annotated[kind | None, Option(*flags, metavar=placeholder, help=explanation)]


def seconds(duration: str | None, flag: str) -> float:
    if duration is None:
        return math.inf
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", duration):
        parts = (int(part or 0) for part in clock.groups())
        return sum(part * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=True))
    if plain := re.fullmatch(r"(\d*\.?\d+) ?([smhd]?)", duration.lower()):
        return float(plain[1]) * {"m": 60, "h": 3600, "d": 86400}.get(plain[2], 1)
    raise DenseNASError(f"{flag} takes a time such as 90s, 30m, 4h or 3:55:00, not '{duration}'.")
