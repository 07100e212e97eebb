"""A run that starts from a model, to fine-tune or shrink it. That decides its space and options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from densenas.digests import file_digest
from densenas.errors import DenseNASError
from densenas.runs import folder, user_code
from densenas.runs.configuration.config import Config, absolute, preset_values
from densenas.runs.configuration.overrides import Overrides, group, value_of
from densenas.runs.configuration.spaces import Space
from densenas.runs.model_files.blueprint import Blueprint
from densenas.runs.model_files.model_file import ModelFile, is_shipped, model_name, model_path
from densenas.runs.results import DerivationResult
from densenas.runs.run import Run, Start
from densenas.runs.session import Session
from densenas.space.genotype import Genotype
from densenas.tasks.base import BaseTask

_RATES = ("retrain.optimizer", "retrain.lr")
_TRAINED_RATES_IN_FORMAT_2 = ["adam", 2e-4]


def from_model(path: Path | None, given: Overrides, session: Session) -> Run:
    stored, asked = folder.stored(path), value_of(given, "model")
    name = stored["model"] if asked is None else model_name(str(asked), None, session)
    place = name if is_shipped(name) else str(absolute(Path(name)))
    is_gone = not is_shipped(name) and not Path(place).exists()
    # A later version may ship other weights under the same name.
    wants_copy = place == stored.get("model") and (asked is None or is_gone or is_shipped(name))
    digest = folder.stored(path, "identity").get("model")
    is_copy = path and wants_copy and (path / folder.START).exists()
    file = path / folder.START if path and is_copy else model_path(name if is_gone else place)
    space = given.get("space.name")  # Only a flag may name code to run.
    model = ModelFile.open(file, str(space.value) if space and space.is_flag else None)
    start = Start(model, str(digest) if is_copy else file_digest(file)[:16])
    if stored and digest != start.digest:
        fix = ", or drop --model to go on with it" if stored.get("model") else ""
        raise DenseNASError(f"{path} did not start from this model. Use another --run{fix}.")
    config = _config(model.blueprint, stored, given)
    run = Run(config.but(model=place), session, start)
    _refuse_contradictions(run, model.blueprint, given)
    return run


def task_of(model: ModelFile, file: Path, given: Overrides, session: Session) -> BaseTask:
    """The task that `given` describes, on top of that of the run in which `file` lies."""
    run, blueprint = file.absolute().parent.parent, model.blueprint
    stored = folder.stored(run) if folder.is_run(run) else {}
    stored |= {"device": "cpu", **blueprint.task_options}
    config = _config(blueprint, stored if "task" in stored else {}, given)
    model_run = Run(config, session, Start(model, ""))
    _refuse_contradictions(model_run, blueprint, given)
    return model_run.task


def keep_start(run: Run) -> None:
    """So that the run outlives the model that it started from."""
    if run.start and not (run.path / folder.START).exists():
        run.start.model.save(run.path / folder.START)


def as_derivation(run: Run, model: ModelFile) -> DerivationResult:
    """The run's copy of the model, so that retraining treats it as any other."""
    genotype = (run.path / folder.START).with_name("genotype.json")
    if not genotype.exists():
        model.genotype.save(genotype)
    elif Genotype.load(genotype) != model.genotype:
        raise DenseNASError(
            f"{genotype} was edited, but a model's weights fit only its own genotype.\n"
            "Move the file, and train it with 'densenas retrain --space NAME --genotype FILE'."
        )
    if not (derived := DerivationResult.find(genotype.parent)):
        name, size = genotype.parent.name, model.blueprint.size(model.genotype)
        derived = DerivationResult.of(name, "the model", model.genotype, size, model=folder.START)
        derived.save(genotype.parent)
    return derived


def _config(blueprint: Blueprint, stored: Mapping[str, Any], given: Overrides) -> Config:
    shape = blueprint.task_options

    def defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
        same = all(settings.get(key, size) == size for key, size in shape.items())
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
    asked = Config.resolve(given, {**network, **stored, **preset}, shape)
    suited, carried = defaults(asked.flat()), asked.plugin.inherited(blueprint.data_settings or {})
    base = dict(stored) or suited | network | carried
    if stored:  # Where the run took the default rates, another kind of training takes its own.
        taken, usual, due = ([*map(x.get, _RATES)] for x in (stored, defaults(stored), suited))
        if due != usual and taken in (usual, _TRAINED_RATES_IN_FORMAT_2):
            base |= {key: suited[key] for key in _RATES if key in suited}
    return Config.resolve(given, base | preset, shape)


def _refuse_contradictions(run: Run, blueprint: Blueprint, given: Overrides) -> None:
    if run.plugin.space_options().keys() - blueprint.task_options.keys():
        raise DenseNASError(
            f"{run.config.model} was not made for the task {run.config.task}. Add its task as "
            "--task file.py:name."
        )
    actual = Space(blueprint.space, blueprint.task_options).checked(blueprint.options)
    for option, value in run.config.options.items():
        if (asked := given.get(f"space.{option}")) and value != actual.get(option):
            raise DenseNASError(
                f"{asked.origin}: the model has space.{option} = {actual.get(option)}, not {value}."
                " Drop it, or search for another network with 'densenas run'."
            )
