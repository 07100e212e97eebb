"""The `tune` command, and its findings in words."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from densenas.cli.options import RULE, TRAINING, Json, MaxTime, Run, settings
from densenas.cli.summaries import figure
from densenas.cli.terminal import say, show_json, show_table
from densenas.cli.working import working

if TYPE_CHECKING:
    from densenas.runs.config import Request
    from densenas.tune.findings import Findings


@settings(*TRAINING, "order", *RULE, "from_scratch")
def tune(
    request: "Request",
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
    max_time: MaxTime = None,
    json: Json = False,
) -> None:
    """Find the best settings, and write them for --config.

    Each trial searches, derives and retrains. Without --max-params it seeks quality against
    size. Several processes can share one --run.

    Example: densenas tune --data photos --max-params 50K --trials 30 --run study
    """
    from densenas.tune.tune import tune

    with working(max_time) as session:
        findings = tune(run, request, session, trials, ranges, max_params)
    assert session.run is not None
    show_json({"run": session.run} | vars(findings)) if json else _show(findings, session.run)


def _show(findings: "Findings", folder: Path) -> None:
    trials, metric = findings.trials, findings.metric
    standing: dict[Any, str] = dict.fromkeys(findings.front, "front") | {findings.best: "best"}
    say()
    show_table(
        ["Trial", "State", "", "Parameters", metric],
        [
            (
                trial.number,
                trial.state,
                standing.get(trial.number, ""),
                "" if trial.params is None else f"{trial.params:,}",
                "" if trial.quality is None else figure(metric, trial.quality),
            )
            for trial in trials
        ],
        labels=3,
    )
    for trial in trials:
        if trial.state == "failed":
            say(f"Trial {trial.number} failed: {trial.reason}")
    assert findings.best is not None
    say(f"\nTrial {findings.best} is recommended: {findings.picked_as}.", "bold")
    for key, value in trials[findings.best].values.items():
        say(f"  {key}: {value}")
    say(f"\nConfig: {folder / 'best.yaml'}")
    if findings.front:
        say(f"Front:  {folder / 'front'}")
    say(f"Run:    {folder / 'trials' / str(findings.best)}")
    say(f"Chart:  {folder / findings.charts[-1]}")
