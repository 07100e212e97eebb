"""What is handed on holds nothing private, and users' own code gives right results."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import densenas as library
from densenas.runs import user_code
from densenas.runs.model_files import model_file
from densenas.runs.stages import training
from densenas.training.loop import Loop

from commands import TINY, start

PATIENTS = """
import torch, densenas
from pathlib import Path

class Net(torch.nn.Module):
    def __init__(self, table: str):
        super().__init__()
        self.first = torch.nn.Linear(4, int(Path(table).read_text()))
        self.last = densenas.Junction({"x": 4, "first": 3}, torch.nn.Linear(7, 1))
    def forward(self, x, names, ids):
        return self.last([x, self.first(x).relu()])

def task():
    names, ids = ["Smith.dcm", "Jones.dcm"], [987654, 987655]
    data = [(x, names, ids, x[:, :1]) for x in torch.randn(4, 2, 4)]
    return densenas.Task(data, data, torch.nn.MSELoss())
"""
SPAWNING = """
import ctypes, random, numpy as np, torch, densenas, toys
from torch.utils.data import DataLoader
ORDER = np.random.permutation(8)
network = toys.Tabular

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return torch.full((8,), float(ORDER[index])), torch.zeros(2)

def task():
    ctypes.CDLL(None).printf(b"from C")
    here = torch.utils.data.default_collate([Rows()[index] for index in range(8)])
    (there,) = DataLoader(Rows(), 8, num_workers=1, multiprocessing_context="spawn")
    assert here[0].equal(there[0])
    return densenas.Task([here], [here], torch.nn.MSELoss())
"""
WIDE_RANGE = """
import torch, densenas
from densenas.search_spaces.asdcn import ASDCN

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = ASDCN(blocks=1, layers=3, channels=4, tail="subpixel", zero_start=True)
    def forward(self, x):
        return self.inner(x) + 2
"""


def test_a_model_holds_no_sample_and_no_path(densenas, tmp_path):
    Path("patients.py").write_text(PATIENTS)
    Path("private").mkdir()
    (table := tmp_path / "private" / "table.txt").write_text("3")
    code = ("--space", "patients.py:Net", "--task", "patients.py:task")
    options = ("--set", f"space.table={table}", "--budget", "100%", "--run", "r")
    assert densenas("run", *code, *TINY, *options).status == 0
    model = Path("r/budget-100pct/retrained.safetensors")
    for file in (model, model.with_name("genotype.json"), Path("r/report.html")):
        assert not re.findall(rb"Smith|Jones|98765|private|/tmp", file.read_bytes())
    assert densenas("info", *code[:2], "--run", "r").status == 0
    shutil.copy(model, "private")
    assert densenas("info", *code[:2], "--model", "private/retrained.safetensors").status == 0
    shutil.copy(model, ".")
    assert densenas("info", *code[:2], "--model", model.name).refused("table.txt")


def test_a_report_shows_ones_own_images_only_on_request(densenas, run, pictures):
    def crops(*flags):
        made = densenas("report", *flags, "--json").json
        files = list(run.glob("report-figures/crop*"))
        assert ("image/png" in Path(made["report"]).read_text()) == bool(files)
        return bool(files)

    assert not crops()
    assert crops("--crops")
    assert not crops("--data", pictures)
    assert not crops("--data", pictures, "--no-crops")


def test_own_code_works_in_spawned_workers_and_cannot_spoil_json(tmp_path, monkeypatch):
    (tmp_path / "my.task.py").write_text(SPAWNING)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    code = ("--space", "my.task.py:network", "--task", "my.task.py:task")
    out, err = start("info", *code, "--json", cwd=tmp_path).communicate()
    assert "from C" in err, err
    assert json.loads(out)["params"] > 0


def test_a_split_by_numpy_is_the_same_for_every_command(densenas):
    code = """import numpy as np, torch, densenas
