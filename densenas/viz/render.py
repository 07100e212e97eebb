"""Turns DOT into a picture with the Graphviz inside pygraphviz's wheel."""

import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.sax.saxutils import escape

from densenas.errors import DenseNASError

_PROGRAM = """
import sys, pygraphviz
folder, dpi, *formats = sys.argv[1:]
for number, format in enumerate(formats):
    graph = pygraphviz.AGraph(f"{folder}/{number}.dot")
    graph.graph_attr["dpi"] = dpi
    open(f"{folder}/{number}", "wb").write(graph.draw(format=format, prog="nop2"))
"""

_FONTS = """<fontconfig>
  <include ignore_missing="yes">{system}</include>
  <dir>{bundled}</dir>
  <cachedir prefix="xdg">fontconfig</cachedir>
  <alias><family>Helvetica</family><default><family>DejaVu Sans</family></default></alias>
</fontconfig>"""


def render(dot: str, format: str, dpi: float = 72) -> bytes:
    return render_all([(dot, format)], dpi)[0]


def render_all(pictures: Sequence[tuple[str, str]], dpi: float = 72) -> list[bytes]:
    """Each DOT text in its format. Renders in a child process, since fontconfig reads its settings
    from the environment, once, and it and Graphviz write warnings straight to standard error."""
    with TemporaryDirectory() as folder:
        for number, (dot, _) in enumerate(pictures):
            Path(folder, f"{number}.dot").write_text(dot, encoding="utf-8")
        fonts, formats = Path(folder, "fonts.conf"), [format for _, format in pictures]
        fonts.write_text(_font_settings(), encoding="utf-8")
        child = subprocess.run(
            [sys.executable, "-P", "-c", _PROGRAM, folder, f"{dpi:.0f}", *formats],
            env={**os.environ, "FONTCONFIG_FILE": str(fonts)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if child.returncode:
            raise _failure(child.stderr.decode(errors="replace"), child.returncode)
        return [Path(folder, str(number)).read_bytes() for number in range(len(pictures))]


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
