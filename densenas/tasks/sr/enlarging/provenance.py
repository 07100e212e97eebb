"""The record of what made each picture in an output folder, so that stale ones are not kept."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from torch import nn

from densenas.digests import file_digest, text_digest, weights_digest
from densenas.errors import DenseNASError
from densenas.files import locked, remove_abandoned, reserved
from densenas.stored import JsonFile, write_json
from densenas.tasks.sr.formats.listing import MARKER
from densenas.text import listed

_KIND = "upscaling record"


@contextmanager
def claimed(out: Path, plan: dict[Path, tuple[Path, nn.Module]], scale: int) -> Iterator[set[Path]]:
    """Records how outputs will be made, keeps other jobs off them, and yields those that exist.

    `plan` gives the input and the model for each name under `out`. It is refused if an output
    exists that was made otherwise, or if a job that is still at work is to make one.
    """
    # Models without weights differ only in their layers.
    maker = cache(
        lambda model: [weights_digest(model), *(type(m).__name__ for m in model.modules())]
    )
    recipes = {
        name: text_digest([scale, *maker(model), _file_digest(source)])
        for name, (source, model) in plan.items()
    }
    with ExitStack() as job:
        with _record(out) as record:
            done = {name for name in plan if os.path.lexists(out / name)}
            if stale := [name for name in done if record.get(_key(name)) != recipes[name]]:
                raise DenseNASError(
                    f"{out} holds pictures from another model, scale or input: {_names(stale)}."
                    " Remove them, or give another --out."
                )
            promised = [name for name in plan if name not in done and _key(name) in record]
            if remove_abandoned(out) and promised:
                raise DenseNASError(
                    f"Another upscale is writing to {out}, and may make {_names(promised)}."
                    " Wait until it ends, or give another --out."
                )
            job.enter_context(reserved(out))
            record |= {_key(name): recipe for name, recipe in recipes.items()}
        yield done


def disown(out: Path, names: Collection[Path]) -> None:
    """Strikes outputs that this job did not make, so that no file of that name passes for them."""
    with _record(out) as record:
        for name in names:
            record.pop(_key(name), None)


@contextmanager
def _record(out: Path) -> Iterator[dict[str, str]]:
    """Recipes by name, which one job at a time may change."""
    marker = out / MARKER
    try:
        with locked(marker.with_suffix(".lock")):
            found = JsonFile(marker, _KIND).content.get("outputs") if marker.exists() else None
            recipes = found if isinstance(found, dict) else {}
            yield recipes
            write_json(marker, _KIND, {"outputs": recipes})
    except OSError as error:
        raise DenseNASError(
            f"{out} cannot be written to: {error.strerror}. Give another --out."
        ) from error


def _key(name: Path) -> str:
    return text_digest([name.as_posix()])  # JSON cannot hold a name that is not UTF-8.


def _names(names: list[Path]) -> str:
    return listed(sorted(name.as_posix() for name in names))


def _file_digest(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError:  # It is named when its turn comes, and must not stop the others.
        return ""
