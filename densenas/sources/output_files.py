"""Writes a result in the format that its path asks for."""

import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from densenas.accelerating.api import export
from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.shrinking.calibration.samples import CalibrationSet
from densenas.sources.source import FOLDER, ModelSource

_SUFFIXES = (".onnx", ".safetensors", ".pt", ".pth", ".bin", ".ckpt")
"""Any other path is a folder's, such as small-v1.5."""


def format_of(out: Path, source: ModelSource) -> str:
    """A suffix, or `FOLDER`. It refuses one that `source` cannot be written in."""
    suffix, possible = out.suffix.lower(), (*source.formats, ".onnx")
    wanted = suffix if suffix in _SUFFIXES else FOLDER
    if wanted not in possible or (out.exists() and out.is_dir() != (wanted == FOLDER)):
        names = [kind if kind == FOLDER else f"{kind} file" for kind in possible]
        raise DenseNASError(f"For {source.name}, --out must be a {' or a '.join(names)}.")
    return wanted


def write(model: nn.Module, source: ModelSource, batches: Any, out: Path) -> str:
    """Returns a sentence on how to use what was written."""
    wanted = format_of(out, source)
    if wanted == ".onnx":
        export(model, CalibrationSet(model, batches, 1).few(1), out, free_batch=True)
        annotate_onnx(out, source)
        return f"Its input is {source.expects}"
    if wanted == FOLDER:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as partial:
            source.save(model, Path(partial))
            # Only files of the same names are replaced: the folder may hold the user's own.
            for made in [path for path in Path(partial).rglob("*") if path.is_file()]:
                target = out / made.relative_to(partial)
                target.parent.mkdir(parents=True, exist_ok=True)
                made.replace(target)
    else:
        with atomic(out) as file:
            source.save(model, file)
    return f"Open it with {source.loading_code(out)}"


def annotate_onnx(path: Path, source: ModelSource) -> None:
    """Puts the preprocessing into the file's metadata, so that it travels with the file."""
    import onnx

    onnx.helper.set_model_props(notes := onnx.ModelProto(), source.onnx_metadata())
    with path.open("ab") as file:  # Protocol buffers that follow each other are read as one.
        file.write(notes.SerializeToString())
