"""The first screen: what was gained, and what each figure rests on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from densenas.report.contents import Contents
from densenas.report.materials import Materials
from densenas.report.metric import Metric
from densenas.report.scores import Board, counted, set_names
from densenas.runs.results import Size, size_of


@dataclass(frozen=True)
class Result:
    headline: str
    lead: str
    size: Size | None = None
    board: Board | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def result(
    contents: Contents, materials: Materials, metric: Metric, boards: Sequence[Board]
) -> Result:
    size, warnings = _size(contents, materials), list(_warnings(contents, materials, boards))
    if size is None or not boards:
        lead = "It has no model yet. Repeat its command with the same --run, and it goes on."
        return Result("This run is unfinished", lead, size, warnings=warnings)
    board = next((board for board in boards if board.dense or board.start), boards[0])
    saved = 100 * (1 - size.params / size.dense_params)
    headline = f"{saved:.{0 if 1 <= saved <= 99 else 1}f}% fewer parameters than the dense network"
    if size.params == size.dense_params:
        headline = "As large as the dense network: nothing was cut"
    if board.start:
        gap = metric.gap(board.model[metric.key], board.start[metric.key])
        headline = f"{metric.name} is {gap} before fine-tuning"
    notes = list(_notes(contents, board, metric))
    return Result(headline, _lead(contents, board, metric), size, board, notes, warnings)


def scored_on(names: Sequence[str]) -> str:
    """What a comparison was scored on, without the folders around it."""
    return " and ".join(set_names([Path(name) for name in names]))


def _size(contents: Contents, materials: Materials) -> Size | None:
    """A derivation's size is that at the run's own scale, which the model's may not be."""
    model = materials.model
    return size_of(model.genotype, model.wiring) if model else contents.derived


def _lead(contents: Contents, board: Board, metric: Metric) -> str:
    ours = board.model[metric.key]
    score = f"{metric.name} is {metric.number(ours)}{metric.unit}"
    if contents.distils and board.is_validation:
        return f"On {board.samples}, the model's {score} against its teacher's output."
    gaps = [
        f"{metric.gap(ours, theirs[metric.key])} {name}"
        for name, theirs in [("bicubic", board.bicubic), ("the dense network", board.dense)]
        if theirs
    ]
    if board.dense and (lag := _steps_beyond_dense(contents)):
        gaps[-1] += f", which trained for {'fewer' if lag > 0 else 'more'} steps"
    return f"On {board.samples}, the model's {score}{': ' if gaps else ''}{', and '.join(gaps)}."


def _steps_beyond_dense(contents: Contents) -> int | None:
    training, search = contents.training, contents.search
    if not (search and search.steps and training and training.result):
        return None
    if not training.from_scratch:
        return training.result.steps
    # How long given weights had trained is unknown.
    return None if contents.settings["weights"] else training.result.steps - search.steps


def _notes(contents: Contents, board: Board, metric: Metric) -> Iterator[str]:
    yield f"{_reference(contents, board)} {_schooling(contents)}"
    if board.is_validation:
        part = "central crops of " * contents.is_of_images
        chose = ", which also chose the best weights" * (contents.training is not None)
        yield f"Scores are of one seed, on {part}samples held back from training{chose}."
    comparison, derived = contents.comparison, contents.derived
    if comparison and derived and comparison["name"] == derived.name:
        means = {row["name"]: row["mean"] for row in comparison["contenders"]}
        where = "" if contents.search_is_comparable else " at the search's scale and on its data"
        seeds = len(comparison["seeds"])
        # Each seed has a search, and so a wiring, of its own.
        what = "this wiring is" if seeds == 1 else "the wirings that this rule finds are on average"
        yield (
            f"Trained alike and from scratch{where}, {what} "
            f"{metric.gap(means['searched'], means['dense'])} dense "
            f"({counted(seeds, 'seed')}, on "
            f"{scored_on(comparison['scored_on'])}). {comparison['verdict']}"
        )


def _reference(contents: Contents, board: Board) -> str:
    search = contents.search
    if search is None:
        return "This run has no search, so no dense network was scored beside the model."
    if board.dense is None and not contents.search_is_comparable:
        return "The search was at another scale or on other data, so its scores do not compare."
    if search.steps:
        steps = counted(search.steps, "step")
        return f"“Dense” is the supernet, which has every connection, after its search of {steps}."
    return "“Dense” is the network as it was given, with no step of search."


def _schooling(contents: Contents) -> str:
    training = contents.training
    if training is None or training.result is None:
        return "The model inherits its weights, and is not retrained."
    steps = counted(training.result.steps, "step")
    if training.from_scratch:
        return f"The model trained for {steps} from scratch."
    if contents.search is None:
        return f"The model trained for {steps}, from the weights of an earlier model."
    return f"The model began with the supernet's weights, and trained for {steps} more."


def _warnings(contents: Contents, materials: Materials, boards: Sequence[Board]) -> Iterator[str]:
    if contents.search is None and contents.search_history:
        step, steps = contents.search_history[-1]["step"], contents.settings["search.steps"]
        yield f"The search is unfinished: it last validated at step {step:,} of {steps:,}."
    for training in contents.trainings:
        if training.result is None:
            step = training.history[-1]["step"] if training.history else 0
            yield (
                f"The training {training.derived.name}/{training.name} is unfinished: it last "
                f"validated at step {step:,} of {training.identity['retrain.steps']:,}."
            )
    done = contents.training and contents.training.result
    if done and done.steps and done.metrics == done.metrics_at_start:
        yield "Training did not improve on the weights that it began with."
    for board in boards:
        if board.seen:
            yield f"The score on {board.samples} is too high: the model trained on {board.seen}."
    scale = contents.derived_scale
    if materials.model is None and contents.model_identity["scale"] != scale:
        yield f"Sizes are counted at ×{scale}, which is not this model's scale."
