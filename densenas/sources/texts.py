"""Reading samples of text from lines, CSV, TSV, JSON Lines or JSON."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from densenas.errors import DenseNASError, suggestion
from densenas.text import listed

Text = tuple[str, ...]
"""One sample: a text, or a pair of them."""
Table = tuple[list[str], list[list[str]]]
"""The names of the columns, and the rows."""

MAX_BYTES = 200 * 10**6
RIVAL_SHARE = 0.25
"""A second column with this share of the first one's prose makes the choice the user's."""

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t"}
_HEAD = 1000
"""The rows by which a delimiter and a column are chosen."""


def read_texts(path: Path, columns: Sequence[str] = ()) -> tuple[list[Text], str]:
    """Every sample that is not blank, and a note if a column was chosen for the user.

    Args:
        columns: names, or numbers from 1.
    """
    names, rows = _table(path, _decoded(path))
    chosen = [_named(path, names, column) for column in columns] or [_prose(path, names, rows)]
    texts = [text for row in rows if all(text := tuple(row[at].strip() for at in chosen))]
    if not texts:
        raise DenseNASError(f"{path} has no text{' in that column' * bool(columns)}.")
    is_guess = len(names) > 1 and not columns
    return texts, f"Using the column '{names[chosen[0]]}' of {path}." * is_guess


def _decoded(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise DenseNASError(
            f"{path} is over {MAX_BYTES // 10**6} MB. A few thousand of its lines are enough."
        )
    raw, advice = path.read_bytes(), "Save it as UTF-8: lines, CSV, TSV or JSONL."
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DenseNASError(f"Line {line} of {path} is not Unicode text. {advice}") from None
    if "\0" in text:
        raise DenseNASError(f"{path} is not a text file. {advice}")
    return re.sub(r"\r+\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a")


def _table(path: Path, text: str) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
        return _of_records(path, _json_values(path, text))
    stated = re.match(r'"?sep=(.)"?\n', text)  # Excel's own header
    text = text[stated.end() :] if stated else text
    delimiters = stated[1] if stated else _DELIMITERS.get(suffix, "\t")
    delimiter = max(delimiters, key=lambda mark: _agreement(text, mark))
    # Prose has commas too, and a text file is a table only if nearly every line says so.
    is_table = _agreement(text, delimiter) > (0.5 if suffix in _DELIMITERS else 0.9)
    if is_table and (stated or not _is_one_named_column(text, delimiter)):
        return _of_rows(path, _rows(path, text, delimiter))
    if suffix in _DELIMITERS:  # One column, whose commas may or may not be in quotes.
        return _of_rows(path, _rows(path, text, "\t"))
    return ["1"], [[line] for line in text.split("\n")]


def _is_one_named_column(text: str, delimiter: str) -> bool:
    """One word, over lines whose every delimiter has a space after it, as in prose."""
    name, _, rest = text.strip().partition("\n")
    is_prose = delimiter in ",;" and not re.search(f"{delimiter}[^ \\d]", rest[: 200 * _HEAD])
    return is_prose and f"{delimiter} " in rest and bool(re.fullmatch(r'"?\w+"?', name))


def _agreement(text: str, delimiter: str) -> float:
    """The share of the first rows that have the usual number of cells, if that is above one."""
    widths = []
    with suppress(csv.Error):
        for row in csv.reader(text[: 200 * _HEAD].strip().split("\n"), delimiter=delimiter):
            widths += [len(row)] * any(cell.strip() for cell in row)
    width, count = Counter(widths or [0]).most_common(1)[0]
    return count / len(widths) if width > 1 else 0.0


def _rows(path: Path, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Those that are not blank, each with its line number."""
    csv.field_size_limit(2**30)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                rows.append((line, row))
            line = reader.line_num + 1
    except csv.Error:
        if delimiter == "\t":  # Spreadsheets quote the cells of a TSV file, and others never do.
            return _split_at_tabs(text)
        raise DenseNASError(
            f'Line {line} of {path} has a stray quote. Write "" for each quote within quotes.'
        ) from None
    lines = _split_at_tabs(text) if delimiter == "\t" else []
    widths = {len(row) for _, row in lines}
    # If each line is a whole row, a quote that joins lines is part of a text.
    return lines if len(widths) == 1 and widths != {1} and len(rows) < len(lines) else rows


