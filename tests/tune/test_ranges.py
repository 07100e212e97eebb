import pytest

from densenas.errors import DenseNASError
from densenas.tune.sampler import propose


def proposals(plan, count, quality=lambda values: 0.0):
    trials = []
    for _ in range(count):
        trial = propose(plan, trials)
        trial.state, trial.quality, trial.params = "complete", quality(trial.values), 10
        trials.append(trial)
    return [trial.values for trial in trials]


def test_each_kind_of_range_gives_values_of_its_kind(plan):
    ranges = """
    search:
      lr: {low: 1e-4, high: 1e-2, log: true}
      warmup: {low: 0, high: 1}
      optimizer: [adam, muon]
    retrain.lr_ramp: {low: 0.1, high: 0.3, step: 0.1}
    space.width: {low: 2, high: 8, step: 2}
    derive.budget: {low: 20%, high: 60%, step: 20%}
    """
    for values in proposals(plan(ranges), 8):
        assert 1e-4 <= values["search.lr"] <= 1e-2
        assert 0 < values["search.warmup"] < 1
        assert values["search.optimizer"] in ("adam", "muon")
        assert values["retrain.lr_ramp"] in (0.1, 0.2, 0.3)
        assert values["space.width"] in (2, 4, 6, 8)
        assert values["derive.budget"] in ("20%", "40%", "60%")


def test_a_budget_may_range_over_counts(plan):
    for values in proposals(plan("derive.budget: {low: 2K, high: 5000}"), 7):
        assert 2000 <= values["derive.budget"] <= 5000


def test_values_are_not_tried_twice_while_others_are_left(plan):
    widths = [values["space.width"] for values in proposals(plan("space.width: [2, 3, 4]"), 3)]
    assert sorted(widths) == [2, 3, 4]


def test_the_sampler_makes_for_a_lower_loss(plan):
    study = plan("search.warmup: {low: 0, high: 1}", max_params="1K")
    tried = proposals(study, 30, quality=lambda values: abs(values["search.warmup"] - 0.8))
    assert sum(abs(values["search.warmup"] - 0.8) < 0.2 for values in tried[-10:]) >= 7


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("search.lrr: [1]", "Did you mean 'lr'"),
        ("space.widht: [1]", "Did you mean 'width'"),
        ("search.lr: {low: 0, high: 1}", "greater than 0"),
        ("search.warmup: {low: 0, high: 2}", "less than or equal to 1"),
        ("search.optimizer: [adam, sgd]", "'adam' or 'muon'"),
        ("search.optimizer: {low: adam, high: muon}", "not a number"),
        ("search.lr: 0.1", "expected choices"),
        ("search.lr: []", "expected choices"),
        ("search.lr: {low: 1}", "high: a value is required"),
        ("search.lr: {low: 1, high: 2, lg: true}", "Did you mean 'log'"),
        ("search.lr: {low: 2, high: 1}", "less than high"),
        ("search.warmup: {low: 0, high: 1, log: true}", "above zero"),
        ("space.width: {low: 1.5, high: 4}", "integer"),
        ("space.width: {low: 1, high: 4, step: 2}", "whole number of steps"),
        ("space.width: {low: 1, high: 4, step: 0.5}", "whole number above zero"),
        ("derive.budget: {low: 20%, high: 50K}", "all as shares"),
        ("seed: {low: 1, high: 4}", "share one seed"),
        ("data.patch: [8, 16]", "its own data"),
        ("retrain.lr: [1]", "given twice"),
    ],
)
def test_a_bad_range_is_refused_with_its_line(plan, line, problem):
    with pytest.raises(DenseNASError, match=rf"ranges\.yaml, line 2: .*{problem}"):
        plan(f"retrain.lr: [0.1]\n{line}")


@pytest.mark.parametrize(
    ("ranges", "flag", "problem"),
    [
        ("search.lr: [0.1]", "search.lr=0.1", "would override --set"),
        ("derive.budget: [50%]", "derive.threshold=0.1", "would override --set"),
        ("derive: {budget: [50%], threshold: [0.1]}", "seed=1", "not both"),
        ("search.lr: [0.1]", "derive.budget=2", "smallest possible budget"),
        ("# nothing", "seed=1", "holds no settings"),
    ],
)
def test_ranges_and_settings_that_cannot_go_together_are_refused(plan, ranges, flag, problem):
    with pytest.raises(DenseNASError, match=problem):
        plan(ranges, flag)


def test_the_usual_ranges_leave_out_what_the_user_fixed(plan):
    rest = {"search.alpha_lr", "search.warmup", "retrain.lr", "space.width"}
    assert plan().ranges.keys() == rest | {"search.lr", "derive.budget"}
    assert plan(None, "search.lr=0.1", "derive.threshold=0.2").ranges.keys() == rest


def test_a_size_limit_is_the_budget_unless_there_is_another_rule(plan):
    limited = plan(max_params="1.5K")
    assert limited.run.config.derive.budget == "1.5K"
    assert "derive.budget" not in limited.ranges
    assert plan(None, "derive.budget=90%", max_params="2K").run.config.derive.budget == "90%"
    with pytest.raises(DenseNASError, match="takes a count"):
        plan(max_params="50%")
