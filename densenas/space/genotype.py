"""A wiring: the state of every connection, by name."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from densenas.errors import suggestion
from densenas.files import write_text
from densenas.stored import JsonFile, header

if TYPE_CHECKING:
    from densenas.space.wiring import Wiring

State = Literal["full", "pointwise", "cut"]
STATES: tuple[State, ...] = get_args(State)
States = dict[str, State]
"""The state of each source of one junction."""


@dataclass(frozen=True)
class Genotype:
    """Which connections are full, pointwise or cut. In a notebook it displays as its graph.

    A junction with every source cut is a layer that nothing reads, and that is removed.

    >>> import densenas
    >>> genotype = densenas.Genotype({"layer2": {"input": "cut", "layer1": "full"}})
    >>> genotype.connections, genotype.count("cut")
    (1, 1)
    """

    junctions: dict[str, States]
    shares: dict[str, dict[str, float]] = field(default_factory=dict, compare=False, repr=False)
    """softmax(α) at the end of the search, if there was one. Only pictures use it."""
    wiring: Wiring | None = field(default=None, compare=False, repr=False)
    """The network that it was made for, while that is at hand. Only pictures use it."""

    def count(self, state: State) -> int:
        return sum(list(states.values()).count(state) for states in self.junctions.values())

    @property
    def connections(self) -> int:
        """How many connections are kept."""
        return self.count("full") + self.count("pointwise")

    @property
    def removed(self) -> list[str]:
        """The junctions that nothing reads."""
        return [name for name, states in self.junctions.items() if set(states.values()) == {"cut"}]

    def to_json(self) -> str:
        """JSON with one junction a line, to be read and edited."""
        shares = {
            name: {source: round(share, 4) for source, share in row.items()}
            for name, row in self.shares.items()
        }
        entries = [f'  "{key}": {json.dumps(value)}' for key, value in header("genotype").items()]
        entries.append(_table("junctions", self.junctions))
        if shares:
            entries.append(_table("shares", shares))
        return "{\n" + ",\n".join(entries) + "\n}\n"

    def save(self, path: str | PathLike[str]) -> None:
        write_text(Path(path), self.to_json())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Genotype:
        file = JsonFile(Path(path), "genotype")
        keys = ["densenas", "format", "junctions", "shares"]
        for key in file.content.keys() - keys:
            raise file.error([key], f"unknown key '{key}'. {suggestion(key, keys)}")
        junctions, shares = _rows(file, "junctions"), _rows(file, "shares")
        if not junctions:
            raise file.error([], 'there are no "junctions".')
        for name, row in junctions.items():
            for source, state in row.items():
                if state not in STATES:
                    problem = f"{state!r} is not a state. {suggestion(str(state), STATES)}"
                    raise file.error(["junctions", name, source], problem)
        for name, row in shares.items():
            for source, share in row.items():
                if not isinstance(share, int | float) or not 0 <= share <= 1:
                    problem = f"a share is a number from 0 to 1, not {share!r}."
                    raise file.error(["shares", name, source], problem)
        return cls(junctions, shares)

    def _repr_svg_(self) -> str:
        # Imported late: drawing sits above this package.
        from densenas.viz.graphs import overview_svg

        return overview_svg(self)


def _table(key: str, rows: dict[str, Any]) -> str:
    lines = [json.dumps({name: row}, ensure_ascii=False)[1:-1] for name, row in rows.items()]
    return f'  "{key}": {{\n    ' + ",\n    ".join(lines) + "\n  }"


def _rows(file: JsonFile, key: str) -> dict[str, dict[str, Any]]:
    rows = file.content.get(key, {})
    if not isinstance(rows, dict):
        raise file.error([key], f'"{key}" should map each junction to its sources.')
    for name, row in rows.items():
        if not isinstance(row, dict):
            raise file.error([key, name], f"'{name}' should map each source to a value.")
    return {name: dict(row) for name, row in rows.items()}
