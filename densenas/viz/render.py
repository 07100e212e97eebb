"""Turns DOT into a picture with the Graphviz inside pygraphviz's wheel."""

import os
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.sax.saxutils import escape

from densenas.errors import DenseNASError

_PROGRAM = """
import sys, pygraphviz
folder, dpi, *names = sys.argv[1:]
for name in names:
    graph = pygraphviz.AGraph(f"{folder}/{name}.dot")
    graph.graph_attr["dpi"] = dpi
    open(f"{folder}/{name}", "wb").write(graph.draw(format=name.split(".")[-1], prog="nop2"))
"""

_FONTS = """<fontconfig>
  <include ignore_missing="yes">{system}</include>
  <dir>{bundled}</dir>
  <cachedir prefix="xdg">fontconfig</cachedir>
  <alias><family>Helvetica</family><default><family>DejaVu Sans</family></default></alias>
</fontconfig>"""


def render(dots: Mapping[str, str], dpi: float = 72) -> dict[str, bytes]:
    """Each DOT text in the format that its file name ends in.

    Renders in a child process, since fontconfig reads its settings from the environment, once, and
    it and Graphviz write warnings straight to standard error.
    """
    with TemporaryDirectory() as folder:
        for name, dot in dots.items():
            Path(folder, f"{name}.dot").write_text(dot, encoding="utf-8")
        fonts = Path(folder, "fonts.conf")
        fonts.write_text(_font_settings(), encoding="utf-8")
        child = subprocess.run(
            [sys.executable, "-P", "-c", _PROGRAM, folder, f"{dpi:.0f}", *dots],
            env={**os.environ, "FONTCONFIG_FILE": str(fonts)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if child.returncode:
            raise _failure(child.stderr.decode(errors="replace"), child.returncode)
        return {name: Path(folder, name).read_bytes() for name in dots}


def _font_settings() -> str:
    """The system's fonts, and matplotlib's for a machine that has none."""
    matplotlib = find_spec("matplotlib")
    assert matplotlib is not None and matplotlib.origin is not None
    bundled = Path(matplotlib.origin).parent / "mpl-data" / "fonts" / "ttf"
    system = os.environ.get("FONTCONFIG_FILE", "/etc/fonts/fonts.conf")
    return _FONTS.format(system=escape(system), bundled=escape(str(bundled)))


def _failure(errors: str, status: int) -> DenseNASError:
    cause = errors.strip().rpartition("\n")[2] or f"exit status {status}"
    fix = "Write a .dot file instead"
    if "shared object" in cause:
        fix += ", or install libglib2.0-0, libexpat1, libxrender1 and libxext6"
    return DenseNASError(f"Graphviz could not draw the picture: {cause}\n{fix}.")
