"""The commands that make a run's model again, and its front and comparison, in a new run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from densenas import models
from densenas.darts.threshold import DEFAULT_THRESHOLD
from densenas.report.contents import Contents
from densenas.report.flags import Flag, discreet, flags, implied, quoted, rule_settings
from densenas.report.materials import Materials
from densenas.runs import user_code
from densenas.runs.config import CODE_FLAGS, Config
from densenas.runs.start import KEPT
from densenas.tasks.sr.pairs import text_digest

WIDTH = 76
_RULES = ("derive.threshold", "derive.budget")
Command = tuple[str, list[Flag]]


@dataclass(frozen=True)
class Repeat:
    script: str
    caveats: list[str]


def repeat(contents: Contents, materials: Materials) -> Repeat:
    plan = _Plan(contents, materials)
    commands = [*plan.for_the_model(), *plan.for_the_rest()]
    if len(commands) > 1 or commands[0][0] == "retrain":  # which would take the newest run
        run = ("--run", f"runs/repeat-{text_digest([commands])[:4]}")
        commands = [(name, [*own, run]) for name, own in commands]
    return Repeat("\n".join(_wrapped(*command) for command in commands), plan.caveats)


class _Plan:
    def __init__(self, contents: Contents, materials: Materials) -> None:
        self.contents, self.materials = contents, materials
        self.caveats: list[str] = []
        # A setting that is newer than the run had its default.
        self.settings = Config().flat() | contents.settings
        self.code = [self._code(key) for key in CODE_FLAGS if user_code.is_code(self.settings[key])]

    def for_the_model(self) -> list[Command]:
        contents, derived = self.contents, self.contents.derived
        trained = self._training_settings()
        if derived and not (contents.search or contents.search_history):
            return [self._without_a_search(self.settings | trained)]
        rule = rule_settings(derived.name) if derived else None
        if rule and rule["derive.cost"] == "latency":
            self.caveats.append("A budget of latency is measured, so the wiring may differ.")
        commands: list[Command] = []
        # The threshold also decides when a search stops.
        if rule and _threshold(rule) == _threshold(self.settings):
            self.settings |= rule
        elif rule:
            commands.append(("derive", [*self.code, *self._rule_flags(rule)]))
        # `run` takes another recipe, but a comparison would then take it too.
        in_one_go = not trained or (all(map(_is_recipe, trained)) and not contents.comparison)
        if contents.training and rule and not commands and in_one_go:
            self.settings |= trained
            return [("run", self._start(self.settings))]
        if contents.training:
            genotype, own = [] if rule else [self._genotype()], flags(trained, self.settings)
            commands.append(("retrain", [*self.code, *genotype, *own]))
        return [("search", self._start(self.settings)), *commands]

    def for_the_rest(self) -> list[Command]:
        commands: list[Command] = []
        if front := self.contents.front:
            rule = rule_settings(front["folder"].replace("front", "budget-100pct")) or {}
            own = [flag for flag in self._rule_flags(rule) if flag[0] != "--budget"]
            commands.append(("derive", [*self.code, ("--front",), *own]))
        if comparison := self.contents.comparison:
            own = self._rule_flags(rule_settings(comparison["name"]) or {})
            own.append(("--seeds", str(len(comparison["seeds"]))))
            tests = [name for name in comparison["scored_on"] if name != "validation"]
            own += [("--test", discreet(name)) for name in tests]
            if any(row["name"] == "inherited" for row in comparison["contenders"]):
                own.append(("--inherited",))
            commands.append(("compare", [*self.code, *own]))
        return commands

    def _start(self, settings: dict[str, Any], without: tuple[str, ...] = ()) -> list[Flag]:
        """The flags that start a run."""
        wanted = {key: value for key, value in settings.items() if not key.startswith(without)}
        space, task = settings["space.name"], settings["task"]
        named = [("--space", space)] * (not user_code.is_code(space) and "space." not in without)
        named += [("--task", task)] * (task == "distill")
        own = flags(wanted, implied(settings, self.materials.code))
        return [*named, *self.code, *sorted(own, key=lambda flag: flag[0] == "--set")]

    def _without_a_search(self, settings: dict[str, Any]) -> Command:
        if not self.contents.fine_tunes:
            return "retrain", [self._genotype(), *self._start(settings, ("search.", "derive."))]
        name = settings["model"]
        model = name if name in models.NAMES else discreet(self.contents.path / KEPT)
        return "retrain", [
            ("--model", model),
            *self._start(settings, ("search.", "derive.", "space.")),
        ]

    def _training_settings(self) -> dict[str, Any]:
        """Those in which the model's training differs from the run."""
        before, now = self.contents.identity, self.contents.model_identity
        changed = {key: v for key, v in now.items() if v != before.get(key, self.settings.get(key))}
        training, is_lost = self.contents.training, self.materials.setup is None
        unrecorded = self.contents.is_of_images and training and training.places is None
        if changed.pop("data", None) and unrecorded and is_lost:
            self.caveats.append(
                "The run does not record where this training's images were: "
                "put their folder for IMAGES, and add --val if it had one."
            )
            changed["data.train"] = [Path("IMAGES")]
        return changed | self.contents.model_places

    def _rule_flags(self, rule: dict[str, Any]) -> list[Flag]:
        """A threshold displaces a budget and all that goes with it, and a budget a threshold."""
        by_threshold = rule.get("derive.threshold") is not None
        keys = ["derive.threshold", "derive.repair"] if by_threshold else list(rule)
        given = {k: v for k, v in self.settings.items() if k not in _RULES}
        return flags({key: rule[key] for key in keys}, given)

    def _genotype(self) -> Flag:
        assert self.contents.derived is not None
        name = self.contents.derived.name
        file = self.contents.path / name / "genotype.json"
        return "--genotype", "dense" if name == "dense" else discreet(file)

    def _code(self, key: str) -> Flag:
        where, _, name = self.materials.code.get(key, self.settings[key]).rpartition(":")
        if where.endswith(".py") and key not in self.materials.code:
            caveat = f"The run does not record where {where} is: put its folder before it."
            self.caveats += [caveat] * (caveat not in self.caveats)
        return CODE_FLAGS[key], f"{discreet(where) if where.endswith('.py') else where}:{name}"


def _threshold(settings: dict[str, Any]) -> float:
    return settings["derive.threshold"] or DEFAULT_THRESHOLD


def _is_recipe(key: str) -> bool:
    return key.startswith("retrain.")


def _wrapped(command: str, options: list[Flag]) -> str:
    lines = [f"densenas {command}"]
    for option in (" ".join(map(quoted, flag)) for flag in options):
        if len(lines[-1]) + len(option) < WIDTH:
            lines[-1] += f" {option}"
        else:
            lines.append(f"  {option}")
    return " \\\n".join(lines)
