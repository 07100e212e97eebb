"""A run that trains on from a model, which decides its space and options."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from densenas.digests import file_digest
from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.runs import folder, user_code
from densenas.runs.blueprint import Blueprint
from densenas.runs.config import Config, absolute, preset_values
from densenas.runs.model_file import ModelFile, is_shipped, model_name, model_path
from densenas.runs.overrides import Overrides, group, value_of
from densenas.runs.results import DerivationResult
from densenas.runs.run import Run
from densenas.runs.session import Session
from densenas.runs.spaces import Space
from densenas.space.genotype import Genotype

_RATES = ("retrain.optimizer", "retrain.lr")


def fine_tuning(path: Path | None, given: Overrides, session: Session) -> tuple[Run, ModelFile]:
    stored, asked = folder.stored(path), value_of(given, "model")
    name = stored["model"] if asked is None else model_name(str(asked), None, session)
    place = name if is_shipped(name) else str(absolute(Path(name)))
    is_gone = not is_shipped(name) and not Path(place).exists()
    wants_copy = place == stored.get("model") and (asked is None or is_gone)
    if path and wants_copy and (path / folder.START).exists():
        file = path / folder.START
    else:
        file = model_path(name if is_gone else place)
    space = given.get("space.name")  # Only a flag may name code to run.
    model = ModelFile.open(file, str(space.value) if space and space.is_flag else None)
    if stored and folder.stored(path, "identity").get("model") != file_digest(file)[:16]:
        fix = ", or drop --model to go on with it" if stored.get("model") else ""
        raise DenseNASError(f"{path} did not start from this model. Use another --run{fix}.")
    run = Run(_config(model.blueprint, stored, given).but(model=place), session, file)
    _refuse_contradictions(run, model.blueprint, given)
    is_embedded = not any(run.config.flat()[key] for key in run.plugin.locations[:1])
    if is_embedded and run.task.trained_on and not {*model.trained_on} <= {*run.task.trained_on}:
        session.note("With no --data this trains on the task's embedded data, not on the model's.")
    return run, model


def keep_start(run: Run, model: ModelFile) -> DerivationResult:
    """Copies the model into the run, as a derivation, so that all else treats it as one."""
    copy = run.path / folder.START
    genotype = copy.with_name("genotype.json")
    if not copy.exists():
        with atomic(copy) as partial:
            shutil.copyfile(str(run.start), partial)
    if not genotype.exists():
        model.genotype.save(genotype)
    elif Genotype.load(genotype) != model.genotype:
        raise DenseNASError(
            f"{genotype} was edited, but a model's weights fit only its own genotype.\n"
            "Move the file, and train it with 'densenas retrain --space NAME --genotype FILE'."
        )
    name = copy.parent.name
    derived = DerivationResult.of(
        name, "the model", model.genotype, model.wiring, model=folder.START
    )
    if not DerivationResult.find(copy.parent):
        derived.save(copy.parent)
    return derived


def _config(blueprint: Blueprint, stored: Mapping[str, Any], given: Overrides) -> Config:
    shape = blueprint.task_options

    def defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
        same = all(settings.get(key, own) == own for key, own in shape.items())
        state = None if settings["retrain.from_scratch"] else "trained" if same else "rescaled"
        values = preset_values(settings["preset"], Space(blueprint.space), state)
        kept = {key: value for key, value in values.items() if group(key) != "space"}
        return kept | {"retrain.from_scratch": False}

    preset = {"preset": value_of(given, "preset", stored.get("preset", "quick"))}
    network = {f"space.{key}": value for key, value in blueprint.options.items()}
    network |= {"space.name": user_code.label(blueprint.space), **shape}
    space = given.get("space.name")
    if space and user_code.label(str(space.value)) != network["space.name"]:
        raise DenseNASError(
            f"{space.origin}: the model's space is {network['space.name']}, not {space.value}."
        )
    suited = defaults(Config.resolve(given, {**network, **stored, **preset}, shape).flat())
    # Where the run took the default rates, this training takes those that suit it.
    rates = {key: value for key, value in suited.items() if key in _RATES}
    took_defaults = stored and all(stored[key] == defaults(stored).get(key) for key in rates)
    base = {**stored, **(rates if took_defaults else {})} if stored else suited | network
    return Config.resolve(given, base | preset, shape)


def _refuse_contradictions(run: Run, blueprint: Blueprint, given: Overrides) -> None:
    if run.plugin.space_options().keys() - blueprint.task_options.keys():
        raise DenseNASError(
            f"{run.config.model} was not made for the task {run.config.task}. Add its task as "
            "--task file.py:name."
        )
    own = Space(blueprint.space, blueprint.task_options).checked(blueprint.options)
    for option, value in run.config.options.items():
        if (asked := given.get(f"space.{option}")) and value != own.get(option):
            raise DenseNASError(
                f"{asked.origin}: the model has space.{option} = {own.get(option)}, not {value}. "
                "Drop it, or search for another network with 'densenas run'."
            )
    for key in given:  # A file may describe the search that found the model, too.
        if given[key].is_flag and group(key) in ("search", "derive"):
            raise DenseNASError(f"{key} has no bearing on training a finished model. Drop it.")
    if run.config.weights is not None and not run.plugin.has_teacher():
        raise DenseNASError(
            "The model brings its own weights. Drop --weights, or add --task distill to learn "
            "from them."
        )
