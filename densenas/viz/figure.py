"""The look of a chart, and saving one."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import style as matplotlib_style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from densenas.files import atomic
from densenas.viz import style
from densenas.viz.canvas import Point, picture_format, printable

FORMATS = ("svg", "png", "pdf")
REFERENCE: dict[str, Any] = {"color": style.MUTED, "lw": 1, "ls": (0, (4, 3))}
"""The look of a line that marks a baseline or a limit."""
COLUMN = (4.8, 3.2)
"""Inches at which a chart is legible both on a phone and in one column of a paper."""

Files = dict[str, bytes]
"""One picture, by format."""

_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}

_LOOK: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": style.FAINT,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": style.INK,
    "axes.labelpad": 7,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlepad": 12,
    "axes.titlesize": 12,
    "axes.titleweight": "bold",
    "figure.constrained_layout.h_pad": 0.12,
    "figure.constrained_layout.w_pad": 0.12,
    "grid.color": style.RULE,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "savefig.dpi": 180,
    "svg.fonttype": "none",
    "svg.hashsalt": "densenas",
    "text.color": style.INK,
    "text.parse_math": False,
    "xtick.color": style.FAINT,
    "xtick.labelcolor": style.MUTED,
    "ytick.color": style.FAINT,
    "ytick.labelcolor": style.MUTED,
}


@contextmanager
def styled(width: float, height: float, *, laid_out: bool = True) -> Iterator[Figure]:
    """Yields a figure of this many inches. The caller's own style is left alone."""
    with matplotlib_style.context(["default", _LOOK]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield Figure(figsize=(width, height), layout="constrained" if laid_out else None)


@contextmanager
def chart(out: Path, width: float, height: float) -> Iterator[Figure]:
    """Yields a styled figure, and saves it."""
    format = picture_format(out, FORMATS)
    with styled(width, height) as figure:
        yield figure
        with atomic(out) as partial:
            figure.savefig(partial, format=format)


def encoded(figure: Figure, formats: Sequence[str] = ("svg", "pdf")) -> Files:
    """Within `styled`. The same figure always gives the same bytes."""
    files = {}
    for format in formats:
        figure.savefig(buffer := io.BytesIO(), format=format, metadata=_UNDATED[format])
        files[format] = buffer.getvalue()
        figure.set_layout_engine(None)  # Laying out again would double the time.
    return files


def legend_below(figure: Figure, columns: int = 2) -> None:
    figure.set_layout_engine("constrained", h_pad=0.04, w_pad=0.04)
    figure.legend(loc="outside lower center", ncols=columns, columnspacing=1.4, handlelength=1.8)


def describe(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(xlabel=printable(x), ylabel=printable(y))
    axes.set_title(title, y=1)  # A fixed height spares measuring every label, several times.


def note(axes: Axes, text: str, at: Point, offset: Point, colour: str) -> None:
    axes.annotate(
        text, at, offset, textcoords="offset points", ha="center", va="center", size=9, color=colour
    )
