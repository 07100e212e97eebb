"""The commands that make a run's model, front and comparison again, from its stored configs."""

import shlex

from densenas.report.contents import Contents
from densenas.runs import folder, user_code
from densenas.runs.configuration.config import CODE_FLAGS
from densenas.shrinking.config import is_by_rule
from densenas.text import short_names


def repeat(contents: Contents) -> tuple[str, list[str]]:
    """A POSIX script, to run in the run's folder, and what the reader must add to it."""
    derived, training, settings = contents.derived, contents.training, contents.settings
    code = {flag: settings[k] for k, flag in CODE_FLAGS.items() if user_code.is_code(settings[k])}
    caveats = ["Put its folder before each file of your own code."] * (".py:" in str(code))
    commands: list[list[str]] = []
    start = ["--model", folder.START] if settings.get("model") else []

    def add(command: str, stage: str, *flags: str) -> None:
        configs = ([] if commands else [""]) + [f"{stage}/"] * bool(stage)
        found = [name for name in configs if (contents.path / f"{name}config.yaml").exists()]
        if found != configs:
            caveats.append(f"{stage} has no config.yaml: add the flags that it was given.")
        config_flags = [part for name in found for part in ("--config", f"{name}config.yaml")]
        commands.append(
            [command, *config_flags, *flags, *(part for pair in code.items() for part in pair)]
        )

    if contents.search_history:
        add("search", "")
    if derived and (by_rule := is_by_rule(derived.name)):
        add("derive", derived.name, *start)
        caveats += ["Latency is measured, so the wiring may differ."] * bool(derived.seconds)
    if derived and training:
        genotype = [] if by_rule else ["--genotype", f"{derived.name}/genotype.json"]
        add(
            "retrain",
            f"{derived.name}/{training.name}",
            *start,
            *genotype * (not contents.fine_tunes),
        )
    if contents.front:
        add("derive", contents.front["folder"], "--front", *start)
    if comparison := contents.comparison:
        tests = [name for name in comparison["scored_on"] if name != "validation"]
        caveats += ["Put its folder before each --test."] * bool(tests)
        flags = [f"--test={name}" for name in short_names(tests)]
        flags += ["--inherited"] * any(r["name"] == "repaired" for r in comparison["contenders"])
        add("compare", comparison["name"], f"--seeds={len(comparison['seeds'])}", *flags)
    return "\n".join(f"densenas {shlex.join(words)} --run repeat" for words in commands), caveats
