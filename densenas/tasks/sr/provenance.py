"""The record of what made each picture in an output folder, so that stale ones are not kept."""

import os
from pathlib import Path

from torch import nn

from densenas.digests import file_digest, text_digest, weights_digest
from densenas.errors import DenseNASError
from densenas.stored import JsonFile, write_json
from densenas.tasks.sr.listing import MARKER
from densenas.text import listed

_KIND = "upscaling record"


def claim(out: Path, sources: dict[Path, Path], model: nn.Module, scale: int) -> None:
    """Records how the outputs in `sources` will be made, unless one exists that was made otherwise.

    `sources` gives the input for each name under `out`.
    """
    # Models without weights differ only in their layers.
    maker = [scale, weights_digest(model), *(type(layer).__name__ for layer in model.modules())]
    recipes = _recorded(out / MARKER)
    stale = []
    for name, source in sources.items():
        key = text_digest([name.as_posix()])  # JSON cannot hold a name that is not UTF-8.
        recipe = text_digest([*maker, _file_digest(source)])
        if recipes.get(key) != recipe and os.path.lexists(out / name):
            stale.append(name.as_posix())
        recipes[key] = recipe
    if stale:
        raise DenseNASError(
            f"{out} holds pictures from another model, scale or input: {listed(stale)}."
            " Remove them, or give another --out."
        )
    try:
        write_json(out / MARKER, _KIND, {"outputs": recipes})
    except OSError as error:
        raise DenseNASError(
            f"{out} cannot be written to: {error.strerror}. Give another --out."
        ) from error


def _recorded(marker: Path) -> dict[str, str]:
    recipes = JsonFile(marker, _KIND).content.get("outputs") if marker.exists() else None
    return recipes if isinstance(recipes, dict) else {}


def _file_digest(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError:  # It is named when its turn comes, and must not stop the others.
        return ""
