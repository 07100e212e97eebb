"""Finds which library a model's name belongs to, and opens it there."""

import inspect
import json
import os
import re
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from densenas import models
from densenas.errors import DenseNASError
from densenas.runs import folder, user_code
from densenas.runs.model_files.blueprint import Blueprint
from densenas.runs.model_files.model_file import ModelFile, is_shipped, model_path
from densenas.sources import ultralytics_models
from densenas.sources.sentence_models import SentenceSource
from densenas.sources.source import ModelSource, Size, library, loading
from densenas.sources.timm_models import TimmSource
from densenas.sources.transformers_models import TransformersSource
from densenas.sources.upscaler_models import UpscalerSource
from densenas.sources.user_models import UserSource
from densenas.space.origin import mark_origin

_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
"""The libraries read these as they are imported."""

_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".onnx")


def open_source(
    name: str, size: Size | None = None, weights: Path | None = None, space: str | None = None
) -> ModelSource:
    """
    Args:
        size: to which pictures are brought, where the model leaves that open.
        weights: the trained state of a `file.py:name`.
        space: the `file.py:name` that a model file was made with.
    """
    os.environ.update(_NO_TELEMETRY)
    path = Path(name)
    is_code = path.suffix == ".py" or (bool(re.search(r":\w+$", name)) and not path.exists())
    is_ours = not is_code and (is_shipped(name) or path.is_file() or folder.is_run(path))
    if (weights and not is_code) or (space and not is_ours):
        raise DenseNASError("--weights goes with a file.py:name, and --space with a model file.")
    if path.suffix.lower() == ".onnx":
        raise DenseNASError(f"{name} is an ONNX file. Give the PyTorch model that it came from.")
    with loading(name):
        if is_code:
            model = Blueprint(space=name, options={}).original(weights=weights)
            return UserSource(name, model, _preprocess_beside(name), size)
        if is_ours and ultralytics_models.is_checkpoint(path):
            return ultralytics_models.UltralyticsSource(path, size)
        if is_ours:
            return _of_model_file(name, size, space)
        if path.is_dir():
            return _of_repository(name, partial(_local_json, path), "local-dir:", size)
        if path.suffix.lower() in _FILE_SUFFIXES or path.anchor or name.startswith((".", "~")):
            raise DenseNASError(f"There is no model file or folder at {name}.")
        if "/" not in name and find_spec("timm") and library("timm", name).is_model(name):
            return TimmSource(name, "", size)
        return _of_repository(name, partial(_hub_json, name), "hf-hub:", size)


def user_data(name: str) -> Any:
    """Batches or a task, or what a function of no arguments makes."""
    found = user_code.load(name)
    with loading(name):
        return found() if inspect.isfunction(found) or inspect.isclass(found) else found


def _of_model_file(name: str, size: Size | None, space: str | None) -> ModelSource:
    found = ModelFile.open(model_path(name), space)
    mark_origin(found.network, (found.blueprint, found.trained_on))  # so that it is saved whole
    if "scale" in found.blueprint.task_options:
        return UpscalerSource(name, found.network, space)
    shape: Any = getattr(found.blueprint.example()[0], "shape", ())
    trained = (shape[3], shape[2]) if len(shape) == 4 else None
    return UserSource(name, found.network, _preprocess_beside(space), size or trained)


def _preprocess_beside(code: str | None) -> Callable[..., Any] | None:
    if code is None or not user_code.is_code(code):
        return None
    return user_code.load(f"{code.rpartition(':')[0]}:__dict__").get("preprocess")


def _of_repository(
    name: str, read: Callable[[str], Any], prefix: str, size: Size | None
) -> ModelSource:
    """`read` gives the content of one of its JSON files, or None."""
    config = read("config.json") or {}
    if "architecture" in config:
        return TimmSource(name, prefix, size)
    if modules := read("modules.json"):
        kind = (read("config_sentence_transformers.json") or {}).get("model_type")
        if kind in (None, "SentenceTransformer"):  # A cross-encoder is a plain classifier.
            return SentenceSource(name, modules)
    if "model_type" not in config:
        raise DenseNASError(f"{name} has no config.json of timm's or transformers'.")
    return TransformersSource(name, config)


def _local_json(repository: Path, file: str) -> Any:
    return json.loads(path.read_bytes()) if (path := repository / file).is_file() else None


def _hub_json(name: str, file: str) -> Any:
    unknown = f"'{name}' is no file, folder or shipped model."
    for near in get_close_matches(name, models.NAMES, 1):
        unknown += f" Did you mean '{near}'?"
    if find_spec("huggingface_hub") is None:
        extra = name.partition("/")[0]
        extra = extra if extra in ("timm", "sentence-transformers") else "transformers"
        raise DenseNASError(f"{unknown} For one on Hugging Face: pip install 'densenas[{extra}]'")
    from huggingface_hub import errors, hf_hub_download

    try:
        return json.loads(Path(hf_hub_download(name, file)).read_bytes())
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        if file != "config.json" and isinstance(error, errors.EntryNotFoundError):
            return None
        raise DenseNASError(
            f"{unknown} Hugging Face does not give it either ({type(error).__name__}). Check the "
            "name, your connection and, for a private model, your login."
        ) from error
