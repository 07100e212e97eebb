"""Scores as a table for the terminal, a spreadsheet or a paper."""

import csv
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from densenas.cli.terminal import say, show_table

Format = Literal["table", "csv", "latex"]

_HEADS = {"psnr": "PSNR", "ssim": "SSIM", "linf": "$L_\\infty$"}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
    | {"[": "{[}", "*": "{*}"}  # after a row's \\ these would be its arguments
)


def show_scores(scores: Sequence[Mapping[str, Any]], format: Format) -> None:
    """Names and counts come first, and then the metrics."""
    columns = [
        key for kind in (str, int, float) for key, v in scores[0].items() if isinstance(v, kind)
    ]
    rows = [[_cell(row[key]) for key in columns] for row in scores]
    labels = sum(isinstance(value, str) for value in scores[0].values())
    if format == "csv":
        csv.writer(sys.stdout, lineterminator="\n").writerows(
            [columns, *([_not_a_formula(cell) for cell in row] for row in rows)]
        )
    elif format == "latex":
        print("\\begin{tabular}{" + ("l" * labels).ljust(len(columns), "r") + "}\n\\hline")
        print(" & ".join(_HEADS.get(key, key.title()) for key in columns), "\\\\\n\\hline")
        for row in rows:
            print(" & ".join(cell.translate(_LATEX) for cell in row), "\\\\")
        print("\\hline\n\\end{tabular}")
    else:
        show_table(columns, rows, labels=labels)
    for note in dict.fromkeys(note for row in scores for note in row["notes"]):
        say(note, stderr=True)


def _cell(value: object) -> str:
    return f"{value:.{3 if value > 1 else 4}f}" if isinstance(value, float) else str(value)


def _not_a_formula(cell: str) -> str:
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
