"""The model's scores beside its references, on test sets and on the validation samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from densenas.report.contents import Contents
from densenas.runs import folder
from densenas.runs.model_files.model_file import ModelFile
from densenas.tasks.plugin import HeldOut, Metric
from densenas.text import counted, short_names

Metrics = dict[str, float]
Scored = Sequence[Mapping[str, Any]]
"""The rows of `run --test`, which are not scored again, nor set against dense."""


@dataclass(frozen=True)
class Board:
    """Scores on one set of samples."""

    samples: str
    """Such as `Set5 (5 images)`."""
    model: Metrics
    seen: int
    """How many of the samples the model was trained on."""
    baseline: dict[str, Metrics] = field(default_factory=dict)
    dense: Metrics | None = None
    start: Metrics | None = None
    """Of the model that a fine-tuning started from."""
    is_validation: bool = False


def validation_board(contents: Contents) -> Board | None:
    if contents.metrics is None:
        return None
    run, model, sample = contents.run, contents.model_file, contents.plugin.sample
    held = run.task.validated_on if run else {}
    samples = counted(len(held), f"validation {sample}") if held else f"the validation {sample}s"
    seen = len(held.keys() & (model.trained_on if model else ()))
    dense = contents.dense_metrics if contents.search_is_comparable else None
    result = contents.training and contents.training.result
    start = result.metrics_at_start if result and _goes_on_from_a_model(contents) else None
    baselines = run.baselines() if run else {}
    return Board(samples, contents.metrics, seen, baselines, dense, start, is_validation=True)


def boards_on(tests: Sequence[HeldOut], contents: Contents, scored: Scored) -> list[Board]:
    if not tests or (model := contents.model_file) is None:
        return []
    plugin, device = contents.plugin, next(model.network.parameters()).device
    baseline, supernet = plugin.baselines(), contents.path / folder.SUPERNET
    others = {}
    if not scored and supernet.exists() and contents.shape == contents.shape_of(contents.identity):
        others["dense"] = model.blueprint.searched_supernet(supernet)[0].eval()
    if _goes_on_from_a_model(contents):
        start = ModelFile.open(contents.path / folder.START, model.blueprint.space)
        others["start"] = start.network

    def metrics(row: Mapping[str, Any]) -> Metrics:
        return {key: row[key] for key in plugin.metrics or contents.metrics or ()}

    boards, rows = [], iter(scored)
    for test, name in zip(tests, short_names([test.folder for test in tests]), strict=True):
        theirs = {k: metrics(next(rows, {}) or vars(test.score(v))) for k, v in baseline.items()}
        ours = next(rows, {}) or vars(test.score(model.network, model.trained_on))
        more: Any = {k: metrics(vars(test.score(v.to(device)))) for k, v in others.items()}
        count = ours.get(f"{plugin.sample}s")
        name += f" ({counted(count, plugin.sample)})" if count else ""
        boards.append(Board(name, metrics(ours), len(ours["seen"]), theirs, **more))
    return boards


def leading_metric(contents: Contents) -> tuple[str, Metric]:
    """A run does not store which metric decides, so without its task the first one leads."""
    styles, task = contents.plugin.metrics, contents.run and contents.run.task
    histories = [contents.search_history, *(training.history for training in contents.trainings)]
    stored = contents.metrics or next(
        (history[0]["metrics"] for history in histories if history), {}
    )
    if task and task.metric in stored:
        style = styles.get(task.metric, Metric(task.metric))
        return task.metric, replace(style, higher_is_better=task.higher_is_better)
    named = contents.comparison or contents.front
    key = named["metric"] if named else next((k for k in (*styles, *stored) if k != "loss"), "loss")
    return key, styles.get(key, Metric(key, higher_is_better=False if key == "loss" else None))


def gap(metric: Metric, ours: float, theirs: float) -> str:
    """Words that a reference's name completes.

    >>> psnr = Metric("PSNR", "dB", ".2f", higher_is_better=True)
    >>> gap(psnr, 30, 30.25), gap(psnr, 30, 30.001), gap(Metric("mse"), 1, 3)
    ('0.25 dB worse than', 'level with', '2 lower than')
    """
    ours, theirs = (float(format(value, metric.format)) for value in (ours, theirs))  # as shown
    size = f"{abs(ours - theirs):{metric.format}} {metric.unit}".rstrip()
    if ours == theirs:
        return "level with"
    if metric.higher_is_better is None:
        return f"{size} {'higher' if ours > theirs else 'lower'} than"
    return f"{size} {'better' if (ours > theirs) == metric.higher_is_better else 'worse'} than"


def _goes_on_from_a_model(contents: Contents) -> bool:
    """In that model's own shape, so that its score is one to beat."""
    inherits = not contents.model_identity["retrain.from_scratch"]
    return inherits and contents.fine_tunes and not contents.is_reshaped
