"""The commands that use a model. Heavy imports wait until one is called."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from densenas.cli import summaries
from densenas.cli.options import Device, Json, ModelName, ModelSpace, Overwrite, Run, settings
from densenas.cli.score_tables import Format, show_scores
from densenas.cli.terminal import say, show_json, show_table
from densenas.cli.working import working
from densenas.errors import DenseNASError

if TYPE_CHECKING:
    from densenas.runs.config import Request

Scale = Annotated[
    int | None, Option(min=2, max=8, metavar="N", help="Default: the model's, or else 2.")
]


def evaluate(
    data: Annotated[list[Path], Option(metavar="DIR", help="Images to score. Repeatable.")],
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A run folder, model file, shipped model such as x2, or 'bicubic'. Repeatable.",
        ),
    ] = None,
    run: Run = None,
    scale: Scale = None,
    space: ModelSpace = None,
    device: Device = "auto",
    format: Annotated[Format, Option(help="How to print the table.")] = "table",
    json: Json = False,
) -> None:
    """Score models on folders of images.

    Example: densenas evaluate --data Set5 --data Set14 --model bicubic --model runs/first
    """
    from densenas.runs import scoring
    from densenas.runs.model_choice import model_name
    from densenas.tasks.sr.evaluation import ScoringSet
    from densenas.training.devices import pick_device

    if json and format != "table":
        raise DenseNASError("Give --json or --format, not both.")
    with working() as session:
        names = [
            *(model_name(name, None, session) for name in model or []),
            *([model_name(None, run, session)] if run or not model else []),
        ]
        upscalers = scoring.open_upscalers(names, scale, space, pick_device(device))
        reading = partial(session.count, "Reading images")
        sets = [ScoringSet(folder, upscalers[0].scale, progress=reading) for folder in data]
        rows: list[scoring.Row] = []
        for images, upscaler in product(sets, upscalers):
            session.count("Scoring", len(rows), len(sets) * len(upscalers))
            rows.append(scoring.score(upscaler, images))
    if json:
        show_json(rows[0] if len(rows) == 1 else {"results": rows})
    else:
        show_scores(rows, format)


def upscale(
    source: Annotated[Path, Argument(metavar="IN", help="A picture, or a folder of pictures.")],
    out: Annotated[Path, Option("--out", metavar="OUT", help="The file or folder to write.")],
    model: ModelName = None,
    run: Run = None,
    scale: Scale = None,
    space: ModelSpace = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Enlarge a picture, or a folder with its subfolders.

    With no --model it uses the newest run, or where that cannot do the job, the shipped model of
    --scale. --model also takes 'bicubic'. Files that exist are never replaced.

    Example: densenas upscale photo.jpg --out big.png
    """
    from densenas.runs import scoring
    from densenas.runs.model_choice import upscaler_name
    from densenas.tasks.sr.upscaling import upscale_path
    from densenas.training.devices import pick_device

    with working() as session:
        name = upscaler_name(model, run, scale, session)
        (upscaler,) = scoring.open_upscalers([name], scale, space, pick_device(device))
        progress = partial(session.count, "Upscaling")
        done = upscale_path(upscaler.network, upscaler.scale, source, out, progress=progress)
    failed = {str(path): problem for path, problem in done.failed.items()}
    if json:
        show_json({"written": done.written, "skipped": done.skipped, "failed": failed})
    elif len(done.written) == 1:
        say(f"Wrote {done.written[0]}")
    else:
        say(f"Wrote {len(done.written)} pictures to {out}")
    for note in done.notes:
        say(note, stderr=True)
    if done.skipped:
        say(f"Left {len(done.skipped)} that were in {out} already.", stderr=True)
    for problem in failed.values():
        say(problem, "red", stderr=True)
    if failed:
        raise typer.Exit(1)


def plot(
    out: Annotated[
        Path | None, Option(metavar="FILE", help=".svg, .png, .pdf or .dot. Default: by the model.")
    ] = None,
    block: Annotated[
        str | None, Option(metavar="NAME", help="One block or cascade, by name or number.")
    ] = None,
    model: ModelName = None,
    run: Run = None,
    space: ModelSpace = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Draw the blocks of a model.

    --model also takes a genotype.json.

    Example: densenas plot --block 1 --out block.png
    """
    from densenas.runs import inspecting
    from densenas.runs.model_choice import model_name

    with working() as session:
        name = model_name(model, run, session)
        picture = inspecting.plot_model(name, space, out, block, overwrite)
    show_json({"picture": picture}) if json else say(f"Picture: {picture}")


def export(
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    model: ModelName = None,
    run: Run = None,
    half: Annotated[bool, Option("--half", help="float16 weights, input and output.")] = False,
    free_batch: Annotated[bool, Option("--free-batch", help="Take any batch size.")] = False,
    space: ModelSpace = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write a model as one ONNX file.

    A super-resolution model takes float 1×3×H×W in 0..1, for any H and W.

    Example: densenas export --out model.onnx
    """
    from densenas.runs import inspecting
    from densenas.runs.model_choice import model_name

    with working() as session:
        if not overwrite:
            inspecting.refuse_existing(out)
        name = model_name(model, run, session)
        inspecting.export_model(name, space, out, half, free_batch)
    show_json({"onnx": out}) if json else say(f"Wrote {out}")


@settings("space", "task", "preset", "scale")
def info(
    request: "Request",
    model: ModelName = None,
    run: Run = None,
    genotype: Annotated[
        Path | None, Option(metavar="FILE", help="With --space: count this genotype.")
    ] = None,
    json: Json = False,
) -> None:
    """Count connections, parameters and multiply-adds.

    Multiply-adds are for a 720p picture, or for one sample of your own task.

    Example: densenas info --space asdcb --preset paper
    """
    from densenas.runs import inspecting

    with working() as session:
        size = inspecting.size(model, run, request, genotype, session)
    (show_json if json else summaries.show_size)(size)


def spaces(json: Json = False) -> None:
    """List the installed search spaces, with their options.

    Example: densenas spaces
    """
    from densenas.runs.spaces import Space, installed_spaces

    found = [Space(name) for name in installed_spaces()]
    if json:
        show_json({s.name: {"summary": s.summary, "options": s.defaults} for s in found})
    else:
        rows = [(space.name, space.summary, ", ".join(space.defaults)) for space in found]
        show_table(["Space", "", "Options, for --set space.NAME=VALUE"], rows, labels=3)
