"""The user's own network: `file.py:name`, or a model file of a task of their own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import ImageOps
from torch import nn
from torch.utils.data import default_collate

from densenas.errors import DenseNASError, first_line
from densenas.sources.source import ModelSource, Size, in_unit_range

USUAL_SIZE = 224, 224


class UserSource(ModelSource):
    def __init__(
        self, name: str, model: nn.Module, prepare: Callable[..., Any] | None, size: Size | None
    ) -> None:
        """`prepare` is the user's `preprocess`: from one picture, text or pair to one sample."""
        self.name, self.model, self._prepare = name, model.eval(), prepare
        self._size = width, height = size or USUAL_SIZE
        if prepare is None:
            self.expects = (
                f"float32 N×3×{height}×{width}: RGB in 0..1, resized and cropped centrally. If the "
                "model was trained on anything else, define preprocess beside it and run again."
            )
        else:
            self.takes, self.expects = ("pictures", "text"), "what your preprocess makes, stacked."

    def preprocess(self, items: list[Any]) -> Any:
        if self._prepare is None:
            return in_unit_range(ImageOps.fit(item, self._size) for item in items)
        try:
            each = [item if isinstance(item, tuple) else (item,) for item in items]
            return default_collate([self._prepare(*item) for item in each])
        except Exception as error:
            raise DenseNASError(
                f"preprocess must give tensors of one size for every sample. {first_line(error)}"
            ) from error

    def loading_code(self, out: Path) -> str:
        return f"densenas.load({str(out)!r}, into=your_model)"
