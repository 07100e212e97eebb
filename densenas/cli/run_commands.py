"""The commands that work on a run. Heavy imports wait until one is called."""

from pathlib import Path
from typing import Annotated

from typer import Option

from densenas.cli import summaries
from densenas.cli.command import RULE, TRAINING, Device, ModelSpace, Output, Overwrite, Run, command
from densenas.cli.terminal import say
from densenas.runs.configuration.overrides import Overrides
from densenas.runs.session import Session

Tests = Annotated[
    list[Path] | None,
    Option("--test", metavar="DIR", help="Also score finished networks here. Repeatable."),
]
_TASK = "The run's task, if it is your own code."
_CROPS = "Show your images in the report, or no images. Default: embedded photographs alone."
Crops = Annotated[bool | None, Option("--crops/--no-crops", help=_CROPS, show_default=False)]


@command("model", *TRAINING, "order", *RULE, "from_scratch")
def run(
    given: Overrides, session: Session, run: Run = None, test: Tests = None, crops: Crops = None
) -> Output:
    """Search, derive, retrain, evaluate and plot.

    A --model needs no search. Neither does another --budget in the same --run.

    Example: densenas run --model x2 --budget 33K --data photos
    """
    from densenas.report.report import report_after_run
    from densenas.runs import commands, workers

    with workers.leading(session):
        checked = commands.run_of_all_stages(run, given, session)
        tests = [checked.plugin.test_set(folder, session.count) for folder in test or ()]
        with checked.opened(run, changeable=("derive",)):
            summary = commands.all_stages(checked, tests)
            summary.report = report_after_run(checked, summary.model, tests, summary.tests, crops)
    return summaries.of_run(summary, session.against)


@command(*TRAINING, "order", *RULE)
def search(given: Overrides, session: Session, run: Run = None) -> Output:
    """Train the supernet, and write a first genotype.

    Example: densenas search --space asdcb --threshold 0.1
    """
    from densenas.runs import commands, workers

    with workers.leading(session):
        checked = commands.checked_run(run, given, session)
        with checked.opened(run):
            return summaries.of_run(commands.search(checked), session.against)


@command(*RULE, "model", "space", "weights", "task", "preset", "data", "val", "scale", "device")
def derive(
    given: Overrides,
    session: Session,
    run: Run = None,
    front: Annotated[bool, Option("--front", help="Size against quality at ten budgets.")] = False,
) -> Output:
    """Prune a finished search, or any model, to a threshold or budget.

    With no rule it uses the search's. A --model, or a --space with its --weights, needs no
    search, and goes to its budget in a new run.

    Example: densenas derive --budget 50% --cost latency --runtime onnx
    """
    from densenas.runs import commands

    made = commands.derive(run, given, session, front)
    if isinstance(made, commands.Summary):
        return summaries.of_run(made, session.against)
    return made, lambda: summaries.show_front(made, session.run, session.against)


@command("model", *TRAINING, "from_scratch")
def retrain(
    given: Overrides,
    session: Session,
    run: Run = None,
    genotype: Annotated[
        str | None,
        Option(metavar="FILE", help="A genotype, or 'dense'. Default: the run's latest."),
    ] = None,
) -> Output:
    """Train the derived network, or fine-tune a model.

    With --model, or with --space and --genotype, it starts a new run and needs no search.

    Example: densenas retrain --model x2 --data photos
    """
    from densenas.runs import commands, workers

    with workers.leading(session):
        return summaries.of_run(commands.retrain(run, given, session, genotype), session.against)


@command(*TRAINING, "order", *RULE)
def compare(
    given: Overrides,
    session: Session,
    run: Run = None,
    seeds: Annotated[int, Option(min=1, max=100, metavar="N", help="How many seeds.")] = 3,
    test: Tests = None,
    inherited: Annotated[
        bool,
        Option("--inherited", help="Add repaired weights alone, and dense for as long."),
    ] = False,
) -> Output:
    """Train the searched genotype beside controls.

    Example: densenas compare --data photos --seeds 5 --test Set14
    """
    from densenas.runs.stages.compare import compare

    comparison = compare(run, given, session, seeds, test or (), inherited)
    return comparison, lambda: summaries.show_comparison(comparison, session.against)


@command(*TRAINING, "order", *RULE, "from_scratch")
def tune(
    given: Overrides,
    session: Session,
    run: Run = None,
    trials: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The study's total, which may be raised. Default: 20."),
    ] = None,
    ranges: Annotated[
        Path | None,
        Option(metavar="FILE.yaml", help="What to vary. Default: rates, warm-up, budget and size."),
    ] = None,
    max_params: Annotated[
        str | None,
        Option(metavar="COUNT", help="Seek the best quality within this size, such as 50K."),
    ] = None,
) -> Output:
    """Find the best settings, and write them for --config.

    Each trial searches, derives and retrains. Without --max-params it seeks quality against
    size. Several processes can share one --run.

    Example: densenas tune --data photos --max-params 50K --trials 30 --run study
    """
    from densenas.tune.tune import tune

    folder, findings = tune(run, given, session, trials, ranges, max_params)
    return {"run": folder} | vars(findings), lambda: summaries.show_findings(
        findings, folder, session.against
    )


@command()
def report(
    session: Session,
    run: Run = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="Default: report.html in the run folder.")
    ] = None,
    data: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Test images to score and crop. Repeatable.")
    ] = None,
    space: ModelSpace = None,
    task: Annotated[str | None, Option(metavar="FILE.py:NAME", help=_TASK)] = None,
    device: Device = "auto",
    crops: Crops = None,
    overwrite: Overwrite = False,
) -> Output:
    """Write a run as one HTML page, and its figures as files.

    Example: densenas report --data Set5 --out set5.html
    """
    from densenas.report.contents import Contents
    from densenas.report.report import figures_folder, report
    from densenas.runs.folder import named_or_newest

    contents = Contents(named_or_newest(run, session), {"space.name": space, "task": task}, session)
    made = report(contents, out, data or (), device, overwrite, crops)
    session.note(*made.left_out)
    return made, lambda: say(f"Report:  {made.report}\nFigures: {figures_folder(made.report)}")
