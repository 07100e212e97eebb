"""The commands that work on a run. Heavy imports wait until one is called."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from densenas.cli import summaries
from densenas.cli.options import NETWORK, RULE, TRAINING, Json, MaxTime, Run, Tests, settings
from densenas.cli.terminal import show_json
from densenas.cli.working import working

if TYPE_CHECKING:
    from densenas.runs.config import Request


@settings(*TRAINING, "order", *RULE, "from_scratch")
def run(
    request: "Request",
    run: Run = None,
    test: Tests = None,
    max_time: MaxTime = None,
    json: Json = False,
) -> None:
    """Search, derive, retrain, evaluate and plot.

    Example: densenas run --data photos --scale 4 --budget 50%
    """
    from densenas.runs import commands
    from densenas.training import ranks

    with working(max_time) as session:
        ranks.join()
        summary = commands.run(run, request, session, test or ())
    (show_json if json else summaries.show_run)(summary)


@settings(*TRAINING, "order", *RULE)
def search(
    request: "Request", run: Run = None, max_time: MaxTime = None, json: Json = False
) -> None:
    """Train the supernet, and write a first genotype.

    Example: densenas search --space asdcb --threshold 0.1
    """
    from densenas.runs import commands
    from densenas.training import ranks

    with working(max_time) as session:
        ranks.join()
        summary = commands.search(run, request, session)
    (show_json if json else summaries.show_run)(summary)


@settings(*RULE, *NETWORK, "data", "val", "scale", "device")
def derive(
    request: "Request",
    run: Run = None,
    front: Annotated[bool, Option("--front", help="Size against quality at ten budgets.")] = False,
    json: Json = False,
) -> None:
    """Make a genotype and a model from a finished search.

    With no rule it uses the search's. With --space and --weights, a trained model needs no
    search, and the options that describe it and its data apply.

    Example: densenas derive --budget 50% --cost latency --runtime onnx
    """
    from densenas.runs import commands

    if front:
        with working() as session:
            sizes = commands.derive_front(run, request, session)
        show_json(sizes) if json else summaries.show_front(sizes, session.run)
        return
    with working() as session:
        summary = commands.derive(run, request, session)
    (show_json if json else summaries.show_run)(summary)


@settings("model", *TRAINING, "from_scratch")
def retrain(
    request: "Request",
    run: Run = None,
    genotype: Annotated[
        str | None,
        Option(metavar="FILE", help="A genotype, or 'dense'. Default: the run's latest."),
    ] = None,
    max_time: MaxTime = None,
    json: Json = False,
) -> None:
    """Train the derived network, or fine-tune a model.

    With --model, or with --space and --genotype, it starts a new run and needs no search.

    Example: densenas retrain --model x2 --data photos
    """
    from densenas.runs import commands
    from densenas.training import ranks

    with working(max_time) as session:
        ranks.join()
        summary = commands.retrain(run, request, session, genotype)
    (show_json if json else summaries.show_run)(summary)


@settings(*TRAINING, "order", *RULE)
def compare(
    request: "Request",
    run: Run = None,
    seeds: Annotated[int, Option(min=1, max=100, metavar="N", help="How many seeds.")] = 3,
    test: Tests = None,
    inherited: Annotated[
        bool,
        Option("--inherited", help="Add inherited weights, and dense at as many steps in all."),
    ] = False,
    max_time: MaxTime = None,
    json: Json = False,
) -> None:
    """Train the searched genotype beside controls.

    Example: densenas compare --data photos --seeds 5 --test Set14
    """
    from densenas.runs.compare import compare

    with working(max_time) as session:
        comparison = compare(run, request, session, seeds, test or (), inherited)
    (show_json if json else summaries.show_comparison)(comparison)
