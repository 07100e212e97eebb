"""The stages that train: the search, and the retraining of a derivation. Both resume."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path

from torch import nn

from densenas.darts.search import Search
from densenas.darts.threshold import DEFAULT_THRESHOLD
from densenas.digests import text_digest
from densenas.errors import DenseNASError, Diverged
from densenas.files import write_text
from densenas.runs import folder, workers
from densenas.runs.configuration.overrides import group
from densenas.runs.model_files.model_file import ModelFile, read_model
from densenas.runs.results import DerivationResult, TrainingResult
from densenas.runs.run import Run
from densenas.space.derived import untrained
from densenas.stored import JsonFile, header, write_json
from densenas.text import listed, worded
from densenas.training.loop import Loop
from densenas.training.progress import Callback, Progress
from densenas.training.rate_search import RATES, best_rate
from densenas.training.retraining import Retraining
from densenas.training.tensor_files import load_checkpoint, write_tensors

CHECKPOINT = "checkpoint.safetensors"
SCRATCH_SEED = 1_000_003
"""Added to the seed in retraining, so that fresh weights are not those that the search began at."""


def search(run: Run) -> TrainingResult | None:
    """None with `search.steps` 0, where derivations start from the network as given."""
    if run.has_weights:
        return run.finished(TrainingResult, "search")
    try:
        supernet, result = _train(run, _search_loop, "search", folder.SUPERNET)
    except Diverged as error:
        raise Diverged(f"{error} Other settings need another --run.") from None
    if result.steps < run.config.search.steps:
        run.session.note(f"The genotype settled, so the search ended at step {result.steps}.")
    content = {"trained_on": run.task.trained_on}
    write_tensors(run.path / result.model, "supernet", content, supernet.state_dict())
    result.save(run.path / "search")
    return result


def retrain(
    run: Run, derived: DerivationResult, *callbacks: Callback, current: bool = False
) -> TrainingResult:
    """With `current`, a model that is made now becomes the run's."""
    stage = _stage(run, derived)
    if finished := run.finished(TrainingResult, stage):
        run.refuse_changed_code(finished, run.retraining_task)
        return finished
    trained_on = set(run.task.trained_on)
    if not run.config.retrain.from_scratch:
        trained_on |= set(read_model(run.path / str(derived.model))[0].trained_on)
        if seen := sorted(name for key, name in run.task.validated_on.items() if key in trained_on):
            who = "model" if run.config.model else "search"
            run.session.note(f"Validation scores too high: the {who} saw {listed(seen)}.")
    # Each model of a chain of `--model` runs gets batches of its own.
    seed = int(text_digest([run.config.seed, run.start.digest])[:8], 16) if run.start else None
    make_loop, file = partial(_retraining_loop, derived, stage, seed), f"{stage}.safetensors"
    network, result = _train(run, make_loop, stage, file, callbacks)
    model = ModelFile(network, derived.genotype, run.blueprint, trained_on)
    model.save(run.path / file)
    if current:
        run.point_to(result.model)
    result.save(run.path / stage)
    return result


def _search_loop(run: Run) -> Loop:
    config = run.config
    threshold = DEFAULT_THRESHOLD if config.derive.threshold is None else config.derive.threshold
    return Search(run.supernet(), run.task, config.search, config.seed, run.device, threshold)


def _retraining_loop(
    derived: DerivationResult, stage: str, model_seed: int | None, run: Run
) -> Loop:
    config, blueprint = run.config, run.blueprint
    build = blueprint.fresh_start_of if config.retrain.from_scratch else blueprint.start_of
    network = untrained(build(derived.genotype, config.seed + SCRATCH_SEED), derived.genotype)
    if not config.retrain.from_scratch:
        fresh, state = network.state_dict(), read_model(run.path / str(derived.model))[1]
        fitting = {k: v for k, v in state.items() if k in fresh and fresh[k].shape == v.shape}
        network.load_state_dict(fresh | fitting)
        if new := sorted({key.rpartition(".")[0] for key in fresh.keys() - fitting.keys()}):
            where = worded(blueprint.task_options)
            run.session.note(f"New at {where}, and so untrained: {listed(new)}.")
    task, settings = run.retraining_task, config.retrain
    if settings.lr == "auto":
        settings = settings.but(lr=_rate(run, network, run.path / stage / CHECKPOINT))
    loop = Retraining(network, task, settings, None if model_seed else config.seed, run.device)
    loop.keeps_best = config.retrain.keep == "best"
    if model_seed:
        loop.seed = model_seed  # A checkpoint's own prevails, which in format 1 is `config.seed`.
    return loop


