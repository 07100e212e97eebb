"""`densenas report`. Heavy imports wait until it is called."""

from pathlib import Path
from typing import Annotated

from typer import Option

from densenas.cli.options import Device, Json, ModelSpace, Overwrite, Run
from densenas.cli.terminal import say, show_json
from densenas.cli.working import working


def report(
    run: Run = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="Default: report.html in the run folder.")
    ] = None,
    data: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Test images to score and crop. Repeatable."),
    ] = None,
    space: ModelSpace = None,
    task: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="The run's task, if it is your own code.")
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write a run as one HTML page, and its figures as files.

    Example: densenas report --data Set5 --out set5.html
    """
    from densenas.report import report as reporting
    from densenas.runs.opening import newest_run

    with working() as session:
        path, code = run or newest_run(session), {"space.name": space, "task": task}
        made = reporting.report(
            path, out, data or (), code, session, device=device, overwrite=overwrite
        )
        for line in made.left_out:
            session.note(line)
    if json:
        show_json(made)
    else:
        say(f"Report:  {made.report}\nFigures: {reporting.figures_folder(made.report)}")
