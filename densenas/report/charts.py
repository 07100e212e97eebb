"""Which of a run's figures go into each chart."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from densenas.report.contents import Contents, Record, Training, basis
from densenas.report.metric import Metric
from densenas.report.scores import Board
from densenas.runs.results import Size
from densenas.tasks.sr.metrics import PERFECT_PSNR
from densenas.viz.canvas import Point
from densenas.viz.curves import Curve, curves_chart, shares_chart
from densenas.viz.figure import Files
from densenas.viz.tradeoffs import leads_chart, size_chart

MOST_TRAININGS = 5


@dataclass(frozen=True)
class Charts:
    """Each method gives a chart's files, or None where the run has nothing to put in it."""

    contents: Contents
    metric: Metric
    validation: Board | None
    size: Size | None

    def validation_curves(self) -> Files | None:
        curves = list(self._curves(self._score))
        return curves_chart(curves, self._label, self._bicubic) if curves else None

    def loss_curves(self) -> Files | None:
        curves = list(self._curves(lambda record: record["loss"]))
        return curves_chart(curves, "Training loss") if curves else None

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

    def size_against_quality(self) -> Files | None:
        """At the search's scale and on its data, or else at the model's."""
        contents, key = self.contents, self.metric.key
        own = basis(contents.identity if contents.search else contents.model_identity)
        same_size = own[0] == contents.derived_scale
        points: dict[str, list[Point]] = defaultdict(list)
        for derived in contents.derivations:
            if derived.metrics:
                points["not retrained"].append((derived.params, derived.metrics[key]))
        for training in contents.trainings:
            if training.result and training.basis == own and same_size:
                points["retrained"].append((training.derived.params, training.result.metrics[key]))
        if contents.search and contents.derived and (contents.search.steps or not contents.distils):
            points["dense"].append((contents.derived.dense_params, contents.search.metrics[key]))
        for point in contents.front["points"] if contents.front else ():
            if not (contents.distils and point["budget"] == "100%"):
                points["each budget, not retrained"].append(
                    (point["params"], point["metrics"][key])
                )
        shown = basis(contents.model_identity) == own
        if shown and self.size and contents.metrics:
            points["this model"].append((self.size.params, contents.metrics[key]))
        if len({point for kind in points.values() for point in kind}) < 2:
            return None
        return size_chart(points, self._label, self._bicubic if shown else None)

    def controls(self) -> Files | None:
        if self.contents.comparison is None:
            return None
        rows = [row for row in self.contents.comparison["contenders"] if row["lead"]]
        leads = {row["name"]: (row["lead"]["mean"], row["lead"]["interval"]) for row in rows}
        return leads_chart(leads, f"Lead of the searched wiring, {self.metric.label}")

    @property
    def _label(self) -> str:
        return f"Validation {self.metric.label}"

    @property
    def _bicubic(self) -> float | None:
        board = self.validation
        return board.bicubic[self.metric.key] if board and board.bicubic else None

    def _score(self, record: Record) -> float | None:
        """A teacher's perfect score against itself would flatten the rest."""
        value = record["metrics"][self.metric.key]
        return None if self.contents.distils and value >= PERFECT_PSNR else value

    def _curves(self, value: Callable[[Record], float | None]) -> Iterator[Curve]:
        """A training that inherits goes on from the step at which the search ended."""
        contents, searched = self.contents, 0
        if contents.search_is_comparable and len(contents.search_history) > 1:
            searched = contents.search_history[-1]["step"]
            if points := _points(contents.search_history, value):
                yield Curve("search (dense)", points, "search")
        own = basis(contents.model_identity)
        alike = [t for t in contents.trainings if t.derived is contents.derived and t.basis == own]
        for training in sorted(alike, key=lambda t: t is not contents.training)[:MOST_TRAININGS]:
            if points := _points(training.history, value, 0 if training.from_scratch else searched):
                chosen = training is contents.training
                yield Curve(_name(training, chosen), points, "chosen" if chosen else "other")


def _points(
    history: list[Record], value: Callable[[Record], float | None], after: int = 0
) -> list[tuple[int, float]]:
    return [(after + r["step"], found) for r in history if (found := value(r)) is not None]


def _name(training: Training, chosen: bool) -> str:
    return f"{training.name} (this model)" if chosen else training.name
