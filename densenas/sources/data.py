"""What `--data` names, sampled from all of it. Nothing here needs torch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from densenas.errors import DenseNASError
from densenas.runs.session import Session
from densenas.sources.texts import read_texts
from densenas.tasks.sr.formats.listing import SUFFIXES, find_images

Modality = Literal["pictures", "text"]


@dataclass(frozen=True)
class SampledData:
    path: Path
    modality: Modality
    items: list[Any]
    """The pictures' paths, or the texts, in random order."""
    wanted: int
    """How many samples were asked for."""


def sampled_data(
    path: Path, columns: Sequence[str], count: int, seed: int, session: Session
) -> SampledData:
    """At most `count` of a folder's pictures, or of a file's texts."""
    items: list[Any]
    if not path.exists() or (path.is_file() and path.suffix.lower() in SUFFIXES):
        problem = "is one picture" if path.exists() else "does not exist"
        raise DenseNASError(f"{path} {problem}. Give a folder of pictures or a file of text.")
    if len(columns) > (0 if path.is_dir() else 2):
        raise DenseNASError("--column goes with a file of text, once or for pairs twice.")
    if path.is_dir():
        items, notes = find_images(path)
        session.note(*notes)
        if not items:
            raise DenseNASError(f"{path} holds no pictures. For text, give the file itself.")
    else:
        items, note = read_texts(path, columns)
        items = list(dict.fromkeys(items))
        session.note(note)
    generator = random.Random(seed)
    items = stratified(items, count, generator)
    generator.shuffle(items)
    return SampledData(path, "pictures" if path.is_dir() else "text", items, count)


def stratified(items: list[Any], count: int, generator: random.Random) -> list[Any]:
    """One from each of `count` equal stretches, so that data sorted by class keeps every class."""
    if len(items) <= count:
        return items
    ends = [at * len(items) // count for at in range(count + 1)]
    return [items[generator.randrange(ends[at], ends[at + 1])] for at in range(count)]
