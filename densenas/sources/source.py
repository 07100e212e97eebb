"""What the commands need to know of a model, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from densenas.errors import DenseNASError, first_line
from densenas.graph.nested import tensors
from densenas.runs.model_files.saving import save
from densenas.sources.data import Modality, SampledData
from densenas.tasks.sr.formats.reading import read_rgb

Size = tuple[int, int]
"""Width and height."""

BATCH_SIZE = 8
"""Small, since the texts of a batch are padded to its longest."""

FOLDER = "folder"
"""Stands among the suffixes of files for a result that is a folder."""


@dataclass(frozen=True)
class LazyBatches:
    """Each is made when it is reached, and not kept."""

    groups: list[list[Any]]
    load: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[Any]:
        return map(self.load, self.groups)


class ModelSource(ABC):
    """A trained model, with its library's preprocessing and way of saving."""

    name: str
    model: nn.Module
    expects: str
    """How to make the model's inputs, in words, for whoever runs the ONNX file."""
    takes: tuple[Modality, ...] = ("pictures",)
    outputs: str | None = None
    """The kind of output, if the library knows it."""
    formats: tuple[str, ...] = (".safetensors",)
    """What `save` can write."""

    @abstractmethod
    def preprocess(self, items: list[Any]) -> Any:
        """One batch, from RGB pictures of Pillow's or from tuples of one text or two."""

    def batches(self, data: SampledData) -> LazyBatches:
        if data.modality not in self.takes:
            wanted = "a file of text" if self.takes == ("text",) else "a folder of pictures"
            raise DenseNASError(f"{self.name} takes {wanted} as --data, which {data.path} is not.")
        if data.modality == "pictures":
            return self.picture_batches(data)
        groups = grouped(sorted(data.items, key=self._length), BATCH_SIZE)
        # Speed is measured at the first sample, so the median length goes first.
        median, order = groups.pop(len(groups) // 2), {text: n for n, text in enumerate(data.items)}
        groups.sort(key=lambda group: order[group[len(group) // 2]])
        return LazyBatches([median, *groups], self.preprocess)

    def picture_batches(self, data: SampledData) -> LazyBatches:
        groups = grouped(data.items, BATCH_SIZE)
        return LazyBatches(groups, lambda paths: self.preprocess(list(map(opened, paths))))

    def save(self, model: nn.Module, out: Path) -> None:
        """Writes a shrunk copy of `self.model`. `out` is of one of the `formats`."""
        save(model, out)

    @abstractmethod
    def loading_code(self, out: Path) -> str:
        """The Python that opens what `save` wrote."""

    def onnx_metadata(self) -> dict[str, str]:
        return {"preprocessing": self.expects}

    def _length(self, text: Any) -> int:
        return max(x.numel() for x in tensors(self.preprocess([text])).values())


def grouped(items: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(items[at : at + size]) for at in range(0, len(items), size)]


def opened(path: Path) -> Image.Image:
    return Image.fromarray(read_rgb(path))


def in_unit_range(pictures: Iterable[Any]) -> Tensor:
    """N×C×H×W in 0..1, from H×W×C pictures of 8 bits."""
    return torch.from_numpy(np.stack(list(pictures))).permute(0, 3, 1, 2).contiguous() / 255


def library(module: str, model: str) -> Any:
    """An optional library, whose extra has its name."""
    if find_spec(module) is None:
        extra = module.replace("_", "-")
        raise DenseNASError(f"{model} needs {extra}: pip install 'densenas[{extra}]'")
    return import_module(module)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Each library has its own errors for a damaged or incomplete model."""
    try:
        yield
    except DenseNASError:
        raise
    except Exception as error:
        raise DenseNASError(f"{name} cannot be loaded. {first_line(error)}") from error
