"""Half-precision models train in single precision, in which small updates are not lost."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn


class MasterWeights:
    """Widens a model's half-precision tensors in place, until `narrow` is called."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        halves = torch.float16, torch.bfloat16
        self._dtypes = {name: x.dtype for name, x in self._tensors() if x.dtype in halves}
        for name, tensor in self._tensors():
            if name in self._dtypes:
                tensor.data = tensor.data.float()

    def narrow(self) -> None:
        for name, tensor in self._tensors():
            tensor.data = tensor.data.to(self._dtypes.get(name, tensor.dtype))

    @contextmanager
    def narrowed(self) -> Iterator[None]:
        """The model as the user will get it back."""
        wide = [(tensor, tensor.data) for _, tensor in self._tensors()]
        try:
            self.narrow()
            yield
        finally:
            for tensor, data in wide:
                tensor.data = data

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        return chain(self._model.named_parameters(), self._model.named_buffers())
