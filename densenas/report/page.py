"""Draws a run's figures, and fills the template with them."""

import re
from base64 import b64encode
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from typing import Any, TypeVar

from jinja2 import Environment, FunctionLoader, StrictUndefined, Template

from densenas.errors import DenseNASError
from densenas.report.blocks import blocks
from densenas.report.charts import Charts
from densenas.report.contents import Contents
from densenas.report.crops import Crops, crops
from densenas.report.materials import Materials
from densenas.report.metric import Metric, leading_metric
from densenas.report.repeat import repeat
from densenas.report.result import result, scored_on
from densenas.report.scores import boards_on, counted, validation_board
from densenas.runs.scoring import Row
from densenas.runs.session import Session
from densenas.runs.words import CONTENDERS, amount
from densenas.space.genotype import Genotype
from densenas.tasks.sr.evaluation import ScoringSet
from densenas.viz.graphs import each_and_all
from densenas.viz.sheet import error_colours, png, sheet_pdf

Drawn = TypeVar("Drawn")

_MEDIA = {"svg": "image/svg+xml", "png": "image/png"}


class Page:
    """It holds no date, and not the run's name, so the same run always gives the same bytes."""

    def __init__(
        self,
        contents: Contents,
        materials: Materials,
        session: Session,
        sets: Sequence[ScoringSet] = (),
        scored: Sequence[Row] = (),
    ) -> None:
        self.files: dict[str, bytes] = {}
        """The figures, by file name."""
        self.left_out, self._session = list(materials.left_out), session
        metric, validation = (
            leading_metric(contents, materials),
            validation_board(contents, materials),
        )
        boards = [*boards_on(sets, contents, materials, scored), *filter(None, [validation])]
        outcome = result(contents, materials, metric, boards)
        self._draw_charts(Charts(contents, metric, validation, outcome.size))
        genotype = _genotype(contents, materials)
        if genotype is not None:
            self._attempt("the graphs", lambda: self._draw_graphs(genotype))
        self._values: dict[str, Any] = {
            "run": contents,
            "metric": metric,
            "boards": boards,
            "result": outcome,
            "blocks": blocks(genotype, contents.search_history) if genotype else [],
            "crops": self._attempt("the crops", lambda: self._draw_crops(materials, sets))
            if contents.is_of_images
            else None,
            "repeat": repeat(contents, materials),
        }

    def html(self, folder: str) -> str:
        """`folder` is where the figures' files lie."""
        own = {"files": self.files, "uri": self._uri, "left_out": self.left_out, "folder": folder}
        return _template().render(self._values | own)

    def _uri(self, name: str) -> str:
        return f"data:{_MEDIA[name[-3:]]};base64,{b64encode(self.files[name]).decode()}"

    def _attempt(self, what: str, draw: Callable[[], Drawn]) -> Drawn | None:
        try:
            return draw()
        except DenseNASError as error:  # Its message may hold paths, so it stays off the page.
            self._session.note(str(error))
            self.left_out.append(f"Left out: {what}, which could not be drawn.")
            return None

    def _draw_charts(self, charts: Charts) -> None:
        for name, drawn in {
            "validation": charts.validation_curves(),
            "loss": charts.loss_curves(),
            "search": charts.search_curve(),
            "shares": charts.shares(),
            "size": charts.size_against_quality(),
            "controls": charts.controls(),
        }.items():
            self.files |= {f"{name}.{format}": file for format, file in (drawn or {}).items()}

    def _draw_graphs(self, genotype: Genotype) -> None:
        each, self.files["blocks.pdf"] = each_and_all(genotype)
        self.files |= {f"block-{number}.svg": file for number, file in enumerate(each, 1)}

    def _draw_crops(self, materials: Materials, sets: Sequence[ScoringSet]) -> Crops | None:
        if found := crops(materials, sets):
            self.files["crops.pdf"] = sheet_pdf(found.rows, found.ceiling)
            for number, (_, panels) in enumerate(found.rows, 1):
                self.files |= {f"crop-{number}-{p.name}.png": png(p.pixels) for p in panels}
        return found


def _genotype(contents: Contents, materials: Materials) -> Genotype | None:
    """With the traced network where that is at hand, which adds the layers that are fixed."""
    if (derived := contents.derived) is None:
        return None
    if materials.model is not None:
        return replace(materials.model.genotype, shares=derived.shares)
    return Genotype(derived.junctions, derived.shares)


def _svg_width(svg: bytes) -> int:
    return int(re.findall(rb'<svg width="(\d+)', svg)[0])


@cache
def _template() -> Template:
    folder = files("densenas.report") / "templates"
    environment = Environment(
        loader=FunctionLoader(lambda name: (folder / name).read_text(encoding="utf-8")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "amount": partial(amount, space="\N{NO-BREAK SPACE}"),
        "svg_width": _svg_width,
    }
    environment.filters |= {"counted": counted, "scored_on": scored_on}
    environment.globals |= {
        "Metric": Metric,
        "error_colours": error_colours,
        "meanings": CONTENDERS,
    }
    return environment.get_template("page.html")
