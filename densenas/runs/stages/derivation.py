"""The stage that derives: each result is a folder with a genotype and its inherited weights."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from densenas.digests import file_digest
from densenas.errors import DenseNASError
from densenas.runs.configuration.overrides import flatten
from densenas.runs.model_files.model_file import ModelFile
from densenas.runs.results import DerivationResult, Front, NetworkSize
from densenas.runs.run import Run
from densenas.shrinking.config import Rule
from densenas.shrinking.summary import moves_text, pinned_text
from densenas.space.genotype import Genotype
from densenas.tasks.base import validate
from densenas.viz.charts import front_chart
from densenas.viz.graphs import plot

_AXES = {
    "params": ("params", "Parameters"),
    "multi-adds": ("multi_adds", "MACs"),
    "latency": ("seconds", "Latency (s)"),
}


def derive(run: Run, rule: Rule, *, current: bool = False) -> DerivationResult:
    """With `current`, a model that is made now becomes the run's."""
    if derived := run.finished(DerivationResult, rule.name):
        _restore_genotype(run, derived)
    else:
        run.session.note(f"Deriving by {rule}.")
        derived = _derived(run, rule.name, rule)
        if current:
            run.point_to(derived.model)
        derived.save(run.path / rule.name)
    run.write_config(rule.name, flatten({"derive": rule.model_dump(mode="json")}))
    return derived


def adopt(run: Run, genotype: Genotype, name: str | None = None) -> DerivationResult:
    """A derivation for a genotype that no rule made. Unless named, it inherits what it can."""
    inherits, content = name is None and run.has_weights, replace(genotype, shares={}).to_dict()
    content = content if len(content) > 1 else genotype.junctions  # as format 1 named its folders
    digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:8]
    is_dense = genotype.count("full") == sum(map(len, genotype.junctions.values()))
    is_dense &= not (genotype.changes or genotype.base)
    name = name or ("dense" if is_dense else f"genotype-{digest}")
    derived = run.finished(DerivationResult, name)
    if derived and (derived.model or not inherits):
        return derived
    if inherits:
        derived = _derived(run, name, genotype)
    else:
        derived = DerivationResult.of(name, name, genotype, run.blueprint.size(genotype))
        genotype.save(run.path / name / "genotype.json")
    derived.save(run.path / name)
    return derived


def draw(run: Run, derived: DerivationResult) -> None:
    """The blocks of a network that has junctions, and what its layers kept."""
    names = ["blocks.svg", "blocks.png"] * bool(derived.junctions)
    names += ["layers.svg"] * bool(derived.layers and derived.changes)
    try:
        for picture in (run.path / derived.name / name for name in names):
            if not picture.exists() and picture.stem == "layers":
                plot(derived.drawable(), picture)
            elif not picture.exists():
                plot(run.wiring.checked(derived.genotype), picture)
    except DenseNASError as error:  # no reason to lose the network
        run.session.note(f"No pictures: {error}")


def front(run: Run, rule: Rule) -> Front:
    """Size against quality. `rule` says what to count and how to shrink, but no budget."""
    name = rule.but(budget="100%").name.replace("budget-100pct", "front")
    if finished := Front.find(run.path / name):
        return finished
    task = run.task
    points: list[dict[str, Any]] = []
    for found in run.shrinker(run.source()[0]).front(rule):
        size = NetworkSize.counted(found.genotype, found.cost, found.dense_cost)
        point: dict[str, Any] = {"budget": found.rule.budget, **vars(found.cost)}
        point |= {"connections": size.connections}
        point |= {"metrics": validate(found.model.to(run.device), task)}
        points.append(point | {"seconds": found.timing.seconds} if found.timing else point)
    points.reverse()
    key, label = _AXES[rule.cost]
    *smaller, largest = [(point[key], point["metrics"][task.metric]) for point in points]
    quality = f"Validation {task.metric}{run.session.against}"
    for chart in (run.path / name / "front.svg", run.path / name / "front.png"):
        front_chart(chart, smaller, largest, cost_label=label, metric_label=quality)
    run.write_config(name, flatten({"derive": rule.model_dump(mode="json")}))
    result = Front(name, rule.cost, task.metric, points)
    result.save(run.path / name)
    return result


def _restore_genotype(run: Run, derived: DerivationResult) -> None:
    """A rule's genotype must be what the rule made, so an edit of it is moved aside."""
    path, genotype = run.path / derived.name / "genotype.json", derived.genotype
    with suppress(DenseNASError):
        if Genotype.load(path) == genotype:
            return
    if path.exists():
        aside = path.replace(path.with_name(f"edited-{file_digest(path)[:8]}.json"))
        run.session.note(f"Your edit of the genotype is now {aside}, for retrain --genotype.")
    genotype.save(path)


def _derived(run: Run, name: str, by: Rule | Genotype) -> DerivationResult:
    """Makes the network, and writes it with its genotype."""
    source, trained_on = run.source(needs_supernet=isinstance(by, Genotype) and bool(by.junctions))
    shrinker, repair = run.shrinker(source), run.config.derive.repair
    found = shrinker.derive(by) if isinstance(by, Rule) else shrinker.adopt(by, repair=repair)
    file, timing, pinned = f"{name}/inherited.safetensors", found.timing, pinned_text(found.pinned)
    found.genotype.save(run.path / name / "genotype.json")
    ModelFile(found.model, found.genotype, run.blueprint, trained_on).save(run.path / file)
    is_scored = run.config.search.steps or run.plugin.perfect_score is not None
    notes = [moves_text(found.layers), str(found.fidelity)] if found.fidelity else []
    notes += ["Kept at their width:", *pinned] if pinned and found.rule.budget else []
    return DerivationResult.of(
        name,
        str(by) if isinstance(by, Rule) else name,
        found.genotype,
        NetworkSize.counted(found.genotype, found.cost, found.dense_cost),
        model=file,
        metrics=validate(found.model.to(run.device), run.task),
        dense_metrics=None if is_scored else validate(source.to(run.device), run.task),
        seconds=timing and timing.seconds,
        dense_seconds=timing and timing.dense_seconds,
        fidelity=found.fidelity and asdict(found.fidelity) | {"ruined": found.fidelity.ruined},
        layers=json.loads(json.dumps([asdict(layer) for layer in found.layers])),
        notes=notes,
    )
