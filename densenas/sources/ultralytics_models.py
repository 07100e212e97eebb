"""Checkpoints of ultralytics: YOLO's detectors, segmenters, pose models and classifiers."""

import copy
import zipfile
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.sized_calls import Resize, ResizedMethod
from densenas.sources.source import ModelSource, Size, in_unit_range, library
from densenas.space import thin_layers
from densenas.space.changes import Change, Skip
from densenas.space.genotype import Genotype
from densenas.space.host_libraries import ShrunkYolo
from densenas.space.skipping import SkippedForward

_KINDS = dict.fromkeys(("detect", "segment", "pose"), "detections") | {"classify": "classes"}
_EXPORTING = {"export": True, "dynamic": True, "format": "onnx"}
"""With these the head returns only its predictions, and keeps no grid from call to call."""


def is_checkpoint(path: Path) -> bool:
    """By the classes that the file names, none of which is imported."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        return any(b"ultralytics.nn." in archive.read(name) for name in pickles)


def _classes_of_shrunk_models() -> list[Any]:
    layers = [kind for kind in vars(thin_layers).values() if isinstance(kind, type)]
    layers = [kind for kind in layers if issubclass(kind, nn.Module)]
    return [*layers, Genotype, Change, Resize, ResizedMethod, Skip, SkippedForward, ShrunkYolo]


class UltralyticsSource(ModelSource):
    formats = (".pt",)

    def __init__(self, path: Path, size: Size | None) -> None:
        self.name = str(path)
        library("ultralytics", self.name)
        tasks = import_module("ultralytics.nn.tasks")
        with torch.serialization.safe_globals(_classes_of_shrunk_models()):
            self._checkpoint = tasks.torch_safe_load(str(path.absolute()), safe_only=True)[0]
        model = self._checkpoint.get("ema") or self._checkpoint["model"]
        self.model = model = model.float().eval()
        vars(model.model[-1]).update(_EXPORTING)
        self._task, self._stride = tasks.guess_model_task(model), int(max(model.stride))
        self.outputs = _KINDS.get(self._task)
        trained = self._checkpoint.get("train_args", {}).get("imgsz") or 640
        height, width = np.broadcast_to(trained, 2).tolist()
        self._size = width, height = size or (width, height)
        if width % self._stride or height % self._stride:
            raise DenseNASError(f"Give an --input-size in multiples of {self._stride} for {path}.")
        self._mode = "L" if model.yaml.get("channels") == 1 else "RGB"
        fitting = "cropped centrally" if self._task == "classify" else "letterboxed with 114"
        self.expects = (
            f"float32 N×{len(self._mode)}×{height}×{width}: {self._mode} in 0..1, resized and "
            f"{fitting}. The outputs are those of ultralytics' export, and its YOLO opens the file."
        )

    def preprocess(self, items: list[Any]) -> Tensor:
        augment, shape = import_module("ultralytics.data.augment"), self._size[::-1]
        if self._task == "classify":
            return torch.stack(list(map(augment.classify_transforms(shape), items)))
        pictures = (np.atleast_3d(picture.convert(self._mode)) for picture in items)
        return in_unit_range(augment.LetterBox(shape)(image=picture) for picture in pictures)

    def save(self, model: Any, out: Path) -> None:
        model = copy.deepcopy(model).cpu()
        for name in _EXPORTING:
            del vars(model.model[-1])[name]
        finished = {"model": model, "ema": None, "optimizer": None, "epoch": -1}
        torch.save({"train_args": self._checkpoint.get("train_args", {})} | finished, out)

    def loading_code(self, out: Path) -> str:
        return f"ultralytics.YOLO({str(out)!r})"

    def onnx_metadata(self) -> dict[str, str]:
        """What ultralytics reads from an ONNX file."""
        head: Any = self.model.get_submodule("model")[-1]  # type: ignore[index]
        facts = {"task": self._task, "stride": self._stride, "batch": 1, "names": self.model.names}
        facts |= {"imgsz": list(self._size[::-1]), "channels": len(self._mode)}
        facts |= {
            name: getattr(head, name) for name in ("kpt_shape", "end2end") if hasattr(head, name)
        }
        return super().onnx_metadata() | {name: str(value) for name, value in facts.items()}
