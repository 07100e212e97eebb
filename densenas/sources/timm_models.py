"""timm's classifiers and backbones."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from densenas.sources.source import ModelSource, Size, library

_KINDS = {0: "embeddings", 1: "values"}


class TimmSource(ModelSource):
    def __init__(self, name: str, prefix: str, size: Size | None) -> None:
        """`prefix` is timm's `hf-hub:` or `local-dir:`, or empty for a name in its registry."""
        timm, self.name, self._address = library("timm", name), name, prefix + name
        self.model = timm.create_model(self._address, pretrained=True).eval()
        self.outputs = _KINDS.get(getattr(self.model, "num_classes", 0), "classes")
        config = timm.data.resolve_model_data_config(self.model)
        channels, height, width = config["input_size"]
        width, height = size or (width, height)
        self._mode = "L" if channels == 1 else "RGB"
        self._transform = timm.data.create_transform(**config | {"input_size": (height, width)})
        self.expects = (
            f"float32 N×{channels}×{height}×{width}: {self._mode} in 0..1, less the mean "
            f"{tuple(config['mean'])}, over the deviation {tuple(config['std'])}. Resize "
            f"({config['interpolation']}) and crop the central {config['crop_pct']:.1%}, as in "
            f"timm's crop mode '{config['crop_mode']}'."
        )

    def preprocess(self, items: list[Any]) -> Tensor:
        return torch.stack([self._transform(picture.convert(self._mode)) for picture in items])

    def loading_code(self, out: Path) -> str:
        return f"densenas.load({str(out)!r}, into=timm.create_model({self._address!r}))"
