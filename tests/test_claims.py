import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from commands import snapshot, write_pictures

claims = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/claims.py")))


def runs(psnrs, params=(1000, 1000, 1000)):
    """Two test sets, whose mean PSNR is the one given."""
    return [
        {
            "params": count,
            "connections": 42,
            "sets": {
                "easy": {"psnr": psnr + 2, "ssim": 0.95, "linf": 0.1},
                "hard": {"psnr": psnr - 2, "ssim": 0.85, "linf": 0.3},
            },
        }
        for psnr, count in zip(psnrs, params, strict=True)
    ]


def test_scores_are_means_and_deviations_over_seeds():
    table = claims.scores_table({"dense": runs([30, 31, 32], params=[1000, 1000, 4000])})
    assert table.splitlines()[-1] == (
        "| `dense` | 2,000 (1,000–4,000) | 42 | 31.000 ± 1.000 | 0.9000 ± 0.0000 "
        "| 0.2000 ± 0.0000 | 33.00 | 29.00 |"
    )


@pytest.mark.parametrize(
    ("paper", "reference", "name", "psnrs", "expected"),
    [
        # Student's t is 4.303 for three seeds, so a deviation of 1 gives a margin of 2.484.
        ("asdcn", "dense", "second-order", [19, 28, 37], "−2.000 [−4.484, +0.484]"),
        ("crdn", "rdn", "cascade", [20.2, 30.6, 41.2], "+2.00 [−0.48, +4.48]"),
    ],
)
def test_differences_are_paired_by_seed(paper, reference, name, psnrs, expected):
    figures = {reference: runs([20, 30, 40]), name: runs(psnrs)}
    table = claims.differences_table(figures, claims.STUDIES[paper])
    assert table.splitlines()[-1].startswith(f"| `{name}` | `{reference}` | {expected} |")


def test_each_crdn_differs_from_its_reference_in_one_setting():
    networks = claims.STUDIES["crdn"].networks
    for network in list(networks.values())[1:]:
        assert len(network.settings.items() - networks[network.against[0]].settings.items()) == 1


@pytest.mark.parametrize(
    ("paper", "names"), [("asdcn", ["dense", "second-order"]), ("crdn", ["rdn", "beta-0.03"])]
)
def test_a_study_runs_and_repeating_it_trains_nothing(paper, names, tmp_path, capsys):
    train, test = write_pictures(tmp_path / "train"), write_pictures(tmp_path / "test", 1, seed=1)
    out = tmp_path / "out"
    command = [paper, "--preset", "smoke", "--steps", 2, "--seeds", 1, "--out", out]
    command += ["--data", train, "--test", test, *claims.repeated("--only", names)]

    claims.main(list(map(str, command)))
    tables, files = capsys.readouterr().out, snapshot(out)
    figures = json.loads((out / "figures.json").read_text())["networks"]
    assert {name: [run["steps"] for run in own] for name, own in figures.items()} == {
        name: [2] for name in names
    }
    assert all(f"| `{name}` |" in tables for name in names)
    assert len(list(out.glob("*/*/scratch.safetensors"))) == len(names)

    claims.main(list(map(str, command)))
    assert (capsys.readouterr().out, snapshot(out)) == (tables, files)


def test_a_setting_that_is_under_study_cannot_be_set(capsys):
    with pytest.raises(SystemExit):
        claims.parse(["crdn", "--data", ".", "--test", ".", "--out", ".", "--set", "loss.beta=1"])
    assert "differ in loss.beta" in capsys.readouterr().err