def task():
    data = [(x, x[:, :2]) for x in torch.tensor(np.random.rand(4, 2, 8)).float()]
    return densenas.Task(data, data, torch.nn.MSELoss())"""
    Path("split.py").write_text(code)
    own = ("--space", "toys:Tabular", "--task", "split.py:task", "--run", "r")
    assert densenas("search", *own, *TINY).status == densenas("derive", *own).status == 0


def test_a_teacher_that_wants_255_levels_gets_them(densenas, pictures):
    """Its offset of 2 is slight among 255 levels, and ruins 0..1."""
    Path("wide.py").write_text(WIDE_RANGE)
    teacher = user_code.load("wide.py:Net")()
    torch.save(teacher.state_dict(), "teacher.pth")
    options = ("--space", "wide.py:Net", "--weights", "teacher.pth", "--task", "distill")
    made = densenas("derive", *options, "--data", pictures, "--budget", "80%", "--run", "r")
    assert "range 0..255" in made.err and "validation samples against the teacher" in made.out
    x = torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(library.load("r", options[1])(x), teacher(255 * x) / 255)
    tuned = densenas("retrain", "--model", "r", *options[:2], *TINY, "--json").json
    assert tuned["retrained"]["metrics_at_start"]["psnr"] > tuned["bicubic"]["psnr"] - 3


def test_a_threshold_of_zero_reaches_the_search(densenas, monkeypatch):
    seen, real = [], training.Search
    monkeypatch.setattr(training, "Search", lambda *given: seen.append(given[-1]) or real(*given))
    densenas(
        "search", "--space", "toys:Tabular", "--task", "toys:tabular_task", *TINY, "--threshold", 0
    )
    assert seen == [0]


@dataclass
class Boxed:
    value: torch.Tensor


class Noisy(torch.nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.mix = library.Junction({"a": 2, "b": 2}, torch.nn.Linear(4, 2))
        self.noise = noise

    def forward(self, x):
        return Boxed(self.mix([x, x.relu()]) + self.noise * torch.rand_like(x))


def test_check_space_looks_inside_dataclasses():
    library.check_space(Noisy, torch.randn(3, 2), noise=0)
    with pytest.raises(library.DenseNASError, match="computes something else"):
        library.check_space(Noisy, torch.randn(3, 2), noise=1)


def test_a_chain_of_fine_tunings_gets_new_batches(densenas, pictures, monkeypatch):
    seen, batch = [], Loop.batch
    monkeypatch.setattr(Loop, "batch", lambda *given: seen.append(batch(*given)) or seen[-1])
    for model, run in [("x2-tiny", "a"), ("a", "b"), ("a", "c")]:
        options = ("--data", pictures, "--preset", "smoke", "--steps", 1, "--run", run)
        options += ("--set", "retrain.lr=1e-3")  # or trials would draw batches too
        assert densenas("retrain", "--model", model, *options).status == 0
    first, second, repeated = (small for small, *_ in seen)
    assert not first.equal(second) and second.equal(repeated)


def test_a_finished_run_is_refused_once_its_code_has_changed(densenas, monkeypatch):
    Path("own.py").write_text(
        "import os\n" + PATIENTS.replace(".relu()", ".relu() + len(os.getenv('SHIFT', ''))")
    )
    Path("table").write_text("3")
    code = ("--space", "own.py:Net", "--task", "own.py:task", "--run", "r")
    assert (
        densenas("search", *code, *TINY, "--set", "space.table=table", "--budget", "100%").status
        == 0
    )
    for command in ("retrain", "retrain", "search", "derive"):
        assert densenas(command, *code).status == 0
    monkeypatch.setenv("SHIFT", "xx")
    for command in ("run", "derive", "retrain"):
        assert densenas(command, *code).refused("has changed", "validation loss")


@pytest.mark.parametrize("text", ["ckpt={},n=1", "file://{}", "file:{}", "--init {} --fast"])
def test_a_path_within_an_option_is_hidden_and_found_again(text, tmp_path):
    hidden = model_file._without_folders({"a": text.format("/home/al b/x.pth")})
    assert hidden == {"a": text.format("<folder>/x.pth")}
    (tmp_path / "x.pth").touch()
    assert model_file._with_folders(hidden, tmp_path / "m") == {
        "a": text.format(tmp_path / "x.pth")
    }
    others = ["https://example.org/a/b", "a / b / c", "n=1/2/3", "org/name"]
    assert model_file._without_folders(others) == others
