"""Scores as a table for the terminal, a spreadsheet or a paper."""

from __future__ import annotations

import csv
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from densenas.cli.terminal import say, show_table

if TYPE_CHECKING:
    from densenas.runs.scoring import Row

Format = Literal["table", "csv", "latex"]

_COLUMNS = ["model", "data", "scale", "images", "psnr", "ssim", "linf"]
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
    | {"[": "{[}", "*": "{*}"}  # after a row's \\ these would be its arguments
)


def show_scores(scores: Sequence[Row], format: Format) -> None:
    rows = [
        [
            s.model,
            s.data,
            str(s.scale),
            str(s.images),
            f"{s.psnr:.3f}",
            f"{s.ssim:.4f}",
            f"{s.linf:.4f}",
        ]
        for s in scores
    ]
    if format == "csv":
        csv.writer(sys.stdout, lineterminator="\n").writerows(
            [_COLUMNS, *([_not_a_formula(cell) for cell in row] for row in rows)]
        )
    elif format == "latex":
        print("\\begin{tabular}{llrrrrr}\n\\hline")
        print("Model & Data & Scale & Images & PSNR & SSIM & $L_\\infty$ \\\\\n\\hline")
        for row in rows:
            print(" & ".join(cell.translate(_LATEX) for cell in row), "\\\\")
        print("\\hline\n\\end{tabular}")
    else:
        show_table(_COLUMNS, rows, labels=2)
    for note in dict.fromkeys(note for row in scores for note in row.notes):
        say(note, stderr=True)


def _not_a_formula(cell: str) -> str:
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
