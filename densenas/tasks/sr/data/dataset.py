"""Which images train the weights, which train α, and which validate."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from densenas.digests import text_digest
from densenas.errors import DenseNASError
from densenas.tasks.sr.data import embedded
from densenas.tasks.sr.data.cache import Cache
from densenas.tasks.sr.data.duplicates import by_picture, reduced_copies
from densenas.tasks.sr.data.folders import FolderLayout, find_layout
from densenas.tasks.sr.data.pairs import Pair
from densenas.tasks.sr.data.thumbnails import related
from densenas.tasks.sr.data_settings import DataSettings
from densenas.tasks.sr.scoring.luminance_metrics import smallest_side
from densenas.text import listed

_PICTURES_FOR_EACH_HELD_BACK = 24
_MOST_HELD_BACK = 16


def read_folders(folders: Sequence[Path], scale: int, cache: Cache) -> tuple[list[Pair], list[str]]:
    """The pairs in some folders, and what the user should know about them."""
    found = [(folder, find_layout(folder, scale)) for folder in map(Path.expanduser, folders)]
    pairs: list[Pair] = []
    notes: list[str] = []
    for folder, layout in found:
        read, remarks = _read_pairs(folder, layout, scale, cache)
        pairs += read
        notes += remarks
    if reduced := reduced_copies(pairs):
        notes.append(f"Passed over as reduced copies of other images: {_names(reduced)}.")
    return [pair for pair in pairs if pair not in reduced], notes


def _read_pairs(
    folder: Path, layout: FolderLayout, scale: int, cache: Cache
) -> tuple[list[Pair], list[str]]:
    """The true originals, and notes on the rest. Names propose reductions, and content decides."""
    pairs = {pair.name: pair for pair in cache.pairs(folder.resolve(), layout.originals, scale)}
    reductions = [
        pairs[original.name]
        for original in layout.originals
        if any(_is_reduction(pairs[original.name], pairs[name]) for name in original.named_after)
    ]
    for reduction in reductions:
        del pairs[reduction.name]
    kept = list(pairs.values())
    used = {pair.small_digest for pair in kept}
    expected = scale > 1 and (layout.has_small_folders or bool(reductions))
    remarks = {
        "Passed over as reductions of the images beside them:": [
            pair.name for pair in reductions if pair.digest not in used
        ],
        f"Small ×{scale} images are missing, and computed, for": [
            p.name for p in kept if expected and not (p.small_digest or p.misfit or p.stranger)
        ],
        f"Not 1/{scale} of their originals' size, so computed anew:": [
            pair.misfit for pair in kept if pair.misfit
        ],
        "Not the same pictures as their originals, so computed anew:": [
            pair.stranger for pair in kept if pair.stranger
        ],
    }
    notes = [f"{remark} {listed(names)}." for remark, names in remarks.items() if names]
    return kept, layout.notes + notes


def _is_reduction(pair: Pair, original: Pair) -> bool:
    if pair.digest == original.small_digest:
        return True
    return pair.large.size < original.large.size and related(pair.thumbnail, original.thumbnail)


def read_scorable(folder: Path, scale: int, cache: Cache) -> tuple[list[Pair], list[str]]:
    """As `read_folders`, without the pairs that are too small to score."""
    pairs, notes = read_folders([folder], scale, cache)
    side = smallest_side(scale)
    tiny = {pair for pair in pairs if min(pair.large.shape[:2]) < side}
    if len(tiny) == len(pairs):
        raise DenseNASError(
            f"The images in {folder} are too small to score: {side}×{side} is needed."
        )
    notes += [f"Not scored, being under {side}×{side}: {_names(tiny)}."] if tiny else []
    return [pair for pair in pairs if pair not in tiny], notes


class Dataset:
    """Images split by content, with no picture on two sides. `patch` is of the small image."""

    def __init__(self, data: DataSettings, scale: int, patch: int, cache: Cache) -> None:
        self.notes: list[str] = []
        if data.train:
            training, self.notes = read_folders(data.train, scale, cache)
        else:
            training = cache.pairs("embedded training", embedded.TRAINING, scale)
        if data.val:
            validation, notes = read_scorable(data.val, scale, cache)
            self.notes += notes
        elif data.train:
            validation = _held_back(training, scale, data)
        else:
            validation = cache.pairs("embedded validation", embedded.VALIDATION, scale)
        self.validation = sorted(validation, key=lambda pair: pair.content)
        self.fingerprint = text_digest(
            sorted({pair.content[:2] for pair in side}) for side in (training, validation)
        )

        pictures = self._apart_from_validation(training)
        if too_small := [pair for pair in chain(*pictures) if pair.side < patch]:
            side = patch * scale
            self.notes.append(f"Skipped, being under the {side}×{side} patch: {_names(too_small)}.")
        pictures = [fit for copies in pictures if (fit := [p for p in copies if p.side >= patch])]
        if len(pictures) < 2 or not validation:
            side = max(patch * scale, smallest_side(scale))
            where = ", ".join(map(str, data.train)) or "the embedded photographs"
            raise DenseNASError(
                f"Training needs 2 different pictures of at least {side}×{side}, and another to"
                f" validate on; {len(pictures)} of {where} are left for training.\n"
                "Add images, give --val a folder of other images, or lower data.patch."
            )
        self.weights = list(chain(*pictures[0::2]))
        self.alpha = list(chain(*pictures[1::2]))

    def _apart_from_validation(self, training: list[Pair]) -> list[list[Pair]]:
        held = set(self.validation)
        pictures: list[list[Pair]] = []
        leaked: list[Pair] = []
        for copies in by_picture([*held.union(training)]):
            if held.isdisjoint(copies):
                pictures.append(copies)
            else:
                leaked += (pair for pair in copies if pair not in held)
        if leaked:
            self.notes.append(f"Not trained on, being validation images too: {_names(leaked)}.")
        return pictures


def _held_back(pairs: list[Pair], scale: int, data: DataSettings) -> list[Pair]:
    """Of those that hold the run's largest patch, so that every stage validates on the same."""
    patch = max(data.patch, data.retrain_patch or 0) * (scale if data.patch_of == "small" else 1)
    sides = {pair: min(pair.large.shape[:2]) for pair in pairs}
    needed = min(patch - patch % scale, max(sides.values(), default=0))
    pictures = by_picture([p for p in pairs if sides[p] >= max(needed, smallest_side(scale))])
    count = min(max(round(len(pictures) / _PICTURES_FOR_EACH_HELD_BACK), 1), _MOST_HELD_BACK)
    return list(chain(*pictures[:count]))


def _names(pairs: Sequence[Pair] | set[Pair]) -> str:
    return listed(sorted({pair.name for pair in pairs}))
