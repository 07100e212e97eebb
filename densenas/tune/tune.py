"""One process's work on a study: take a trial, see it to its end, and again."""

import math
import re
import time
from functools import partial
from pathlib import Path

from densenas.errors import DenseNASError, Stopped, is_out_of_memory
from densenas.runs import folder
from densenas.runs.configuration.overrides import Overrides
from densenas.runs.session import OUT_OF_TIME_FILE, Session
from densenas.runs.stages import derivation, training
from densenas.tune.early_stopping import Pruned, Pruner
from densenas.tune.findings import Findings, publish
from densenas.tune.sampler import propose
from densenas.tune.study import Study, Trial
from densenas.tune.study_spec import StudySpec

WAIT_SECONDS = 0.5
MOST_PUT_OFF = 3
"""One trial may be too large for this device. With this many, the device is full."""
_MACHINE = re.compile(r"killed by signal|exited unexp")


def tune(
    path: Path | None,
    given: Overrides,
    session: Session,
    trials: int | None = None,
    ranges: Path | None = None,
    max_params: str | None = None,
) -> tuple[Path, Findings]:
    """Returns when the whole study has ended, so that it can take over from a process that dies."""
    plan = StudySpec(given, ranges, max_params, Study(path).read() if path else {}, session)
    study = Study(path or folder.new_folder("tune"))
    study.join(plan, trials)
    session.run = study.path
    session.note(f"Study folder: {study.path}")
    (study.path / OUT_OF_TIME_FILE).unlink(missing_ok=True)
    put_off: dict[int, str] = {}
    while len(put_off) < MOST_PUT_OFF and not study.finished(but_for=put_off):
        if session.should_stop():
            raise Stopped("Stopped between trials.")
        with study.claim(partial(propose, plan), but_for=put_off) as trial:
            if trial is None:
                session.note("Waiting for the trials that other processes have.")
                time.sleep(WAIT_SECONDS)
                continue
            if fault := _attempt(trial, study, plan, session):
                put_off[trial.number] = fault
            study.save(trial)
        publish(study, plan)
    findings = publish(study, plan)
    for number, fault in put_off.items():
        if findings.trials[number].state == "running":
            raise OSError(f"Trial {number} of {study.path} is unfinished: {fault.rstrip('.')}")
    if findings.best is None:
        last = findings.trials[-1]
        raise DenseNASError(
            f"No trial in {study.path} is complete. Raise --trials, or change the ranges in "
            f"another --run.\nTrial {last.number}: {last.reason}"
        )
    return study.path, findings


def _attempt(trial: Trial, study: Study, plan: StudySpec, session: Session) -> str | None:
    """Leaves the trial ended, or else returns the fault of the machine that stopped it."""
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
        session.raise_if_signalled()
        if fault := _machine_fault(error):
            session.close_bar()
            session.note(f"Trial {trial.number} is put off: {fault}")
            return fault
        kind = "" if isinstance(error, DenseNASError) else f"{type(error).__name__}: "
        trial.state, trial.quality = "failed", None
        trial.reason = f"{kind}{error}".partition("\n")[0]
    session.close_bar()
    metric = plan.run.task.metric
    outcome = (
        trial.reason
        or f"{metric}{session.against} {trial.quality:.5g} with {trial.params:,} parameters."
    )
    session.note(f"Trial {trial.number} {trial.state}: {outcome}")
    return None


def _machine_fault(error: BaseException | None) -> str | None:
    """Running out of memory, or a killed worker, also as the cause of another error."""
    if error is None:
        return None
    text = str(error).partition("\n")[0]
    if is_out_of_memory(error) or _MACHINE.search(text):
        return text or "out of memory"
    return _machine_fault(error.__cause__)


def _train(trial: Trial, study: Study, plan: StudySpec) -> float:
    run, pruner = plan.run_with(trial.values), Pruner(trial, study, plan)
    rule = run.check_for_search()
    with run.opened(study.folder(trial.number)):
        training.search(run)
        derived = derivation.derive(run, rule)
        run.point_to(derived.model)
        pruner.derived(derived, inherits=not run.config.retrain.from_scratch)
        retrained = training.retrain(run, derived, pruner.retraining)
        run.point_to(retrained.model)
    quality = retrained.metrics[run.task.metric]
    if not math.isfinite(quality):
        raise DenseNASError(f"The validation {run.task.metric} is {quality}.")
    return quality
