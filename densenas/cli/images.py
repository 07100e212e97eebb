"""The commands for pictures: `evaluate` and `upscale`. Heavy imports wait until one is called."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from densenas.cli.command import Device, ModelSpace, Output, Run, command
from densenas.cli.score_tables import Format, show_scores
from densenas.cli.terminal import TerminalSession, say
from densenas.errors import DenseNASError
from densenas.runs.session import Session

Scale = Annotated[
    int | None, Option(min=2, max=8, metavar="N", help="Default: the model's, or else 2.")
]
_MODEL = "A run folder, model file, shipped model such as x2, or 'bicubic'."
Models = Annotated[
    list[str] | None, Option("--model", metavar="MODEL", help=f"{_MODEL} Repeatable.")
]
_DEGRADATION = "Degrade the small images first: jpeg-75, or lanczos+blur-0.5+noise-3+jpeg-85."


@command()
def evaluate(
    session: Session,
    json: bool,
    data: Annotated[list[Path], Option(metavar="DIR", help="Images to score. Repeatable.")],
    model: Models = None,
    run: Run = None,
    scale: Scale = None,
    degradation: Annotated[str | None, Option(metavar="NAME", help=_DEGRADATION)] = None,
    space: ModelSpace = None,
    device: Device = "auto",
    format: Annotated[Format, Option(help="How to print the table.")] = "table",
) -> Output:
    """Score models on folders of images.

    Example: densenas evaluate --data Set5 --data Set14 --model bicubic --model runs/first
    """
    from densenas.cli.upscalers import open_upscalers
    from densenas.runs.model_files.model_file import model_name
    from densenas.tasks.sr.data.degradations import named
    from densenas.tasks.sr.scoring.evaluation import ScoringSet

    if json and format != "table":
        raise DenseNASError("Give --json or --format, not both.")
    degrade = None if degradation is None else named(degradation)
    names = [model_name(name, None, session) for name in model or []]
    names += [model_name(None, run, session)] if run or not model else []
    scale, upscalers = open_upscalers(names, scale, space, device)
    reading = partial(session.count, "Reading images")
    sets = [ScoringSet(folder, scale, degradation=degrade, progress=reading) for folder in data]
    conditions = ({"degradation": degradation} if degrade else {}) | {"scale": scale}
    rows: list[dict[str, Any]] = []
    for images, name in product(sets, names):
        session.count("Scoring", len(rows), len(sets) * len(names))
        scores = vars(images.score(*upscalers[name]))
        rows.append({"model": name, "data": str(images.folder)} | conditions | scores)
    return rows[0] if len(rows) == 1 else {"results": rows}, lambda: show_scores(rows, format)


@command()
def upscale(
    session: TerminalSession,
    source: Annotated[Path, Argument(metavar="IN", help="A picture, or a folder of pictures.")],
    out: Annotated[Path, Option("--out", metavar="OUT", help="The file or folder to write.")],
    model: Annotated[str | None, Option("--model", metavar="MODEL", help=_MODEL)] = None,
    run: Run = None,
    scale: Scale = None,
    space: ModelSpace = None,
    device: Device = "auto",
) -> Output:
    """Enlarge a picture, or a folder with its subfolders.

    With neither --model nor --run each file gets the shipped model of --scale that suits its
    compression. --model also takes 'bicubic'. Files that exist are never replaced.

    Example: densenas upscale photo.jpg --out big.png
    """
    from densenas.cli.upscalers import DEFAULT_SCALE, open_upscalers, suited_upscalers
    from densenas.runs.model_files.model_file import model_name
    from densenas.tasks.sr.enlarging.upscaling import ModelFor, upscale_path

    network: ModelFor
    chosen: dict[str, str] = {}
    if model is None and run is None:
        scale = scale or DEFAULT_SCALE
        network = suited_upscalers(scale, space, device, session, chosen)
    else:
        name = model_name(model, run, session)
        scale, upscalers = open_upscalers([name], scale, space, device)
        network = upscalers[name][0]
    progress = partial(session.count, "Upscaling")
    done = upscale_path(network, scale, source, out, progress=progress)
    left = f"Left {len(done.skipped)} that were in {out} already." if done.skipped else ""
    failed = {str(path): problem for path, problem in done.failed.items()}
    session.note(*done.notes, left, *failed.values())
    session.status = 1 if failed else 0
    what = done.written[0] if len(done.written) == 1 else f"{len(done.written)} pictures to {out}"
    document = {
        "written": done.written,
        "skipped": done.skipped,
        "failed": failed,
        "models": chosen,
    }
    return document, lambda: say(f"Wrote {what}")