def _rate(run: Run, network: nn.Module, checkpoint: Path) -> float:
    """That of the training which is resumed, or else the best in short trials."""
    if checkpoint.exists():
        return float(load_checkpoint(checkpoint)["settings"]["lr"])
    settings, session = run.config.retrain, run.session
    if not settings.steps:
        return RATES[0]
    session.note("Trying learning rates.")
    rate = best_rate(network, run.retraining_task, settings, run.config.seed, run.device)
    session.note(f"The trials chose a learning rate of {rate:g}.")
    return rate


def _train(
    run: Run, make: Callable[[Run], Loop], stage: str, file: str, callbacks: Sequence[Callback] = ()
) -> tuple[nn.Module, TrainingResult]:
    def log(progress: Progress) -> None:
        # Written whole, so that a resumed run neither repeats nor lacks a line.
        if progress.metrics is not None:
            lines = [json.dumps(header("metrics") | record) for record in progress.history]
            write_text(run.path / stage / "metrics.jsonl", "\n".join(lines) + "\n")

    checkpoint = run.path / stage / CHECKPOINT
    if checkpoint.exists():
        run.session.note(f"Resuming from {checkpoint}.")
    try:
        loop, outcome = workers.train(run, make, checkpoint, [log, *callbacks])
    except Diverged as error:
        write_text(run.path / stage / "failed.txt", f"{error}\n")
        raise
    at_start = outcome.history[0]["metrics"]
    return loop.model, TrainingResult(file, outcome.steps, outcome.metrics, at_start)


def _stage(run: Run, derived: DerivationResult) -> str:
    """The folder, within the run, of the training with these settings. It records them."""
    parent, stem = run.path / derived.name, "retrained"
    stem = "scratch" if run.config.retrain.from_scratch else stem
    identity = {k: v for k, v in run.identity.items() if group(k) not in ("search", "derive")}
    others = {
        file.parent: JsonFile(file, "training").content
        for file in sorted(parent.glob("*/settings.json"))
    }
    changes = {
        other: folder.changes(stored["identity"], identity, run.config.defaults())
        for other, stored in others.items()
    }
    place = next((other for other in others if not changes[other]), None)
    for other in () if place else others:
        ended = TrainingResult.find(other) or (other / "failed.txt").exists()
        if not ended and other.name.startswith(stem):
            raise DenseNASError(
                f"{other} is unfinished, and has other settings: "
                f"{'; '.join(changes[other].values())}.\n"
                "Repeat its command to finish it, or delete that folder."
            )
    paths = (parent / f"{stem}-{number}".removesuffix("-1") for number in count(1))
    free = (p for p in paths if p not in others and not p.with_suffix(".safetensors").exists())
    place, settings, now = place or next(free), folder.stored(run.path), run.config.flat()
    changed = {key: now[key] for key in now if now[key] != settings.get(key, now[key])}
    places = {key: changed[key] for key in run.plugin.locations if key in changed}
    if place not in others or others[place].get("places", {}) != places:
        write_json(place / "settings.json", "training", {"identity": identity, "places": places})
    stage = f"{derived.name}/{place.name}"
    keys = [key for key in changed if key in places or key in identity.keys() - folder.BY_CONTENT]
    run.write_config(stage, {key: now[key] for key in ("seed", *keys)})
    return stage
