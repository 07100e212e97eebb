"""The stage that derives: each result is a folder with a genotype and its inherited weights."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from densenas.deploy.latency import Stopwatch
from densenas.digests import file_digest
from densenas.errors import DenseNASError
from densenas.runs.model_file import ModelFile
from densenas.runs.overrides import flatten
from densenas.runs.results import DerivationResult, Front
from densenas.runs.run import Run
from densenas.shrinking.rule import Rule
from densenas.shrinking.selection import smallest
from densenas.space.genotype import Genotype
from densenas.tasks.base import validate
from densenas.viz.charts import front_chart
from densenas.viz.graphs import plot

FRONT_POINTS = 10
_AXES = {
    "params": ("params", "Parameters"),
    "multi-adds": ("multi_adds", "Multiply-adds"),
    "latency": ("seconds", "Latency (s)"),
}


def derive(run: Run, rule: Rule, *, current: bool = False) -> DerivationResult:
    """With `current`, a model that is made now becomes the run's."""
    if derived := run.finished(DerivationResult, rule.name):
        _restore_genotype(run, derived)
    else:
        deriver = run.deriver
        run.session.note(f"Deriving by {rule}.")
        genotype, timing = deriver.choose(rule)
        network = deriver.network(genotype, repair=rule.repair)
        derived = _write(run, rule.name, str(rule), genotype, network)
        if timing:
            derived = replace(derived, seconds=timing.seconds, dense_seconds=timing.dense_seconds)
        if current:
            run.point_to(derived.model)
        derived.save(run.path / rule.name)
    run.write_config(rule.name, flatten({"derive": rule.model_dump()}))
    return derived


def adopt(run: Run, genotype: Genotype, name: str | None = None) -> DerivationResult:
    """A derivation for a genotype that no rule made. Unless named, it inherits what it can."""
    inherits = name is None and run.has_weights
    checked = run.wiring.genotype(genotype.junctions, genotype.shares)
    digest = hashlib.sha256(json.dumps(checked.junctions).encode()).hexdigest()[:8]
    name = name or ("dense" if checked == run.wiring.dense() else f"genotype-{digest}")
    derived = run.finished(DerivationResult, name)
    if not derived or (inherits and not derived.model):
        repair = run.config.derive.repair
        network = run.deriver.network(checked, repair=repair) if inherits else None
        derived = _write(run, name, name, checked, network)
        derived.save(run.path / name)
    return derived


def draw(run: Run, derived: DerivationResult) -> None:
    try:
        for picture in (run.path / derived.name / f"blocks.{kind}" for kind in ("svg", "png")):
            if not picture.exists():
                plot(derived.genotype(run.wiring), picture)
    except DenseNASError as error:  # no reason to lose the network
        run.session.note(f"No pictures: {error}")


def front(run: Run, rule: Rule) -> Front:
    """Size against quality. `rule` says what to count and whether to repair, but no budget."""
    name = rule.but(budget="100%").name.replace("budget-100pct", "front")
    if finished := Front.find(run.path / name):
        return finished
    deriver, task = run.deriver, run.task
    wiring, dense = deriver.wiring, deriver.dense_cost[rule.measure]
    least = wiring.cost(smallest(wiring, rule.measure))[rule.measure] / dense
    # Geometric steps: the small end is where quality changes.
    shares = sorted({math.ceil(100 * least ** (n / FRONT_POINTS)) for n in range(FRONT_POINTS)})
    watch = None
    if rule.cost == "latency":
        whole = deriver.network(wiring.dense(), repair=False)
        watch = Stopwatch(whole, task.example(), rule.runtime, rule.input_size)
    counted = Rule(cost="params" if rule.cost == "params" else "multi-adds", repair=rule.repair)
    points: list[dict[str, Any]] = []
    for share in shares:
        run.session.count("Deriving", len(points), len(shares))
        derived = deriver.derive(counted.but(budget=f"{share}%"))
        point = {"budget": f"{share}%", **vars(derived.cost)}
        point |= {"connections": derived.genotype.connections}
        point |= {"metrics": validate(derived.model, task)}
        points.append(point | {"seconds": watch.time(derived.model).seconds} if watch else point)
    run.session.count("Deriving", len(points), len(shares))
    key, label = _AXES[rule.cost]
    *smaller, largest = [(point[key], point["metrics"][task.metric]) for point in points]
    quality = f"Validation {task.metric}{run.session.against}"
    for chart in (run.path / name / "front.svg", run.path / name / "front.png"):
        front_chart(chart, smaller, largest, cost_label=label, metric_label=quality)
    run.write_config(name, flatten({"derive": rule.model_dump()}))
    result = Front(name, rule.cost, task.metric, points)
    result.save(run.path / name)
    return result


def _restore_genotype(run: Run, derived: DerivationResult) -> None:
    """A rule's genotype must be what the rule made, so an edit of it is moved aside."""
    path, genotype = run.path / derived.name / "genotype.json", derived.genotype(run.wiring)
    with suppress(DenseNASError):
        if Genotype.load(path) == genotype:
            return
    if path.exists():
        aside = path.replace(path.with_name(f"edited-{file_digest(path)[:8]}.json"))
        run.session.note(f"Your edit of the genotype is now {aside}, for retrain --genotype.")
    genotype.save(path)


def _write(
    run: Run, name: str, rule: str, genotype: Genotype, network: nn.Module | None
) -> DerivationResult:
    genotype.save(run.path / name / "genotype.json")
    derived = DerivationResult.of(name, rule, genotype, run.wiring)
    if network is None:
        return derived
    (supernet, trained_on), file = run.trained_supernet, f"{name}/inherited.safetensors"
    ModelFile(network, genotype, run.wiring, run.blueprint, trained_on).save(run.path / file)
    is_scored = run.config.search.steps or run.plugin.perfect_score is not None
    dense = None if is_scored else validate(supernet, run.task)
    return replace(derived, model=file, metrics=validate(network, run.task), dense_metrics=dense)
