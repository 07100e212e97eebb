"""Hashes by which values, files and weights are recognised."""

import hashlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from torch import nn


def text_digest(things: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(things)).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_digest(model: nn.Module) -> str:
    hashed = hashlib.sha256()
    for tensor in chain(model.parameters(), model.buffers()):
        hashed.update(tensor.detach().cpu().float().numpy().tobytes())
    return hashed.hexdigest()
