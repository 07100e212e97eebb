import math

import matplotlib
import pytest

from densenas import DenseNASError
from densenas.tune.history import history_chart, pareto_front
from densenas.tune.study import Trial
from densenas.viz.charts import front_chart

TRIALS = [
    Trial(0, {}, "complete", 4000, 31.0),
    Trial(1, {}, "complete", 9000, 35.0),
    Trial(2, {}, "failed", None, None),
    Trial(3, {}, "complete", 3000, 33.0),
    Trial(4, {}, "pruned", 1000, 34.0),
    Trial(5, {}, "complete", 2000, 32.0),
    Trial(6, {}, "complete", 500, math.nan),
]


def front(out, label="PSNR"):
    points = [(50_000, 34.9), (25_000, 34.0), (10_000, math.nan)]
    front_chart(out, points, (100_000, 35.0), cost_label="Parameters", metric_label=label)


def history(out, trials=TRIALS, higher=True, limit=5000):
    history_chart(out, trials, metric_label="PSNR", higher_is_better=higher, size_limit=limit)


def test_the_front_is_labelled_with_shares_of_dense(tmp_path, read_svg):
    front(tmp_path / "front.svg")
    drawing = read_svg(tmp_path / "front.svg")
    assert {"25%", "50%", "dense", "100K", "Parameters", "PSNR"} <= set(drawing.texts)
    (quarter, half), (dense,) = drawing.marks("front"), drawing.marks("dense")
    assert dense[0] - half[0] == pytest.approx(2 * (half[0] - quarter[0]))
    assert quarter[1] - dense[1] == pytest.approx(10 * (half[1] - dense[1]))


@pytest.mark.parametrize(
    ("higher", "limit", "winner"),
    [(True, 5000, "trial 3: 33"), (True, None, "trial 1: 35"), (False, 3000, "trial 5: 32")],
)
def test_the_best_trial_is_complete_and_within_the_limit(tmp_path, read_svg, higher, limit, winner):
    history(tmp_path / "history.svg", higher=higher, limit=limit)
    assert winner in read_svg(tmp_path / "history.svg").texts


def test_the_history_marks_every_trial(tmp_path, read_svg):
    history(tmp_path / "history.svg", TRIALS[::-1])
    drawing = read_svg(tmp_path / "history.svg")
    kinds = ["complete", "over-the-limit", "pruned", "unscored-failed", "unscored-complete"]
    assert [len(drawing.marks(kind)) for kind in kinds] == [3, 1, 1, 1, 1]
    first, best, _ = sorted(drawing.marks("complete"))
    assert {y for _, y in drawing.corners("best")} == {first[1], best[1]}
    assert {"limit, 5K", "Pareto front", "no score"} <= set(drawing.texts)


def test_the_pareto_front_follows_the_direction_of_the_metric():
    assert pareto_front(TRIALS, True) == [(2000, 32.0), (3000, 33.0), (9000, 35.0)]
    assert pareto_front(TRIALS, False) == [(2000, 32.0), (4000, 31.0)]


@pytest.mark.parametrize("trials", [[], TRIALS[2:3]])
def test_a_study_with_no_result_still_draws(tmp_path, read_svg, trials):
    history(tmp_path / "history.svg", trials)
    texts = read_svg(tmp_path / "history.svg").texts
    assert "Quality by trial" in texts and "best so far" not in texts


@pytest.mark.filterwarnings("error::UserWarning")
def test_labels_stay_text_in_every_format(tmp_path, read_svg, capfd):
    label, settings = '$\\frac{$ <b> & "层"', dict(matplotlib.rcParams.copy().find_all("text|svg"))
    for name in ("front.svg", "front.PNG", "front.pdf"):
        front(tmp_path / name, label)
    assert label in read_svg(tmp_path / "front.svg").texts
    assert (tmp_path / "front.PNG").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "front.pdf").read_bytes().startswith(b"%PDF")
    assert capfd.readouterr() == ("", "")
    assert dict(matplotlib.rcParams.find_all("text|svg")) == settings


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(DenseNASError, match="picture format"):
        front(tmp_path / "front.dot")
    assert list(tmp_path.iterdir()) == []
