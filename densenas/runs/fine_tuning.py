"""The setup of a run that trains on from a model, which decides its space and options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from densenas.errors import DenseNASError
from densenas.runs import user_code
from densenas.runs.config import Config, Request, absolute, preset_values
from densenas.runs.model_file import Model
from densenas.runs.model_names import is_shipped, model_path, note_namesake
from densenas.runs.run_folder import RunFolder
from densenas.runs.session import Session
from densenas.runs.setup import Setup
from densenas.runs.spaces import Space
from densenas.runs.start import KEPT, Start
from densenas.training import ranks


def fine_tunes(path: Path | None) -> bool:
    """Whether there is a run at `path` that started from a model."""
    return ranks.on_first(lambda: _stored(path)["settings"].get("model") is not None)


def fine_tuning_setup(path: Path | None, request: Request, session: Session) -> Setup:
    run = ranks.on_first(lambda: _stored(path))
    note_namesake(str(request.value("model")), session)
    start = _start(path, run["settings"], request)
    if run["identity"] and run["identity"].get("model") != start.digest:
        fix = ", or drop --model to go on with it" if run["settings"].get("model") else ""
        raise DenseNASError(f"{path} did not start from this model. Use another --run{fix}.")
    config = _config(start, run["settings"], request)
    _refuse_another_network(start, config, request)
    setup = Setup(config.but(model=start.name), session, start)
    _refuse_idle_settings(setup, request)
    embedded = config.image_scale is not None and not config.data.train
    if embedded and not set(start.model.trained_on) <= set(setup.trained_on):
        session.note(
            "With no --data this trains on the embedded photographs, not on the model's own images."
        )
    return setup


def _stored(path: Path | None) -> dict[str, Any]:
    if path is not None:
        folder = RunFolder(path)
        folder.refuse_foreign()
        if folder.exists:
            return folder.read()
    return {"settings": {}, "identity": {}}


def _start(path: Path | None, stored: Mapping[str, Any], request: Request) -> Start:
    given = request.value("model")
    if given is None:
        name = stored["model"]
    else:
        name = str(given) if is_shipped(str(given)) else str(absolute(Path(str(given))))
    is_gone = not is_shipped(name) and not Path(name).exists()
    wants_copy = name == stored.get("model") and (given is None or is_gone)
    if path is not None and wants_copy and (path / KEPT).exists():
        file = path / KEPT
    else:
        file = model_path(name if given is None or Path(name).exists() else str(given))
    # Only a flag may name code to run.
    space = request.given.get("space.name")
    model = Model.open(file, str(space.value) if space and space.is_flag else None)
    return Start(name, file.read_bytes(), model)


def _config(start: Start, stored: Mapping[str, Any], request: Request) -> Config:
    blueprint = start.model.blueprint
    preset = {"preset": request.value("preset", stored.get("preset", "quick"))}
    network = {f"space.{key}": value for key, value in blueprint.options.items()}
    network |= {"space.name": user_code.label(blueprint.space), "scale": blueprint.scale or 2}
    given = request.given.get("space.name")
    if given and user_code.label(str(given.value)) != network["space.name"]:
        raise DenseNASError(
            f"{given.origin}: the model's space is {network['space.name']}, not {given.value}."
        )
    asked = request.resolve(network | dict(stored) | preset)
    defaults = _defaults(start, asked.preset, asked.scale, asked.retrain.from_scratch)
    if not stored:
        return request.resolve(defaults | network | preset)
    # Where the run took the default rates, this training takes those that suit it.
    former = _defaults(start, stored["preset"], stored["scale"], stored["retrain.from_scratch"])
    rates = {key: defaults[key] for key in ("retrain.optimizer", "retrain.lr") if key in defaults}
    took_defaults = all(stored[key] == former.get(key) for key in rates)
    return request.resolve(dict(stored) | preset | (rates if took_defaults else {}))


def _defaults(start: Start, preset: str, scale: int, from_scratch: bool) -> dict[str, Any]:
    blueprint = start.model.blueprint
    state = "trained" if blueprint.scale in (None, scale) else "rescaled"
    values = preset_values(preset, Space(blueprint.space), None if from_scratch else state)
    kept = {key: value for key, value in values.items() if not key.startswith("space.")}
    return kept | {"retrain.from_scratch": False}


def _refuse_another_network(start: Start, config: Config, request: Request) -> None:
    blueprint = start.model.blueprint
    if blueprint.scale is None and config.image_scale is not None:
        raise DenseNASError(
            f"{start.name} is not a super-resolution model. Add its task as --task file.py:name."
        )
    own = Space(blueprint.space).checked(blueprint.options, blueprint.scale)
    for option, value in config.options.items():
        if (given := request.given.get(f"space.{option}")) and value != own.get(option):
            raise DenseNASError(
                f"{given.origin}: the model has space.{option} = {own.get(option)}, not {value}. "
                "Drop it, or search for another network with 'densenas run'."
            )


def _refuse_idle_settings(setup: Setup, request: Request) -> None:
    # A file may describe the search that found the model, too.
    for key, given in request.given.items():
        if given.is_flag and key.partition(".")[0] in ("search", "derive"):
            raise DenseNASError(f"{key} has no bearing on training a finished model. Drop it.")
    if setup.config.weights is not None and not setup.has_teacher:
        raise DenseNASError(
            "The model brings its own weights. Drop --weights, or add --task distill to learn "
            "from them."
        )
