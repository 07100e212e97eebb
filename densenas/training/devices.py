"""Choosing a device, and knowing what it can do."""

import os
import shutil
import sysconfig
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from densenas.errors import DenseNASError


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is CUDA, else Apple's GPU, else the CPU. Under torchrun each rank has its own."""
    counts = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    wanted = next(kind for kind in present if not _fault(kind)) if name == "auto" else str(name)
    kind, _, index = wanted.partition(":")
    if kind == "cuda" and not index:
        index = os.environ.get("LOCAL_RANK", "0")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        raise DenseNASError(
            f"This machine has no device '{name}'. Use auto or {' or '.join(present)}."
        )
    device = torch.device(kind, int(index)) if kind == "cuda" else torch.device(kind)
    if fault := _fault(str(device)):
        raise DenseNASError(f"This build of torch cannot use '{device}': {fault}. Use cpu.")
    return device


def can_compile() -> bool:
    """Whether `torch.compile` works on CUDA: Triton builds its launchers from C."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return bool(find_spec("triton")) and any(map(shutil.which, compilers)) and headers.exists()


def _fault(device: str) -> str | None:
    """Why no kernel runs there. A card is counted even with too old a driver or architecture."""
    if device == "cuda":
        last = torch.cuda.device_count() - 1
        device = f"cuda:{min(int(os.environ.get('LOCAL_RANK', '0')), last)}"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None
