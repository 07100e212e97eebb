"""Reading a folder's pairs: names propose what is a reduction of what, and content decides."""

from pathlib import Path

from densenas.tasks.sr.data.cache import Cache
from densenas.tasks.sr.data.folders import FolderLayout
from densenas.tasks.sr.data.pairs import Files, Pair
from densenas.tasks.sr.data.thumbnails import related
from densenas.text import listed


def read_pairs(
    folder: Path, layout: FolderLayout, scale: int, cache: Cache
) -> tuple[list[Pair], list[str]]:
    """The pairs of the true originals in `layout`, and notes on the rest."""
    sources = [Files(original) for original in layout.originals]
    pairs = {pair.name: pair for pair in cache.pairs(folder.resolve(), sources, scale)}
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
