"""A derived network in one `.safetensors` file, and the names by which one is found."""

from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from os import PathLike, fspath
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from pydantic import ConfigDict
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from densenas import __version__, models
from densenas.errors import DenseNASError
from densenas.runs import folder, user_code
from densenas.runs.blueprint import Blueprint, load_state
from densenas.runs.session import Session
from densenas.settings import SettingError, Settings
from densenas.space.derived import extract
from densenas.space.genotype import Genotype, States
from densenas.space.wiring import Wiring
from densenas.training.tensor_files import read_tensors, write_tensors

_SOMEWHERE = "<folder>/"
"""Stands for the folder of a file that an option of the space names by an absolute path."""


class _Metadata(Settings):
    model_config = ConfigDict(extra="ignore")

    blueprint: Blueprint
    genotype: dict[str, States]
    shares: dict[str, dict[str, float]]
    trained_on: list[str]
    version: str = __version__


@dataclass(frozen=True)
class ModelFile:
    network: nn.Module
    genotype: Genotype
    wiring: Wiring
    """Of the supernet, for names and costs."""
    blueprint: Blueprint
    trained_on: Collection[str]
    """Hashes of the training samples, so that a score on one of them can say so."""

    def save(self, path: Path) -> None:
        space, options = user_code.label(self.blueprint.space), self.blueprint.options
        metadata = _Metadata(
            blueprint=self.blueprint.but(space=space, options=_without_folders(options)),
            genotype=self.genotype.junctions,
            shares=self.genotype.shares,
            trained_on=sorted(self.trained_on),
        )
        write_tensors(path, "model", metadata.model_dump(mode="json"), self.network.state_dict())

    @classmethod
    def open(cls, path: Path, space: str | None = None) -> "ModelFile":
        """`space` is needed where that is the user's code."""
        metadata, state = read_model(path)
        blueprint = _located(metadata.blueprint, space, path)
        blueprint = blueprint.but(options=_with_folders(blueprint.options, path))
        try:
            supernet = blueprint.supernet()
        except SettingError as error:
            raise DenseNASError(f"{path} describes no valid network: {error}") from None
        wiring = blueprint.wiring(supernet)
        genotype = wiring.genotype(metadata.genotype, metadata.shares)
        network = extract(supernet, genotype).eval()
        load_state(network, state, path)
        return cls(network, genotype, wiring, blueprint, metadata.trained_on)


def load(path: str | PathLike[str], space: str | None = None) -> nn.Module:
    """A trained network, in eval mode on the CPU.

    Args:
        path: a model file, a run folder (its latest model), or a name from `densenas models`.
        space: the `file.py:name` that the model was made with, if it was.

    >>> import torch, densenas
    >>> densenas.load("x2")(torch.rand(1, 3, 10, 10)).shape
    torch.Size([1, 3, 20, 20])
    """
    return ModelFile.open(model_path(fspath(path)), space).network


def read_model(path: Path) -> tuple[_Metadata, dict[str, Tensor]]:
    """With no need of the space's code."""
    if not path.is_file():
        raise DenseNASError(f"There is no model file or run folder at {path}.")
    if path.suffix == ".json":
        raise DenseNASError(f"{path} holds no weights. Give a run folder or a .safetensors file.")
    content, state = read_tensors(path, "model")
    try:
        return _Metadata(**content), state
    except SettingError as error:
        raise DenseNASError(f"{path} describes no valid network: {error}") from None


def is_shipped(name: str) -> bool:
    """The user's own run or model of that name comes first. Any other folder or file does not."""
    if name not in models.NAMES or not Path(name).is_file():
        return name in models.NAMES and not folder.is_run(Path(name))
    with Path(name).open("rb") as file:
        return b'"densenas"' not in file.read(64)


def model_path(name: str, also: tuple[str, ...] = ()) -> Path:
    """The file that `name` stands for. `also` are other names that the caller would take."""
    path = models.file_of(name) if is_shipped(name) else Path(name)
    if not path.exists():
        near = get_close_matches(path.stem.lower().replace("×", "x"), [*models.NAMES, *also], n=1)
        shipped = f" The shipped models are {', '.join(models.NAMES)}."
        hint = "" if len(path.parts) > 1 else f" Did you mean '{near[0]}'?" if near else shipped
        raise DenseNASError(f"There is no model file or run folder at {path}.{hint}")
    return folder.current_model(path) if path.is_dir() else path


def model_name(model: str | None, run: Path | None, session: Session) -> str:
    """`--model`, `--run`, or else the newest run."""
    if model is None:
        return str(folder.named_or_newest(run, session, "--run, or a --model such as x2"))
    if run is not None:
        raise DenseNASError("Give --model or --run, not both.")
    if model in models.NAMES and not is_shipped(model):
        session.note(f"Using your own ./{model}. The shipped {model} is {models.file_of(model)}.")
    return model


def _located(blueprint: Blueprint, space: str | None, path: Path) -> Blueprint:
    if space is None and user_code.is_code(blueprint.space):
        raise user_code.must_repeat("--space", blueprint.space)
    if space is not None and user_code.label(space) == blueprint.space:
        return blueprint.but(space=space)
    if space is not None and (user_code.is_code(blueprint.space) or not user_code.is_code(space)):
        raise DenseNASError(f"{path} was made with the space {blueprint.space}, not {space}.")
    return blueprint


def _without_folders(options: Any) -> Any:
    def hide(value: str | PurePath) -> str | PurePath:
        path = PureWindowsPath(value)  # which also reads POSIX paths
        return f"{_SOMEWHERE}{path.name}" if path.root and path.name else value

    return tree_map_only((str, PurePath), hide, options)


def _with_folders(options: dict[str, Any], model: Path) -> dict[str, Any]:
    """A model's run knows where its files are. Elsewhere they must lie beside it, or here."""

    def find(value: str) -> str:
        name = PureWindowsPath(value).name
        places = [place / name for place in (model.absolute().parent, Path.cwd())]
        found = next(filter(Path.exists, places), name)
        return str(found) if value.startswith(_SOMEWHERE) else value

    run = model.absolute().parent.parent
    settings = folder.stored(run) if _SOMEWHERE in str(options) and folder.is_run(run) else {}
    known = {key: settings.get(f"space.{key}") for key in options}
    return {
        key: known[key]
        if _without_folders(known[key]) == value
        else tree_map_only(str, find, value)
        for key, value in options.items()
    }
