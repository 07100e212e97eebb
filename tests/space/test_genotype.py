import gc
import json
import pickle
import weakref

import pytest

from densenas import DenseNASError, Genotype
from densenas.space.wiring import Wiring

from toys import small_asdcn

GENOTYPE = Genotype(
    {"läyer1": {"input": "full"}, "layer2": {"input": "cut", "läyer1": "pointwise"}},
    {"läyer1": {"input": 1.0}, "layer2": {"input": 0.25, "läyer1": 0.75}},
)
TEXT = GENOTYPE.to_json()


def load(tmp_path, content):
    path = tmp_path / "genotype.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Genotype.load(path)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        json.dumps(json.loads(TEXT), indent="\t", sort_keys=True),
    ],
    ids=["as written", "BOM", "UTF-16", "CRLF", "tabs, sorted"],
)
def test_it_reads_the_same_however_it_is_saved(tmp_path, content):
    loaded = load(tmp_path, content)
    assert (loaded, loaded.shares) == (GENOTYPE, GENOTYPE.shares)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace('"cut"', '"ctu"'), "line 6: 'ctu' is not a state. Did you mean 'cut'"),
        (TEXT.replace('"cut"', '"cut", "input": "full"'), "line 6: 'input' is given twice"),
        (TEXT.replace('"cut",', '"cut"'), "line 6: not valid JSON"),
        (TEXT.replace("0.25", "25"), "line 10: a share is a number"),
        (TEXT.replace('"shares"', '"share"'), "line 8: unknown key 'share'"),
        (TEXT[:90], "truncated"),
        (TEXT.replace('"format": 3', '"format": 99'), "newer than this densenas"),
        ('{"normal": []}', "another program made it"),
        (TEXT.encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: value[-24:] if "{" not in str(value) else "",
)
def test_a_damaged_file_says_what_and_where(tmp_path, content, message):
    with pytest.raises(DenseNASError, match=message):
        load(tmp_path, content)


def test_an_edit_that_does_not_fit_the_network_names_its_line(tmp_path):
    wiring, path = Wiring(small_asdcn()), tmp_path / "genotype.json"
    path.write_text(wiring.dense().to_json().replace('"layer2": "full"', '"layer7": "full"'))
    with pytest.raises(DenseNASError, match=r"line 7: .*'layer7'"):
        wiring.load_genotype(path)


def test_sources_in_another_order_mean_the_same():
    wiring = Wiring(small_asdcn(layers=2))
    states = {
        "blocks.0.layer2": {"layer1": "cut", "input": "full"},
        "blocks.0.layer1": {"input": "full"},
    }
    assert list(wiring.genotype(states).junctions["blocks.0.layer2"].values()) == ["full", "cut"]


def test_a_notebook_shows_its_graph():
    assert GENOTYPE._repr_svg_().startswith("<svg")


def test_a_genotype_keeps_no_network_alive():
    model = small_asdcn()
    layer, genotype = weakref.ref(model.head.conv), Wiring(model).dense()
    del model
    gc.collect()
    assert layer() is None
    assert pickle.loads(pickle.dumps(genotype)).outline == genotype.outline
    assert Genotype.from_dict(genotype.to_dict()) == genotype
