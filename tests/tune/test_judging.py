from contextlib import nullcontext
from pathlib import Path

import pytest

from densenas.training.progress import Progress
from densenas.tune.early_stopping import HALFWAY, Pruned, Pruner
from densenas.tune.findings import recommend
from densenas.tune.study import Study, Trial


@pytest.mark.parametrize(
    ("max_params", "params", "loss", "step", "pruned"),
    [
        (None, 300, 2.5, 5, True),
        (None, 300, 1.5, 5, False),
        (None, 50, 9.0, 5, False),  # the smallest so far has a place on the front
        ("1K", 50, 9.0, 5, True),
        ("1K", 50, 9.0, 4, False),
        ("1K", 50, 9.0, 10, False),  # nothing is left to save
    ],
)
def test_a_trial_behind_most_rivals_is_pruned_halfway(plan, max_params, params, loss, step, pruned):
    study = Study(Path("study"))
    for number, rival in enumerate([1.0, 2.0, 3.0]):
        study.save(Trial(number, {}, "complete", 100, rival, {HALFWAY: rival}))
    pruner = Pruner(Trial(3, {}, params=params), study, plan(max_params=max_params))
    with pytest.raises(Pruned, match="of 3 rivals") if pruned else nullcontext():
        pruner.retraining(Progress("retrain", step, 10, metrics={"loss": loss}))
    assert pruner.trial.checks == ({HALFWAY: loss} if step == 5 else {})


@pytest.mark.parametrize(
    ("qualities", "number", "why"),
    [
        ([30, 34, 34.5, 35], 1, "the knee"),
        ([5, 4, 1.1, 1], 2, "the knee"),
        ([30, 30.1, 35], 2, "the best quality"),
        ([30], 0, "the best quality"),
    ],
)
def test_the_knee_of_a_front_is_recommended(qualities, number, why):
    front = [Trial(n, {}, "complete", 100 * (n + 1), q) for n, q in enumerate(qualities)]
    trial, picked_as = recommend(front)
    assert trial.number == number
    assert picked_as.startswith(why)
