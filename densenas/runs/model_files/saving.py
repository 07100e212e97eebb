"""`densenas.save` and `densenas.load`."""

from os import PathLike, fspath
from pathlib import Path

from torch import nn

from densenas.runs.configuration.spaces import installed_name
from densenas.runs.model_files import community
from densenas.runs.model_files.blueprint import Blueprint
from densenas.runs.model_files.model_file import ModelFile, model_path, write_model
from densenas.runs.model_files.weights import unwrapped
from densenas.space.derived import genotype_of, steps_of
from densenas.space.genotype import Genotype
from densenas.space.origin import origin_of


def save(model: nn.Module, path: str | PathLike[str]) -> None:
    """Writes a shrunk, derived or loaded network as one safetensors file, with what was done to it.

    Any module that holds such networks will do. `DataParallel` and `torch.compile` leave no trace
    in the file, and tied weights are stored once.

    >>> import os, tempfile, torch, densenas
    >>> from torch import nn
    >>> def network():
    ...     return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))
    >>> small = densenas.shrink(network(), torch.randn(8, 64, 4).unbind(), budget="50%").model
    >>> densenas.save(small, file := os.path.join(tempfile.mkdtemp(), "small.safetensors"))
    >>> densenas.load(file, into=network())[0].weight.equal(small[0].weight)
    True
    """
    inner = unwrapped(model)
    match origin_of(inner):
        case Blueprint() as blueprint, trained_on:
            known: Blueprint | None = blueprint
        case type() as kind, arguments if name := installed_name(kind):
            known, trained_on = Blueprint(space=name, options=arguments), []
        case type() as kind, arguments if options := community.options_of(kind, arguments):
            known, trained_on = Blueprint(space=community.SPACE, options=options), []
        case _:
            known, trained_on = None, []
    genotype = genotype_of(model) or genotype_of(inner) or Genotype({})
    write_model(Path(path), model, genotype, known, trained_on, steps_of(model))


def load(
    path: str | PathLike[str], space: str | None = None, *, into: nn.Module | None = None
) -> nn.Module:
    """A trained network, in eval mode. It never unpickles.

    Args:
        path: a model file, a run folder (its latest model), a name from `densenas models`, or with
            `densenas[spandrel]` a community upscaler.
        space: the `file.py:name` that the model was made with, if it was.
        into: for a class of your own, any instance as it was before shrinking. It is left as it is.

    >>> import torch, densenas
    >>> densenas.load("x2")(torch.rand(1, 3, 10, 10)).shape
    torch.Size([1, 3, 20, 20])
    """
    file = model_path(fspath(path))
    return ModelFile.load(file, space).network if into is None else ModelFile.into(file, into)
