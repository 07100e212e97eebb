"""What a derivation keeps of a network: the state of each connection, and all other changes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import densenas
from densenas.errors import DenseNASError, suggestion
from densenas.files import write_text
from densenas.settings import SettingError
from densenas.space.changes import Change
from densenas.stored import JsonFile, header

State = Literal["full", "pointwise", "cut"]
STATES: tuple[State, ...] = get_args(State)
States = dict[str, State]
"""The state of each source of one junction."""


class GenotypeError(DenseNASError):
    """An invalid genotype. `keys` lead to the place in it, such as a junction and a source."""

    def __init__(self, problem: str, *keys: str) -> None:
        super().__init__(problem)
        self.keys = keys


@dataclass(frozen=True)
class Operation:
    """One node of a network's graph. Other nodes are named by their place in running order."""

    inputs: tuple[int, ...]
    junction: str | None = None
    sources: dict[str, int] = field(default_factory=dict)
    has_kernel: bool = False
    reads_shape: bool = False


@dataclass(frozen=True)
class Outline:
    operations: tuple[Operation, ...]
    removed: frozenset[int]
    """The operations that the genotype's cuts leave unread."""


@dataclass(frozen=True)
class Genotype:
    """Which connections are full, pointwise or cut, and what else is changed in each module.

    In a notebook it displays as its graph. A junction with every source cut is a layer that nothing
    reads, and that is removed.

    >>> import densenas
    >>> genotype = densenas.Genotype({"layer2": {"input": "cut", "layer1": "full"}})
    >>> genotype.connections, genotype.count("cut")
    (1, 1)
    """

    junctions: dict[str, States]
    shares: dict[str, dict[str, float]] = field(default_factory=dict, compare=False, repr=False)
    """softmax(α) at the end of the search, if there was one. Only pictures use it."""
    outline: Outline | None = field(default=None, compare=False, repr=False)
    """The graph around the junctions, if known. Only pictures use it, and files leave it out."""
    changes: dict[str, Change] = field(default_factory=dict, repr=False)
    """By the path of the module."""
    base: Genotype | None = field(default=None, repr=False)
    """What the network had been through before: `extract` does that first."""

    @property
    def needs_supernet(self) -> bool:
        """Whether `extract` must be given a model with junctions."""
        return self.base.needs_supernet if self.base else bool(self.junctions)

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

    def to_dict(self) -> dict[str, Any]:
        """The JSON values that every stored form of a genotype holds."""
        optional = {
            "shares": self.shares,
            "changes": {path: change.to_dict() for path, change in self.changes.items()},
            "base": self.base and self.base.to_dict(),
        }
        return {"junctions": self.junctions} | {
            key: value for key, value in optional.items() if value
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Genotype:
        keys = ["junctions", "shares", "changes", "base"]
        for key in content.keys() - keys:
            raise GenotypeError(f"unknown key '{key}'. {suggestion(key, keys)}", key)
        junctions, shares = _rows(content, "junctions"), _rows(content, "shares")
        if "junctions" not in content:
            raise GenotypeError('there are no "junctions".')
        for name, row in junctions.items():
            for source, state in row.items():
                if state not in STATES:
                    problem = f"{state!r} is not a state. {suggestion(str(state), STATES)}"
                    raise GenotypeError(problem, "junctions", name, source)
        for name, row in shares.items():
            for source, share in row.items():
                if not isinstance(share, int | float) or not 0 <= share <= 1:
                    problem = f"a share is a number from 0 to 1, not {share!r}."
                    raise GenotypeError(problem, "shares", name, source)
        changes = {path: _change(path, row) for path, row in _rows(content, "changes").items()}
        if not isinstance(base := content.get("base", {}), dict):
            raise GenotypeError('"base" should be a genotype.', "base")
        return cls(junctions, shares, None, changes, cls.from_dict(base) if base else None)

    def to_json(self) -> str:
        """JSON with one junction a line, to be read and edited."""
        shares = {
            name: {source: round(share, 4) for source, share in row.items()}
            for name, row in self.shares.items()
        }
        entries = [f'  "{key}": {json.dumps(value)}' for key, value in header("genotype").items()]
        entries += [_table(*entry) for entry in replace(self, shares=shares).to_dict().items()]
        return "{\n" + ",\n".join(entries) + "\n}\n"

    def save(self, path: str | PathLike[str]) -> None:
        write_text(Path(path), self.to_json())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Genotype:
        file, heading = JsonFile(Path(path), "genotype"), header("genotype")
        try:
            return cls.from_dict({k: v for k, v in file.content.items() if k not in heading})
        except GenotypeError as error:
            raise file.error(list(error.keys), str(error)) from None

    def _repr_svg_(self) -> str | None:
        return densenas.plot(self)


def _change(path: str, row: dict[str, Any]) -> Change:
    try:
        return Change(**row)
    except SettingError as error:
        raise GenotypeError(str(error), "changes", path) from None


def _table(key: str, rows: dict[str, Any]) -> str:
    lines = [json.dumps({name: row}, ensure_ascii=False)[1:-1] for name, row in rows.items()]
    return f'  "{key}": {{' + ",".join(f"\n    {line}" for line in lines) + "\n  }"


def _rows(content: Mapping[str, Any], key: str) -> dict[str, dict[str, Any]]:
    rows = content.get(key, {})
    if not isinstance(rows, dict):
        raise GenotypeError(f'"{key}" should map each junction to its sources.', key)
    for name, row in rows.items():
        if not isinstance(row, dict):
            raise GenotypeError(f"'{name}' should map each source to a value.", key, name)
    return {name: dict(row) for name, row in rows.items()}
