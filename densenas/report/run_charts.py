"""Which of a run's figures go into each chart."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from densenas.report.contents import Contents, Record
from densenas.report.scores import Board
from densenas.runs.results import NetworkSize
from densenas.tasks.plugin import Metric
from densenas.viz.canvas import Point
from densenas.viz.figure import Files
from densenas.viz.report_charts import Curve, curves_chart, leads_chart, shares_chart, size_chart

MOST_TRAININGS = 5


class Charts:
    """Each method gives a chart's files, or None where the run has nothing to put in it."""

    def __init__(
        self, contents: Contents, key: str, metric: Metric, validation: Board | None
    ) -> None:
        self.contents, self.key, self.metric = contents, key, metric
        self._label = f"Validation {metric.label}{' against the teacher' * contents.distils}"
        baselines = validation.baseline if validation else {}
        self._baseline = next(((name, scores[key]) for name, scores in baselines.items()), None)

    def files(self, size: NetworkSize | None) -> dict[str, bytes]:
        scores, losses = list(self._curves(self._score)), list(self._curves(lambda r: r["loss"]))
        charts = {
            "validation": curves_chart(scores, self._label, self._baseline) if scores else None,
            "loss": curves_chart(losses, "Training loss") if losses else None,
            "search": self.search_curve(),
            "shares": self.shares(),
            "size": self.size_against_quality(size),
            "controls": self.controls(),
        }
        return {f"{n}.{kind}": file for n in charts for kind, file in (charts[n] or {}).items()}

    def search_curve(self) -> Files | None:
        """On its own, where it shares no scale or data with the model's training."""
        history = self.contents.search_history
        if self.contents.search_is_comparable or len(history) < 2:
            return None
        return curves_chart([Curve("search", _points(history, self._score), "search")], self._label)

    def shares(self) -> Files | None:
        history, derived = self.contents.search_history, self.contents.derived
        if len(history) < 2 or all(len(row) < 2 for row in history[-1]["shares"].values()):
            return None
        moved = [(record["step"], record["shares"]) for record in history]
        return shares_chart(moved, derived.junctions if derived else {})

    def size_against_quality(self, model_size: NetworkSize | None) -> Files | None:
        """On the search's task settings and data, or else on the model's."""
        contents, key = self.contents, self.key
        basis = contents.basis(contents.identity if contents.search else contents.model_identity)
        same_size = basis[0] == contents.derived_shape
        points: dict[str, list[Point]] = defaultdict(list)
        for derived in contents.derivations:
            if derived.metrics:
                points["not retrained"].append((derived.params, derived.metrics[key]))
        for training in contents.trainings:
            if training.result and contents.basis(training.identity) == basis and same_size:
                points["retrained"].append((training.derived.params, training.result.metrics[key]))
        if contents.derived and contents.dense_metrics:
            points["dense"].append((contents.derived.dense_params, contents.dense_metrics[key]))
        for point in contents.front["points"] if contents.front else ():
            if not (contents.distils and point["budget"] == "100%"):
                size, quality = point["params"], point["metrics"][key]
                points["each budget, not retrained"].append((size, quality))
        shown = contents.basis(contents.model_identity) == basis
        if shown and model_size and contents.metrics:
            points["this model"].append((model_size.params, contents.metrics[key]))
        if len({point for kind in points.values() for point in kind}) < 2:
            return None
        return size_chart(points, self._label, self._baseline if shown else None)

    def controls(self) -> Files | None:
        rows = self.contents.comparison["contenders"] if self.contents.comparison else []
        leads = {r["name"]: (r["lead"]["mean"], r["lead"]["interval"]) for r in rows if r["lead"]}
        label = f"Lead of the searched wiring, {self.metric.label}"
        return leads_chart(leads, label) if leads else None

    def _score(self, record: Record) -> float | None:
        """A teacher's perfect score against itself would flatten the rest."""
        value = record["metrics"][self.key]
        return None if value == self.contents.plugin.perfect_score else value

    def _curves(self, value: Callable[[Record], float | None]) -> Iterator[Curve]:
        """A training that inherits goes on from the step at which the search ended."""
        contents, searched = self.contents, 0
        if contents.search_is_comparable and len(contents.search_history) > 1:
            searched = contents.search_history[-1]["step"]
            if points := _points(contents.search_history, value):
                yield Curve("search (dense)", points, "search")
        basis = contents.basis(contents.model_identity)
        alike = [t for t in contents.trainings if t.derived is contents.derived]
        alike = [t for t in alike if contents.basis(t.identity) == basis]
        for training in sorted(alike, key=lambda t: t is not contents.training)[:MOST_TRAININGS]:
            if points := _points(training.history, value, 0 if training.from_scratch else searched):
                chosen = training is contents.training
                name = f"{training.name} (this model)" if chosen else training.name
                yield Curve(name, points, "chosen" if chosen else "other")


def _points(
    history: list[Record], value: Callable[[Record], float | None], after: int = 0
) -> list[tuple[int, float]]:
    return [(after + r["step"], found) for r in history if (found := value(r)) is not None]
