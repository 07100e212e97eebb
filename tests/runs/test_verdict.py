import pytest
from scipy.stats import ttest_rel

from densenas.runs.stages.verdict import Entry, contenders, in_words, lead

OURS = [35.10, 35.21, 35.33]


def test_the_interval_is_students_paired_one():
    theirs = [35.02, 35.15, 35.24]
    found = lead(OURS, theirs, higher_is_better=True)
    assert found.interval == pytest.approx(ttest_rel(OURS, theirs).confidence_interval())
    assert (found.outcome, lead(OURS, theirs, higher_is_better=False).outcome) == (
        "better",
        "worse",
    )


def verdict(**offsets):
    entries = {
        name: [Entry(1, 1, ours + by, {}) for ours, by in zip(OURS, own, strict=True)]
        for name, own in ({"searched": [0, 0, 0]} | offsets).items()
    }
    return in_words(contenders(entries, higher_is_better=True))


def test_it_says_plainly_when_the_search_did_not_win():
    behind, ahead, level = [-0.1, -0.11, -0.09], [0.1, 0.11, 0.09], [-0.1, 0.1, -0.05]
    assert verdict(dense=ahead, shuffled=behind).startswith("The search won")
    assert (
        verdict(shuffled=level)
        == "The search did not win: these seeds cannot tell it from shuffled."
    )
    assert verdict(shuffled=behind, thumb=ahead) == (
        "The search did not win against every control: it beat shuffled; it lost to thumb."
    )


def test_the_longer_control_is_set_against_the_network_that_had_as_many_steps():
    ahead, further = [0.1, 0.11, 0.09], [0.2, 0.22, 0.19]
    assert "lost to thumb-longer" in verdict(**{"thumb-longer": ahead})
    assert verdict(**{"thumb-longer": ahead}, inherited=further).startswith("The search won")
    assert "lost to thumb" in verdict(thumb=ahead, inherited=further)