def _split_at_tabs(text: str) -> list[tuple[int, list[str]]]:
    return [(at, line.split("\t")) for at, line in enumerate(text.split("\n"), 1) if line.strip()]


def _of_rows(path: Path, numbered: list[tuple[int, list[str]]]) -> Table:
    def filled(row: list[str]) -> int:
        return sum(bool(cell.strip()) for cell in row)

    width = Counter([len(row) for _, row in numbered] or [1]).most_common(1)[0][0]
    # A title above the table, or a remark below it, fills one cell.
    full = [at for at, (_, row) in enumerate(numbered) if filled(row) > 1]
    numbered = numbered[full[0] : full[-1] + 1] if 2 * len(full) > len(numbered) else numbered
    for line, row in numbered:
        if filled(row[width:]):
            raise DenseNASError(
                f"Line {line} of {path} has {len(row)} cells, and most have {width}. Put quotes "
                "around a text that holds the separator."
            )
    rows = [(row + [""] * width)[:width] for _, row in numbered]
    first = [cell.strip() for cell in rows[0]] if rows else []
    # A name is a few words that are neither a number nor a sentence.
    is_header = all(re.fullmatch(r"(?!-?\d)(\S+\s){0,3}\S*(?<![.!?。])", cell) for cell in first)
    names = first if is_header and first else [""] * width
    return [name or str(at) for at, name in enumerate(names, 1)], rows[is_header:]


def _json_values(path: Path, text: str) -> list[Any]:
    """Of one array, or of any number of documents that follow each other."""
    decoder, gap, values = json.JSONDecoder(strict=False), re.compile(r"[\s,]*"), []
    end = 0
    while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DenseNASError(
                f"Line {error.lineno} of {path} is not JSON: {error.msg}."
            ) from None
        values.append(value)
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _of_records(path: Path, values: list[Any]) -> Table:
    def record(value: Any) -> dict[str, str]:
        if not isinstance(value, dict):
            value = dict(enumerate(value if isinstance(value, list) else [value], 1))
        return {str(key): cell for key, cell in value.items() if isinstance(cell, str)}

    records = list(map(record, values))
    names = list(dict.fromkeys(chain.from_iterable(records)))
    if not names:
        raise DenseNASError(f'{path} has no text. Give one {{"text": "..."}} a line.')
    return names, [[each.get(name, "") for name in names] for each in records]


def _named(path: Path, names: list[str], column: str) -> int:
    for spellings in (names, [name.casefold() for name in names]):
        for wanted in (column, column.casefold()):
            if wanted in spellings:
                return spellings.index(wanted)
    if column.isdecimal() and 1 <= int(column) <= len(names):
        return int(column) - 1
    raise DenseNASError(f"{path} has no column '{column}'. {suggestion(column, names)}")


def _prose(path: Path, names: list[str], rows: list[list[str]]) -> int:
    """The column of sentences, beside those of labels, numbers and addresses."""

    def letters(at: int) -> int:
        cells = {row[at].strip() for row in rows[:_HEAD]}  # A label counts once.
        prose = (cell for cell in cells if " " in cell or not cell.isascii() or len(names) == 1)
        return sum(map(str.isalpha, "".join(prose)))

    amounts = list(map(letters, range(len(names))))
    rivals = [at for at, count in enumerate(amounts) if count > RIVAL_SHARE * max(amounts)]
    if not rivals:
        advice = " If a column of single words is meant, name it with --column." * (len(names) > 1)
        raise DenseNASError(f"{path} has no text.{advice}")
    if len(rivals) > 1:
        raise DenseNASError(
            f"{path} has text in the columns {listed([names[at] for at in rivals])}. Choose one "
            "with --column, or give that twice for pairs."
        )
    return rivals[0]
