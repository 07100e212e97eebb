"""The header that every stored file carries, and reading the ones that are JSON."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from densenas.errors import DenseNASError, ForeignFile
from densenas.files import write_text

FORMAT = 3
ALL_MOVES_IN_FORMAT_2 = ("connection", "width", "heads", "branch", "rank")


def header(kind: str) -> dict[str, Any]:
    return {"densenas": kind, "format": FORMAT}


def check_header(document: Any, kind: str, path: Path) -> None:
    found = document.get("densenas") if isinstance(document, dict) else None
    if found is None and isinstance(document, dict) and "junctions" in document:
        raise DenseNASError(f'{path} lacks its header. Add "densenas": "genotype", "format": 1.')
    if found is None:
        raise foreign(path, kind)
    if found != kind:
        raise DenseNASError(f"{path} is a densenas {found}, not a {kind}.")
    version = document.get("format")
    if isinstance(version, bool) or not isinstance(version, int | float) or version < 1:
        raise DenseNASError(f'{path} is damaged: "format" should be {FORMAT}, not {version!r}.')
    if version > FORMAT:
        raise DenseNASError(
            f"{path} has format {version}, which is newer than this densenas reads ({FORMAT}). "
            "Upgrade densenas."
        )


def foreign(path: Path, kind: str) -> ForeignFile:
    return ForeignFile(f"{path} is not a densenas {kind}: another program made it.")


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(header(kind) | content, indent=2, ensure_ascii=False) + "\n")


class JsonFile:
    """A JSON document of a known kind, which can say on which line a key stands."""

    def __init__(self, path: Path, kind: str) -> None:
        if not path.is_file():
            raise DenseNASError(f"There is no {kind} file at {path}.")
        self.path = path
        data = path.read_bytes()
        try:
            self._text = data.decode(json.detect_encoding(data))
            self.content = json.loads(self._text, object_pairs_hook=_Object)
        except UnicodeDecodeError:
            raise DenseNASError(f"{path} is not a densenas {kind}: it is not UTF-8 text.") from None
        except RecursionError:
            raise foreign(path, kind) from None
        except json.JSONDecodeError as error:
            rest = self._text[error.pos :].strip()
            cut_short = not rest or ("\n" not in rest and "}" not in rest and error.pos > 0)
            problem = "the file is truncated" if cut_short else f"not valid JSON ({error.msg})"
            raise DenseNASError(f"{path}, line {error.lineno}: {problem}.") from None
        check_header(self.content, kind, path)
        self._refuse_repeats(self.content, [])
        for part in (self.content.get("settings"), self.content.get("identity")):
            is_old = self.content["format"] <= 2 and isinstance(part, dict)
            if is_old and part.get("derive.moves") == list(ALL_MOVES_IN_FORMAT_2):
                part["derive.moves"] = None  # the default, however many moves there are now

    def error(self, keys: list[str], problem: str) -> DenseNASError:
        """`problem`, with the line of the last of `keys`, each sought after the one before."""
        position = 0
        for key in keys:
            position = self._text.find(json.dumps(key, ensure_ascii=False), position) + 1
        line = self._text.count("\n", 0, position) + 1
        return DenseNASError(f"{self.path}, line {line}: {problem}")

    def _refuse_repeats(self, value: Any, keys: list[str]) -> None:
        if isinstance(value, _Object):
            for key in value.repeated:
                raise self.error([*keys, key, key], f"'{key}' is given twice. Keep one.")
            for key, child in value.items():
                self._refuse_repeats(child, [*keys, key])


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]] | None = None) -> None:
        super().__init__(pairs or [])
        self.repeated = [key for key, n in Counter(key for key, _ in pairs or []).items() if n > 1]
