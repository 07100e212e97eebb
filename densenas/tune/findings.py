"""What a study has found, and the files that hand it over."""

from dataclasses import asdict, dataclass
from pathlib import Path

from densenas.files import write_text
from densenas.runs.configuration.config import as_yaml
from densenas.stored import JsonFile, header, write_json
from densenas.tune.history import history_chart, pareto_front
from densenas.tune.study import Study, Trial
from densenas.tune.study_spec import StudySpec


@dataclass(frozen=True)
class Findings:
    """Paths are relative to the study's folder."""

    metric: str
    higher_is_better: bool
    max_params: int | None
    trials: list[Trial]
    best: int | None
    """The number of the recommended trial. None while no trial is complete."""
    picked_as: str | None
    front: list[int]
    """Smallest first. Empty under a size limit."""
    configs: dict[str, int]
    """The trial that each configuration file repeats."""
    charts: list[str]


def publish(study: Study, plan: StudySpec) -> Findings:
    """Brings the configurations and the charts up to date with the trials that have ended."""
    with study.lock:
        findings, result = _findings(study.trials(), plan), study.path / "result.json"
        current = header("study result") | asdict(findings)
        is_same = result.exists() and JsonFile(result, "study result").content == current
        files = [study.path / name for name in [*findings.configs, *findings.charts]]
        if not (is_same and all(map(Path.exists, files))):
            _write_files(findings, study.path, plan)
            write_json(result, "study result", asdict(findings))
    return findings


def recommend(front: list[Trial]) -> tuple[Trial, str]:
    """The knee: the trial that rises furthest above the line between the front's ends."""
    (worst, smallest), (best, largest) = front[0].scores, front[-1].scores

    def rise(trial: Trial) -> float:
        quality, params = trial.scores
        return (quality - worst) / (best - worst) - (params - smallest) / (largest - smallest)

    knee = max(front[1:-1], key=rise, default=None)
    if knee is None or rise(knee) <= 0:
        return front[-1], "the best quality, as the front has no knee"
    return knee, "the knee of the front, past which more parameters buy less quality"


def _findings(trials: list[Trial], plan: StudySpec) -> Findings:
    task, best, picked_as = plan.run.task, None, None
    first_with = {t.scores: t for t in reversed(trials) if t.state == "complete"}
    unbeaten = pareto_front(trials, task.higher_is_better)
    front = [first_with[quality, params] for params, quality in unbeaten]
    if front and plan.max_params:
        best, front = front[-1], []
        picked_as = f"the best quality within {plan.max_params:,} parameters"
    elif front:
        best, picked_as = recommend(front)
    configs = {f"front/trial-{trial.number}.yaml": trial.number for trial in front}
    return Findings(
        metric=task.metric,
        higher_is_better=task.higher_is_better,
        max_params=plan.max_params,
        trials=trials,
        best=best.number if best else None,
        picked_as=picked_as,
        front=[trial.number for trial in front],
        configs={"best.yaml": best.number} | configs if best else {},
        charts=["history.svg", "history.png"],
    )


def _write_files(findings: Findings, folder: Path, plan: StudySpec) -> None:
    metric = findings.metric + plan.run.session.against
    for file in folder.glob("front/trial-*.yaml"):
        file.unlink()
    for name, number in findings.configs.items():
        trial = findings.trials[number]
        scores = f"{metric} {trial.quality:.5g} with {trial.params:,} parameters"
        config = as_yaml(plan.config(trial.values).flat())
        write_text(folder / name, f"# Trial {number}: {scores}.\n{config}")
    for name in findings.charts:
        history_chart(
            folder / name,
            findings.trials,
            metric_label=f"Validation {metric}",
            higher_is_better=findings.higher_is_better,
            size_limit=findings.max_params,
        )
