"""Files that a release wrote must open, whole, in every later one. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import densenas
from densenas.cli.app import execute


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", tmp_path / "stored")
    monkeypatch.chdir(folder)


def printed(capfd, *command):
    assert execute([*command, "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def test_a_model_computes_what_it_did(stored):
    output = densenas.load("run")(torch.linspace(0, 1, 12).view(1, 3, 2, 2))
    assert output[0, :, 1, 2].tolist() == pytest.approx([0.116611, 0.480199, 0.843959], abs=2e-6)


def test_a_genotype_has_its_states_and_shares(stored):
    genotype = densenas.Genotype.load("run/budget-75pct/genotype.json")
    assert genotype.junctions["blocks.0.layer2"] == {"input": "full", "layer1": "cut"}
    assert genotype.shares["blocks.0.layer2"] == {"input": 0.4743, "layer1": 0.5257}


def test_a_finished_run_repeats_its_result_and_derives_again(stored, capfd):
    before = json.loads(Path("run/budget-75pct/retrained/result.json").read_text())
    assert printed(capfd, "run", "--run", "run")["retrained"]["metrics"] == before["metrics"]
    assert printed(capfd, "derive", "--run", "run", "--threshold", "0.5")["derived"]["full"] == 2


@pytest.mark.parametrize("run", ["unfinished", "run"])
def test_a_checkpoint_resumes(stored, capfd, run):
    expected = json.loads(Path("run/search/result.json").read_text())["metrics"]
    Path(run, "search/result.json").unlink(missing_ok=True)
    found = printed(capfd, "search", "--run", run, "--device", "cpu")["search"]["metrics"]
    assert found == pytest.approx(expected, rel=1e-3)


def test_a_study_keeps_its_trials(stored, capfd):
    before = json.loads(Path("study/result.json").read_text())["trials"]
    assert printed(capfd, "tune", "--run", "study", "--trials", "2")["trials"][:1] == before


@pytest.mark.parametrize("command", ["run", "retrain"])
def test_a_setting_that_a_stored_run_lacks_counts_as_its_default(stored, capfd, command):
    for file in (Path("run/run.json"), Path("run/budget-75pct/retrained/settings.json")):
        content = json.loads(file.read_text())
        for part in {"settings", "identity"} & content.keys():
            del content[part]["retrain.final_lr"]
        file.write_text(json.dumps(content))
    same = printed(capfd, command, "--run", "run", "--set", "retrain.final_lr=0")
    assert same["retrained"]["model"] == "budget-75pct/retrained.safetensors"
    status = execute([command, "--run", "run", "--set", "retrain.final_lr=1e-5"])
    out, err = capfd.readouterr()
    if command == "run":
        assert status == 2 and "retrain.final_lr is 1e-05, but was 0.0" in err
    else:
        assert "retrained-2.safetensors" in out


@pytest.fixture
def second(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "fixtures" / "format-2", tmp_path / "stored")
    monkeypatch.chdir(folder)
    return json.loads(Path("outputs.json").read_text())


def test_models_of_format_2_compute_what_they_did(second):
    x = torch.linspace(0, 1, 48).view(1, 3, 4, 4)
    own = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1))
    networks = {"run": densenas.load("run"), "own": densenas.load("own.safetensors", into=own)}
    for name, network in networks.items():
        assert network(x)[0, :3, 1, 1].tolist() == pytest.approx(second[name], abs=2e-6)
    genotype = densenas.Genotype.load("own.json")
    densenas.extract(own, genotype).load_state_dict(networks["own"].state_dict())


def test_a_run_of_format_2_repeats_its_result_and_retrains(second, capfd):
    before = json.loads(Path("run/budget-60pct/retrained/result.json").read_text())
    again = printed(capfd, "run", "--run", "run")
    assert again["retrained"]["metrics"] == before["metrics"] and again["derived"]["changes"]
    longer = printed(capfd, "retrain", "--run", "run", "--steps", "1")["retrained"]
    assert longer["metrics_at_start"] == pytest.approx(before["metrics_at_start"], rel=1e-3)


@pytest.mark.parametrize(
    ("run", "space", "expected"),
    [
        ("relaxed", "net.py:Net", [0.214718, 0.273985, 0.280077]),
        ("threshold", None, [0.025226, 0.365357, 0.711403]),
        ("study/trials/0", None, [0.025043, 0.366547, 0.710591]),
    ],
)
def test_the_models_of_other_runs_of_format_2_compute_what_they_did(second, run, space, expected):
    output = densenas.load(run, space)(torch.linspace(0, 1, 48).view(1, 3, 4, 4))
    assert output[0, :3, 1, 1].tolist() == pytest.approx(expected, abs=2e-6)


def test_a_threshold_run_of_format_2_repeats_its_result_in_the_same_folder(second, capfd):
    before = json.loads(Path("threshold/threshold-0.5/retrained/result.json").read_text())
    again = printed(capfd, "run", "--run", "threshold")["retrained"]
    assert again["metrics"] == before["metrics"]
    assert again["model"] == "threshold-0.5/retrained.safetensors"
    assert [folder.name for folder in Path("threshold").glob("threshold-*")] == ["threshold-0.5"]


def test_a_relaxed_supernet_of_format_2_derives_the_same_genotype_again(second, capfd):
    before = densenas.Genotype.load("relaxed/threshold-0.33/genotype.json")
    shutil.rmtree("relaxed/threshold-0.33")
    derived = printed(capfd, "derive", "--run", "relaxed", "--space", "net.py:Net")["derived"]
    assert (derived["full"], derived["params"]) == (3, 436)
    assert densenas.Genotype.load("relaxed/threshold-0.33/genotype.json") == before


def test_a_study_of_format_2_keeps_its_trials_and_goes_on(second, capfd):
    before = json.loads(Path("study/result.json").read_text())["trials"]
    trials = printed(capfd, "tune", "--run", "study", "--trials", "2")["trials"]
    assert trials[:1] == before and len(trials) == 2


class PooledEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 3
        )

    def forward(self, x):
        return self.encoder(x).mean(1)


def test_a_model_of_format_3_computes_what_it_did():
    """Its attentions are unpacked, one is skipped, and its tokens merge."""
    file = Path(__file__).parent / "fixtures" / "format-3" / "encoder.safetensors"
    output = densenas.load(file, into=PooledEncoder()).eval()(
        torch.arange(160.0).sin().view(1, 20, 8)
    )
    assert output[0, :3].tolist() == pytest.approx([0.453073, -0.123006, -0.799892], abs=2e-5)
