"""The ASDCN paper's rule: cut every connection whose share is under a threshold."""

from collections.abc import Mapping

from densenas.space.genotype import States

DEFAULT_THRESHOLD = 0.1


def threshold_states(shares: Mapping[str, dict[str, float]], threshold: float) -> dict[str, States]:
    """A junction with every share under the threshold keeps its largest."""
    result: dict[str, States] = {}
    for name, row in shares.items():
        largest = max(row, key=row.__getitem__)
        result[name] = {
            source: "full" if share >= threshold or source == largest else "cut"
            for source, share in row.items()
        }
    return result
