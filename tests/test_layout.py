"""The source stays easy to find one's way in."""

import re
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = sorted(path.relative_to(ROOT) for path in (ROOT / "densenas").rglob("*.py"))
ONE_A_PACKAGE = {"__init__", "api", "base", "changes", "channels", "config", "latency", "result"}
"""Names that mean the same in any package."""


def shared(names_of):
    places = defaultdict(list)
    for path in SOURCES:
        for name in names_of(path):
            places[name].append(str(path))
    return {name: paths for name, paths in places.items() if len(paths) > 1}


def test_no_folder_has_over_20_source_files():
    files = Counter(str(path.parent) for path in SOURCES)
    assert {folder: count for folder, count in files.items() if count > 20} == {}


def test_no_two_public_classes_share_a_name():
    def classes(path):
        return re.findall(r"(?m)^class ([A-Z]\w*)", (ROOT / path).read_text(encoding="utf-8"))

    assert shared(classes) == {}


def test_no_two_modules_share_a_name():
    assert shared(lambda path: {path.stem} - ONE_A_PACKAGE) == {}


def test_a_wheel_has_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {".".join(path.parent.parts) for path in SOURCES} - set(listed) == set()
