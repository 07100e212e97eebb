"""A derived network in one `.safetensors` file, with all that it takes to rebuild it."""

from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path

from pydantic import ConfigDict
from torch import Tensor, nn

import densenas
from densenas.errors import DenseNASError
from densenas.runs import user_code
from densenas.runs.blueprint import Blueprint, load_state
from densenas.runs.model_names import model_path
from densenas.runs.run_folder import RunFolder
from densenas.settings import SettingError, Settings
from densenas.space.derived import extract
from densenas.space.genotype import Genotype, States
from densenas.space.wiring import Wiring
from densenas.training.tensor_files import read_tensors, write_tensors


class _Metadata(Settings):
    model_config = ConfigDict(extra="ignore")

    blueprint: Blueprint
    genotype: dict[str, States]
    shares: dict[str, dict[str, float]]
    trained_on: list[str]
    version: str


@dataclass(frozen=True)
class Model:
    network: nn.Module
    genotype: Genotype
    blueprint: Blueprint
    trained_on: list[str]
    """Hashes of the training images, so that a score on one of them can say so."""

    @property
    def wiring(self) -> Wiring:
        return self.blueprint.wiring(self.blueprint.supernet())

    def save(self, path: Path) -> None:
        metadata = _Metadata(
            blueprint=self.blueprint.but(space=user_code.label(self.blueprint.space)),
            genotype=self.genotype.junctions,
            shares=self.genotype.shares,
            trained_on=self.trained_on,
            version=densenas.__version__,
        )
        write_tensors(path, "model", metadata.model_dump(mode="json"), self.network.state_dict())

    @classmethod
    def open(cls, path: Path, space: str | None = None) -> "Model":
        """From a model file or a run folder. `space` is needed where that is the user's code."""
        if path.is_dir():
            path = RunFolder.open(path).current_model()
        if path.suffix == ".json":
            raise DenseNASError(
                f"{path} holds no weights. Give a run folder or a .safetensors file."
            )
        metadata, state = _read(path)
        blueprint = _located(metadata.blueprint, space, path)
        try:
            supernet = blueprint.supernet()
        except SettingError as error:
            raise _invalid(path, error) from None
        genotype = blueprint.wiring(supernet).genotype(metadata.genotype)
        network = extract(supernet, genotype).eval()
        load_state(network, state, path)
        genotype = replace(genotype, shares=metadata.shares)
        return cls(network, genotype, blueprint, metadata.trained_on)


def load(path: str | PathLike[str], space: str | None = None) -> nn.Module:
    """A trained network, in eval mode on the CPU.

    Args:
        path: a model file, a run folder (its latest model), or a name from `densenas models`.
        space: the `file.py:name` that the model was made with, if it was.

    >>> import torch, densenas
    >>> densenas.load("x2")(torch.rand(1, 3, 10, 10)).shape
    torch.Size([1, 3, 20, 20])
    """
    return Model.open(model_path(fspath(path)), space).network


def stored_scale(path: Path) -> int | None:
    """That of a model file, with no need of its space's code."""
    return _read(path)[0].blueprint.scale


def _read(path: Path) -> tuple[_Metadata, dict[str, Tensor]]:
    if not path.is_file():
        raise DenseNASError(f"There is no model file or run folder at {path}.")
    content, state = read_tensors(path, "model")
    try:
        return _Metadata(**content), state
    except SettingError as error:
        raise _invalid(path, error) from None


def _invalid(path: Path, error: SettingError) -> DenseNASError:
    return DenseNASError(f"{path} describes no valid network: {error}")


def _located(blueprint: Blueprint, space: str | None, path: Path) -> Blueprint:
    if space is None and user_code.is_code(blueprint.space):
        raise user_code.must_repeat("--space", blueprint.space)
    if space is not None and user_code.label(space) == blueprint.space:
        return blueprint.but(space=space)
    if space is not None and (user_code.is_code(blueprint.space) or not user_code.is_code(space)):
        raise DenseNASError(f"{path} was made with the space {blueprint.space}, not {space}.")
    return blueprint
