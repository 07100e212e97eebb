import pytest

from densenas import DenseNASError
from densenas.runs.configuration.config import Config, as_yaml
from densenas.runs.configuration.overrides import from_file, from_flags, overlay

TEXT = """\
# Größer
space:
  name: crdn
  blocks: 3
search:
  lr: 1e-4
  steps: 0200
derive: {budget: 25%, repair: no}
"""


@pytest.fixture
def resolve(tmp_path):
    def call(content, *assignments, stored=None):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Config.resolve(overlay(from_file(path), from_flags({}, assignments)), stored or {})

    return call


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        f"---\n{TEXT}retrain:\n  # steps: 5\n",
        TEXT.replace("1e-4", "'1.0E-04'").replace("0200", "2e2"),
        TEXT.replace("search:\n  lr", "search.lr").replace("  steps", "search.steps"),
        TEXT.replace("search:\n", "retrain: &both {steps: 7, lr: 1}\nsearch:\n  <<: *both\n"),
    ],
    ids=["clean", "BOM", "UTF-16", "CRLF", "empty group", "quoted", "dotted", "merged"],
)
def test_yaml_as_people_save_it(resolve, content):
    config = resolve(content)
    assert (config.search.lr, config.search.steps) == (1e-4, 200)
    assert (config.space["name"], config.space["blocks"]) == ("crdn", 3)
    assert (config.derive.budget, config.derive.repair) == ("25%", False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT + "search:\n  order: 2\n", "line 9: 'search' is given twice"),
        (TEXT.replace("  steps", "  lr"), "line 7: 'search.lr' is given twice"),
        (TEXT + "search.lr: 1\n", "line 9: 'search.lr' is given twice"),
        (TEXT.replace("  lr", "\tlr"), "line 6: .*a tab"),
        (TEXT.replace("1e-4", "0,0001"), "line 6: search.lr: should be a valid number"),
        (TEXT.replace("1e-4", ".nan"), "line 6: search.lr"),
        (TEXT.replace("0200", "1:30"), "line 7: search.steps"),
        (TEXT.replace("0200", ""), "line 7: search.steps"),
        (TEXT.replace("blocks", "blokcs"), "line 4: space.blokcs: .*Did you mean 'blocks'"),
        (TEXT.replace("  steps", "steps"), "line 7: steps: unknown key"),
        (TEXT.replace("25%", "a third"), "line 8: derive.budget"),
        ("seed:1", "line 1: expected 'key: value'"),
        ("format: 99", "line 1: format"),
        ("seed: !!python/name:os.system", "line 1"),
        (TEXT.encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: "" if "\n" in str(value) or isinstance(value, bytes) else value,
)
def test_a_doubtful_file_is_refused_with_its_line(resolve, content, message):
    with pytest.raises(DenseNASError, match=message):
        resolve(content)


def test_flags_beat_the_file_which_beats_the_run_and_the_preset(resolve):
    stored = resolve("seed: 1\nscale: 3\nretrain: {steps: 5}").flat()
    config = resolve("seed: 2\nscale: 4", "seed=3", stored=stored)
    assert (config.seed, config.scale, config.retrain.steps, config.data.batch) == (3, 4, 5, 8)


def test_a_later_rule_replaces_an_earlier_one(resolve):
    latency = "derive: {budget: 50%, cost: latency, runtime: onnx}"
    assert str(resolve(latency, "derive.threshold=0.2").derive) == "threshold 0.2"
    assert str(resolve(latency, "derive.budget=40%").derive) == "budget 40% of latency"
    assert str(resolve(latency, "derive.cost=params").derive) == "budget 50% of parameters"
    assert str(resolve("preset: paper", "derive.budget=40%").derive) == "budget 40% of parameters"


def test_the_stored_copy_gives_the_same_configuration(resolve):
    config = resolve(TEXT, "data.train=[2024-01-01, 1e5x]")
    assert resolve(as_yaml(config.flat())) == config


def test_the_paper_preset_is_asdcns(resolve):
    config = resolve("preset: paper")
    search, retrain, data = config.search, config.retrain, config.data
    assert config.options == {
        "blocks": 10,
        "layers": 6,
        "channels": 16,
        "tail": "attention",
        "tail_channels": 24,
        "search_fusion": False,
        "centre_input": False,
        "zero_start": False,
    }
    assert (search.order, search.alpha_lr, search.steps, search.warmup) == (2, 0.002, 200_000, 0.1)
    assert (retrain.steps, retrain.from_scratch, config.loss.beta) == (1_000_000, True, 0)
    for stage in (search, retrain):
        assert (stage.optimizer, stage.lr, stage.final_lr, stage.lr_ramp) == ("adam", 1e-4, 1e-6, 0)
    assert (data.batch, data.patch, data.retrain_patch, data.patch_of) == (16, 96, 144, "large")
    assert (config.derive.threshold, config.derive.repair, data.generated) == (0.1, False, 0)


@pytest.mark.parametrize("space", ["rsdb", "cascade", "crdn"])
def test_the_paper_preset_is_crdns(resolve, space):
    config = resolve(f"preset: paper\nspace: {space}")
    options, retrain = config.options, config.retrain
    assert (options["units"], options["layers"], options["residual_scale"]) == (4, 8, 0.1)
    assert (options["cascade"], options["tail"], options["zero_start"]) == (True, "subpixel", False)
    assert (retrain.optimizer, retrain.lr, retrain.steps) == ("adam", 1e-3, 50_000)
    assert (config.data.patch, config.data.patch_of) == (64, "small")
