"""What keeps shrinking within memory: a file for tensors that wait, and an estimate of the peak."""

import ctypes
import os
import platform
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile

import psutil
import torch
from torch import Tensor, nn

from densenas.errors import OutOfMemory

Offloaded = Callable[[], Tensor]
"""Reads a new copy of the tensor."""

KEPT_IN_MEMORY = 2**26
"""So that a small network needs no file."""

TRIMMED_GROWTH = 2**27

COPIES = 4
"""The least that shrinking holds at its peak, in multiples of the weights in float32: a working
copy, the statistics, a plan's weights and its network."""

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class OffloadFile:
    """A temporary file for tensors that are needed one layer at a time.

    >>> OffloadFile().put(torch.eye(2).half())()
    tensor([[1., 0.],
            [0., 1.]], dtype=torch.float16)
    """

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(KEPT_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, x: Tensor) -> Offloaded:
        start, shape, dtype, device = self._file.seek(0, os.SEEK_END), x.shape, x.dtype, x.device
        if x.nbytes > KEPT_IN_MEMORY:
            self._file.rollover()
        self._file.write(x.cpu().flatten().contiguous().numpy().data)

        def read() -> Tensor:
            copy = torch.empty(shape.numel(), dtype=dtype, device="cpu")
            self._file.seek(start)
            self._file.readinto(copy.numpy().data)
            return copy.view(shape).to(device)

        return read


def release_free_memory() -> None:
    """glibc keeps the holes that activations leave between samples: a gigabyte on DenseNet-121."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


class HeapTrimmer:
    """Releases free memory once the process has grown: each release costs page faults."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._size = self._process.memory_info().rss

    def __call__(self) -> None:
        if (size := self._process.memory_info().rss) > self._size + TRIMMED_GROWTH:
            release_free_memory()
            size = self._size = self._process.memory_info().rss
        self._size = min(self._size, size)


def require_memory(model: nn.Module, device: torch.device) -> None:
    require_bytes(COPIES * 4 * sum(x.numel() for x in model.parameters()), device)


def require_bytes(needed: float, device: torch.device) -> None:
    """Refuses now what the system would end later, and without a word."""
    if needed > (free := _free_bytes(device)):
        other = ', or device="cpu"' * (device.type == "cuda")
        raise OutOfMemory(
            f"Shrinking this model takes at least {needed / 1e9:.3g} GB on {device}, and "
            f"{free / 1e9:.3g} GB are free. Use smaller inputs, or more memory{other}."
        )


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or no limit
        free = min(free, int(_CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0) + psutil.swap_memory().free
