"""Draws a run's figures, and fills the template with them."""

import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from densenas.errors import DenseNASError
from densenas.report.contents import Contents, Record
from densenas.report.repeat import repeat
from densenas.report.run_charts import Charts
from densenas.report.scores import Scored, boards_on, gap, leading_metric, validation_board
from densenas.runs.stages.verdict import CONTENDERS
from densenas.space.genotype import Genotype
from densenas.tasks.plugin import HeldOut, Metric
from densenas.text import amount, counted, short_names, worded
from densenas.viz.blocks import group_junctions, relative, title
from densenas.viz.graphs import block_pictures, layer_pictures

MOST_POINTS = 40
_MEDIA = {"svg": "image/svg+xml", "png": "image/png"}


def page(
    contents: Contents, tests: Sequence[HeldOut], scored: Scored, crops: bool | None, folder: str
) -> tuple[str, dict[str, bytes]]:
    """The HTML, and the figures by their names in `folder`.

    They hold no date, and not the run's name, so the same run always gives the same bytes.
    """
    (key, metric), validation = leading_metric(contents), validation_board(contents)
    boards = [*boards_on(tests, contents, scored), *filter(None, [validation])]
    model, derived = contents.model_file, contents.derived
    # A derivation is counted in the run's own shape, which the model's may not be.
    size = model.blueprint.size(model.genotype) if model and contents.is_reshaped else derived
    files = Charts(contents, key, metric, validation).files(size)
    genotype, panels = derived.genotype if derived and derived.junctions else None, []
    if genotype and model:  # whose blueprint adds the layers that are fixed
        genotype = model.blueprint.outlined(genotype)
    if derived and derived.layers and derived.changes:
        with contents.leaving_out("the layers, which could not be drawn", DenseNASError):
            files |= layer_pictures(derived.drawable())
    if genotype:
        with contents.leaving_out("the graphs, which could not be drawn", DenseNASError):
            files |= block_pictures(genotype)
    if model and crops is not False:
        is_shown = crops or not contents.plugin.shows_private_samples()
        task = contents.run.task if contents.run and is_shown else None
        if (contents.run and not is_shown) or (tests and not crops):
            contents.left_out.append("Left out: crops of your images. For them, add --crops.")
        with contents.leaving_out("the task's panels, which could not be drawn", DenseNASError):
            panels = contents.plugin.panels(model.network, task, tests if crops else ())
    for panel in panels:
        files |= {p.file: p.content for row in panel.rows.values() for p in row} | dict(panel.files)
    html = _template().render(
        run=contents,
        key=key,
        metric=metric,
        style=lambda name: contents.plugin.metrics.get(name, Metric(name)),
        boards=boards,
        board=next((b for b in boards if b.dense or b.start), boards[0] if boards else None),
        size=size,
        blocks=_blocks(genotype, contents.search_history) if genotype else [],
        panels=panels,
        repeat=repeat(contents),
        files=files,
        uri=lambda name: f"data:{_MEDIA[name[-3:]]};base64,{b64encode(files[name]).decode()}",
        folder=folder,
    )
    return html, files


def _blocks(genotype: Genotype, history: Sequence[Record]) -> list[tuple[str, dict[str, Any]]]:
    """For each block and layer, each source's state, last share, and SVG points in 0..100."""
    kept = [*history[: -1 : len(history) // MOST_POINTS + 1], *history[-1:]] * (len(history) > 1)

    def connections(name: str) -> Iterator[dict[str, Any]]:
        rows = [(100 * r["step"] / kept[-1]["step"], r["shares"][name]) for r in kept]
        top = max((share for _, row in rows for share in row.values()), default=1)
        for source, state in genotype.junctions[name].items():
            path = " ".join(f"{x:.0f},{100 - 92 * row[source] / top:.0f}" for x, row in rows)
            share = rows[-1][1][source] if rows else None
            yield {"source": source, "state": state, "share": share, "path": path}

    return [
        (title(module), {relative(name, module): list(connections(name)) for name in names})
        for module, names in group_junctions(genotype).items()
    ]


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("densenas.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "amount": partial(amount, space="\N{NO-BREAK SPACE}"),
        "svg_width": lambda svg: int(re.findall(rb'<svg width="(\d+)', svg)[0]),
        "written": lambda value, metric: format(value, metric.format),
    } | {function.__name__: function for function in (counted, short_names, worded)}
    environment.globals |= {"meanings": CONTENDERS, "gap": gap}
    return environment.get_template("page.html")
