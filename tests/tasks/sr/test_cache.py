import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from densenas.errors import DenseNASError
from densenas.tasks.sr.data.cache import Cache
from densenas.tasks.sr.data.dataset import read_folders


@pytest.fixture
def read(tmp_path):
    """Gives a folder's pairs, and the progress that was reported."""

    def through_the_cache(folder):
        calls = []
        pairs, _ = read_folders([folder], 2, Cache(tmp_path / "cache", lambda *c: calls.append(c)))
        return pairs, calls

    return through_the_cache


def test_images_are_decoded_once(album, read, photo):
    folder = album(range(3))
    assert read(folder)[1] == [(1, 3), (2, 3), (3, 3)]
    pairs, calls = read(folder)
    assert calls == []
    assert all(np.array_equal(pair.large, photo(seed)) for seed, pair in enumerate(pairs))


def test_pairs_are_checked_once_too(album, read, photo, save, monkeypatch):
    folder = album(range(2))
    save(folder / "0x2.png", photo(0, 32, 32))
    save(folder / "1x2.png", photo(2, 32, 32))
    read(folder)
    monkeypatch.delattr("densenas.tasks.sr.formats.reading.read_picture")
    assert [pair.name for pair in read(folder)[0]] == ["0.png", "1.png", "1x2.png"]


def test_a_change_replaces_the_cache_even_if_size_and_date_are_kept(tmp_path, read, photo, save):
    path = save(tmp_path / "album/a.bmp", photo(0))
    before = path.stat()
    read(path.parent)
    save(path, photo(1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(read(path.parent)[0][0].large, photo(1))
    assert len(list(tmp_path.glob("cache/**/*.pixels"))) == 1


@pytest.mark.parametrize("suffix", ["pixels", "json"])
@pytest.mark.parametrize("length", [None, 0, 100])
def test_what_a_kill_leaves_is_rebuilt(tmp_path, album, read, photo, suffix, length):
    folder = album(range(2))
    read(folder)
    (path,) = tmp_path.glob(f"cache/**/*.{suffix}")
    if length is None:
        path.rename(path.with_name(f".partial-1.{suffix}"))
    else:
        os.truncate(path, length)
    assert np.array_equal(read(folder)[0][1].large, photo(1))
    assert len(list(path.parent.iterdir())) == 2


def test_of_several_builders_at_once_only_one_decodes(album, read):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(read, [album(range(6))] * 3))
    assert sorted((len(pairs), len(calls)) for pairs, calls in results) == [(6, 0), (6, 0), (6, 6)]


def test_open_files_do_not_grow_with_the_images(album, read):
    folder = album(range(60), side=16)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    pairs, _ = read(folder)
    assert len(os.listdir("/dev/fd")) - before < 5 < len(pairs)  # noqa: PTH208


def test_every_damaged_file_is_named(album, read):
    folder = album(range(4))
    os.truncate(folder / "1.png", 300)
    (folder / "3.png").write_text("not a picture")
    with pytest.raises(DenseNASError, match=r"1\.png cannot be read.*\n.*3\.png cannot be read"):
        read(folder)


def test_an_unusable_cache_folder_says_how_to_name_another(tmp_path, album, read):
    (tmp_path / "cache").touch()
    with pytest.raises(DenseNASError, match="DENSENAS_CACHE"):
        read(album([0]))


def test_nobody_else_can_read_the_cache(tmp_path, album, read):
    older = tmp_path / "cache/images" / ("a" * 16)
    read(album([0]))
    older.mkdir(0o755)
    read(album([0]))
    kept = [tmp_path / "cache", *(tmp_path / "cache").rglob("*")]
    assert older in kept and not [path for path in kept if path.stat().st_mode & 0o077]


def entries(tmp_path):
    return len(list(tmp_path.glob("cache/**/*.pixels")))


def test_the_least_recently_used_make_room(tmp_path, album, read, photo, monkeypatch):
    monkeypatch.setenv("DENSENAS_CACHE_GB", str(2.5 * 64 * 64 * 3.75 / 1e9))
    a, b, c = (album([0], name) for name in "abc")
    _, (evicted, _), _, _ = read(a), read(b), read(a), read(c)
    assert entries(tmp_path) == 2
    assert np.array_equal(evicted[0].large, photo(0))
    assert [bool(read(folder)[1]) for folder in (a, c, b)] == [False, False, True]


def test_one_task_keeps_all_it_needs_whatever_the_limit(tmp_path, album, monkeypatch):
    monkeypatch.setenv("DENSENAS_CACHE_GB", "0")
    read_folders([album([0], "a"), album([1], "b")], 2, Cache(tmp_path / "cache"))
    assert entries(tmp_path) == 2


@pytest.mark.parametrize("why", ["deleted", "unused"])
def test_copies_do_not_outlive_their_use(tmp_path, album, read, why):
    read(gone := album([0], "gone"))
    (entry,) = tmp_path.glob("cache/images/*/")
    (mine := tmp_path / "cache/images/holiday").mkdir()
    os.utime(mine, (0, 0))
    shutil.rmtree(gone) if why == "deleted" else os.utime(entry, (0, 0))
    read(album([1]))
    assert not list(entry.parent.glob(f"{entry.name}*")) and mine.exists()
