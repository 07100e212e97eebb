"""The next trial's values, from Optuna's TPE sampler.

Optuna's study is built anew from the records for each proposal, with a seed of the trial's own.
So a proposal depends on the trials before it alone, however often the work was interrupted.
"""

from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from densenas.tune.study import Trial
from densenas.tune.study_spec import StudySpec

RANDOM_TRIALS = 5
DRAWS = 20
"""Values that were tried would give the same result again, so others are drawn, this often."""


def propose(plan: StudySpec, earlier: list[Trial]) -> Trial:
    number, tried = len(earlier), [trial.values for trial in earlier]
    seed = int(np.random.SeedSequence([plan.run.config.seed, number]).generate_state(1)[0])
    distributions = {key: span.distribution for key, span in plan.ranges.items()}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        directions=["maximize"] if plan.max_params else ["maximize", "minimize"],
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS),
    )
    for trial in earlier:
        drawn = {key: span.drawn(trial.values[key]) for key, span in plan.ranges.items()}
        fate = _fate(trial, plan)
        study.add_trial(optuna.create_trial(params=drawn, distributions=distributions, **fate))
    for _ in range(DRAWS):
        drawn = study.ask(distributions).params
        values = {key: span.value(drawn[key]) for key, span in plan.ranges.items()}
        if values not in tried:
            break
    return Trial(number, values)


def _fate(trial: Trial, plan: StudySpec) -> dict[str, Any]:
    if trial.state == "running":
        return {"state": TrialState.RUNNING}
    if trial.state == "complete":
        quality, params = trial.scores
        merit = plan.merit(quality)
        return {"values": [merit] if plan.max_params else [merit, params]}
    # The sampler passes over failures, but steers away from what is pruned. Until a trial meets
    # the limit, it makes for the smallest.
    nearness = {0: -trial.params} if plan.max_params and trial.params else {}
    return {"state": TrialState.PRUNED, "intermediate_values": nearness}
