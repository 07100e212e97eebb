"""Ending a trial that is too large or too weak to be worth its retraining.

Optuna's pruners refuse a study with two objectives, and know nothing of size.
"""

from densenas.runs.results import DerivationResult
from densenas.training.progress import Progress
from densenas.tune.study import Study, Trial
from densenas.tune.study_spec import StudySpec

FEWEST_RIVALS = 3
BEFORE, HALFWAY = "before retraining", "halfway through retraining"
TOLERATED = {BEFORE: 0.75, HALFWAY: 0.5}
"""The share of its rivals that may be ahead of a trial. Retraining still mends much at first."""


class Pruned(Exception):
    """The message says why."""


class Pruner:
    """Keeps the trial's size and quality up to date, and raises `Pruned`."""

    def __init__(self, trial: Trial, study: Study, plan: StudySpec) -> None:
        self.trial, self.study, self.plan = trial, study, plan
        self._metric = plan.run.task.metric

    def derived(self, derived: DerivationResult, *, inherits: bool) -> None:
        assert derived.metrics is not None
        self.trial.params, self.trial.quality = derived.params, derived.metrics[self._metric]
        if self.plan.max_params and derived.params > self.plan.max_params:
            raise Pruned(f"Over the limit of {self.plan.max_params:,} parameters.")
        if inherits:
            self._check(BEFORE, self.trial.quality)

    def retraining(self, progress: Progress) -> None:
        if progress.metrics is not None and progress.steps / 2 <= progress.step < progress.steps:
            self._check(HALFWAY, progress.metrics[self._metric])

    def _check(self, point: str, quality: float) -> None:
        if point in self.trial.checks:
            return
        self.trial.quality = self.trial.checks[point] = quality
        rivals = [other.checks[point] for other in self._rivals() if point in other.checks]
        ahead = sum(self.plan.merit(rival) > self.plan.merit(quality) for rival in rivals)
        if len(rivals) >= FEWEST_RIVALS and ahead > TOLERATED[point] * len(rivals):
            raise Pruned(f"Behind {ahead} of {len(rivals)} rivals {point}.")
        # A resumed training does not come by here again.
        self.study.save(self.trial)

    def _rivals(self) -> list[Trial]:
        """On a front, a trial loses nothing by being behind a larger one."""
        largest = self.plan.max_params or self.trial.scores[1]
        complete = (other for other in self.study.trials() if other.state == "complete")
        return [other for other in complete if other.scores[1] <= largest]
