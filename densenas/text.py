"""Numbers, lists and paths as messages, tables and pages write them."""

from collections.abc import Mapping, Sequence
from pathlib import Path


def amount(count: float, space: str = " ") -> str:
    """
    >>> amount(33_916), amount(7_752_499_200), amount(91.59e9)
    ('33,916', '7.75 G', '91.6 G')
    """
    for size, unit in [(1e12, "T"), (1e9, "G"), (1e6, "M")]:
        if count >= size:
            return f"{count / size:.{2 if count < 10 * size else 1}f}{space}{unit}"
    return f"{count:,.0f}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def worded(options: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in options.items())


def short_names(folders: Sequence[Path | str]) -> list[str]:
    """No more of each path than tells them apart.

    >>> short_names(["/data/Set5/HR", "/data/Set14/HR"]), short_names(["/data/Set5"])
    (['Set5/HR', 'Set14/HR'], ['Set5'])
    """
    paths, depth = [Path(folder).absolute().parts[1:] for folder in folders], 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in paths]
