import csv
import io
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from densenas.errors import DenseNASError
from densenas.runs.session import Session
from densenas.sources import texts
from densenas.sources.data import sampled_data, stratified
from densenas.sources.texts import read_texts

SENTENCES = [
    "A warm, funny film about a café in Zürich.",
    '"Never again" he said; nobody cared.',
    "Dull from the first minute to the last",
    "It costs 1,200 dollars, and it isn't worth ten.",
    "我很喜欢这部电影",
]
HEADER = ("id", "text", "label")
ROWS = [(n, text, ("very good", "very bad")[n % 2]) for n, text in enumerate(SENTENCES)]


def table(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def read(folder, name, content, *columns, encoding="utf-8"):
    (folder / name).write_bytes(content.encode(encoding))
    return read_texts(folder / name, columns)[0]


FILES = {
    "lines.txt": "\n\n".join(SENTENCES),
    "old-mac.txt": "\r".join(SENTENCES),
    "commas.csv": table([HEADER, *ROWS]),
    "no-header.csv": table(ROWS),
    "semicolons.csv": table([HEADER, *ROWS], delimiter=";"),
    "stated.csv": "sep=;\n" + table([HEADER, *ROWS], delimiter=";"),
    "title.csv": table([("Reviews of 2024", "", ""), (), HEADER, *ROWS, ("5 rows",)]),
    "one-column.csv": table([("text",), *zip(SENTENCES)]),
    "quoted.tsv": table([HEADER, *ROWS], delimiter="\t"),
    "never-quoted.tsv": "\n".join("\t".join(map(str, row)) for row in [HEADER, *ROWS]),
    "spreadsheet.txt": table([HEADER, *ROWS], delimiter="\t"),
    "records.jsonl": "\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS),
    "strings.json": json.dumps(SENTENCES, indent=2),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_texts(name, encoding, tmp_path):
    assert read(tmp_path, name, FILES[name], encoding=encoding) == list(zip(SENTENCES))


@given(
    st.lists(st.text('ab ,;"\t\né', min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
)
def test_a_named_column_is_read_as_the_csv_module_wrote_it(tmp_path_factory, cells, delimiter):
    rows = [HEADER, *((n, cell, "x") for n, cell in enumerate(cells))]
    found = read(tmp_path_factory.mktemp("csv"), "a.csv", table(rows, delimiter=delimiter), "text")
    assert found == [(cell.strip(),) for cell in cells]


def test_unquoted_commas_under_one_name_are_part_of_the_text(tmp_path):
    lines = ["well, it was fine", "no, it was dull", "yes, I liked it", "it was long"]
    assert read(tmp_path, "a.csv", "\n".join(["text", *lines])) == list(zip(lines))


def test_quotes_in_two_rows_of_a_tsv_file_do_not_join_them(tmp_path):
    lines = ['"so it begins', "and it goes on", 'and so it ends"', "the last word"]
    content = "text\tlabel\n" + "".join(f"{line}\t1\n" for line in lines)
    assert read(tmp_path, "a.tsv", content) == list(zip(lines))


def test_a_csv_file_is_not_also_split_at_tabs(tmp_path, monkeypatch):
    monkeypatch.delattr(texts, "_split_at_tabs")
    assert read(tmp_path, "a.csv", FILES["commas.csv"]) == list(zip(SENTENCES))


def test_pairs_are_named_or_numbered(tmp_path):
    rows = [(a, b, 0.5) for a, b in zip(SENTENCES, SENTENCES[::-1], strict=True)]
    pairs = [row[:2] for row in rows]
    assert read(tmp_path, "a.csv", table(rows), "1", "2") == pairs
    assert read(tmp_path, "b.csv", table([("A", "B", "score"), *rows]), "a", "B") == pairs
    with pytest.raises(DenseNASError, match=r"columns A, B\. Choose one with --column"):
        read_texts(tmp_path / "b.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9", "Line 2 .* is not Unicode"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x00\x00", "not a text file"),
        ("a.txt", b" \n", "has no text"),
        ("a.csv", b"id,label\n1,good\n2,bad", "has no text"),
        ("a.csv", b"text,n\nso good,1\nbad, very bad,2\nnot bad,3", "Line 3 .* has 3 cells"),
        ("a.csv", b'text,n\nso good,1\nnot bad,2\n"bad,3', "Line 4 .* stray quote"),
        ("a.jsonl", b'{"text": "a"}\n{"text": b}', "Line 2 .* is not JSON"),
        ("a.txt", b"a" * 101, "is over"),
    ],
)
def test_unfit_files_are_refused_with_the_cause(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MAX_BYTES", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DenseNASError, match=message):
        read_texts(tmp_path / name)


@given(st.integers(0, 300), st.integers(1, 50), st.randoms())
def test_sampling_takes_no_item_twice(size, count, generator):
    assert len(set(stratified(list(range(size)), count, generator))) == min(size, count)


def test_a_large_folder_gives_as_many_of_each_class_and_is_not_opened(tmp_path):
    for kind in "abcde":
        (tmp_path / kind).mkdir()
        for number in range(40):
            (tmp_path / kind / f"{number}.jpg").touch()
    found = sampled_data(tmp_path, (), 20, 0, Session()).items
    assert Counter(path.parent.name for path in found) == dict.fromkeys("abcde", 4)
    assert found != sorted(found)
