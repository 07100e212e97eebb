"""One process's work on a study: take a trial, see it to its end, and again."""

import math
import time
from functools import partial
from pathlib import Path

from densenas.errors import DenseNASError, Stopped
from densenas.runs import derivation, folder, training
from densenas.runs.overrides import Overrides
from densenas.runs.session import Session
from densenas.tune.findings import Findings, publish
from densenas.tune.plan import Plan
from densenas.tune.pruning import Pruned, Pruner
from densenas.tune.sampling import propose
from densenas.tune.study import Study, Trial

WAIT_SECONDS = 0.5


def tune(
    path: Path | None,
    given: Overrides,
    session: Session,
    trials: int | None = None,
    ranges: Path | None = None,
    max_params: str | None = None,
) -> tuple[Path, Findings]:
    """Returns when the whole study has ended, so that it can take over from a process that dies."""
    plan = Plan(given, ranges, max_params, Study(path).read() if path else {}, session)
    study = Study(path or folder.new_folder("tune"))
    study.join(plan, trials)
    session.run = study.path
    session.note(f"Study folder: {study.path}")
    while not study.finished:
        if session.should_stop():
            raise Stopped("Stopped between trials.")
        with study.claim(partial(propose, plan)) as trial:
            if trial is None:
                session.note("Waiting for the trials that other processes have.")
                time.sleep(WAIT_SECONDS)
                continue
            _attempt(trial, study, plan, session)
            study.save(trial)
        publish(study, plan)
    findings = publish(study, plan)
    if findings.best is None:
        last = findings.trials[-1]
        raise DenseNASError(
            f"No trial in {study.path} is complete. Raise --trials, or change the ranges in "
            f"another --run.\nTrial {last.number}: {last.reason}"
        )
    return study.path, findings


def _attempt(trial: Trial, study: Study, plan: Plan, session: Session) -> None:
    """Leaves the trial ended, unless what stopped it was no fault of its own."""
    values = ", ".join(f"{key}={value}" for key, value in trial.values.items())
    session.note(f"Trial {trial.number}: {values}")
    try:
        trial.quality = _train(trial, study, plan)
        trial.state = "complete"
    except Pruned as reason:
        trial.state, trial.reason = "pruned", str(reason)
    except OSError:
        raise
    except Exception as error:  # the user's own network or task may raise anything
        kind = "" if isinstance(error, DenseNASError) else f"{type(error).__name__}: "
        trial.state, trial.quality = "failed", None
        trial.reason = f"{kind}{error}".partition("\n")[0]
    session.close_bar()
    metric = plan.run.task.metric
    outcome = trial.reason or f"{metric} {trial.quality:.5g} with {trial.params:,} parameters."
    session.note(f"Trial {trial.number} {trial.state}: {outcome}")


def _train(trial: Trial, study: Study, plan: Plan) -> float:
    run, pruner = plan.run_with(trial.values), Pruner(trial, study, plan)
    rule = run.rule
    run.check()
    with run.opened(study.folder(trial.number)):
        training.search(run)
        derived = derivation.derive(run, rule)
        run.point_to(derived)
        pruner.derived(derived, inherits=not run.config.retrain.from_scratch)
        retrained = training.retrain(run, derived, pruner.retraining)
        run.point_to(retrained)
    quality = retrained.metrics[run.task.metric]
    if not math.isfinite(quality):
        raise DenseNASError(f"The validation {run.task.metric} is {quality}.")
    return quality
