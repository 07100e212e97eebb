import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from densenas.files import atomic, locked, remove_partial_files, write_text

KILLED = """
import os, pathlib, sys
from densenas.files import atomic
with atomic(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    os._exit(9)
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_writers_with_one_process_id_keep_apart(tmp_path):
    with atomic(tmp_path / "a.json") as first:
        first.write_text("a")
        write_text(tmp_path / "b.json", "b")
        remove_partial_files(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "a.json": "a",
        "b.json": "b",
    }


def test_many_threads_each_write_their_own(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: write_text(tmp_path / f"{n}.json", str(n)), range(80)))
    assert [(tmp_path / f"{n}.json").read_text() for n in range(80)] == list(map(str, range(80)))
    assert len(names(tmp_path)) == 80


def test_the_next_write_removes_what_a_kill_left_and_nothing_else(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "a.json"])
    assert len(names(tmp_path)) == 2
    (tmp_path / ".partial-notes.txt").touch()
    write_text(tmp_path / "b.json", "b")
    assert names(tmp_path) == [".partial-notes.txt", "b.json"]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_must_be_new_replaces_nothing(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr("os.link", refuse)
    with pytest.raises(FileExistsError), atomic(tmp_path / "a", replace=False) as late:
        late.write_text("late")
        with atomic(tmp_path / "a", replace=False) as early:
            early.write_text("early")
    assert (names(tmp_path), (tmp_path / "a").read_text()) == (["a"], "early")


def test_a_lock_that_removes_itself_still_excludes(tmp_path):
    count = [0]

    def add(_):
        with locked(tmp_path / "lock"):
            before = count[0]
            time.sleep(0.0002)
            count[0] = before + 1

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(200)))
    assert (count, names(tmp_path)) == ([200], [])
