"""Size against validation quality, for every size that one search gives."""

import math
from dataclasses import dataclass
from typing import Any

from densenas.deploy.latency import Stopwatch
from densenas.runs.results import Stored
from densenas.runs.stages.derivation import Derivations
from densenas.runs.stages.open_run import OpenRun
from densenas.shrinking.rule import Rule
from densenas.shrinking.selection import smallest
from densenas.tasks.base import validate
from densenas.viz.charts import front_chart

POINTS = 10


@dataclass(frozen=True)
class Front(Stored):
    kind = "front"

    folder: str
    cost: str
    metric: str
    points: list[dict[str, Any]]
    """From the smallest to dense: `budget`, `params`, `multi_adds`, `connections`, `metrics`,
    and `seconds` where the cost is latency."""


def front(run: OpenRun, rule: Rule) -> Front:
    """`rule` says what to count and whether to repair. The budgets are chosen here."""
    folder = run.path / _folder_name(rule)
    if finished := Front.find(folder):
        return finished
    deriver, task = Derivations(run).deriver, run.setup.task
    wiring, dense = deriver.wiring, deriver.dense_cost[rule.measure]
    least = wiring.cost(smallest(wiring, rule.measure))[rule.measure] / dense
    # Geometric steps: the small end is where quality changes.
    shares = sorted({math.ceil(100 * least ** (n / POINTS)) for n in range(POINTS)})
    watch = None
    if rule.cost == "latency":
        whole = deriver.network(wiring.dense(), repair=False)
        watch = Stopwatch(whole, task.example(), rule.runtime, rule.input_size)
    counted = Rule(cost="params" if rule.cost == "params" else "multi-adds", repair=rule.repair)
    points: list[dict[str, Any]] = []
    for share in shares:
        run.session.count("Deriving", len(points), len(shares))
        derived = deriver.derive(counted.but(budget=f"{share}%"))
        point = {
            "budget": f"{share}%",
            "params": derived.cost.params,
            "multi_adds": derived.cost.multi_adds,
            "connections": derived.genotype.connections,
            "metrics": validate(derived.model, task),
        }
        points.append(point | {"seconds": watch.time(derived.model).seconds} if watch else point)
    run.session.count("Deriving", len(points), len(shares))
    key, label = {
        "params": ("params", "Parameters"),
        "multi-adds": ("multi_adds", "Multiply-adds"),
        "latency": ("seconds", "Latency (s)"),
    }[rule.cost]
    *smaller, largest = [(point[key], point["metrics"][task.metric]) for point in points]
    for chart in (folder / "front.svg", folder / "front.png"):
        front_chart(
            chart, smaller, largest, cost_label=label, metric_label=f"Validation {task.metric}"
        )
    result = Front(folder.name, rule.cost, task.metric, points)
    result.save(folder)
    return result


def _folder_name(rule: Rule) -> str:
    parts = ["front", None if rule.cost == "params" else rule.cost]
    if rule.cost == "latency":
        parts += [rule.runtime, rule.input_size]
    return "-".join(filter(None, [*parts, None if rule.repair else "unrepaired"]))
