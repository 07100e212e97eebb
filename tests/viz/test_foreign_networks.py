"""Pictures of networks that are no built-in space, and of what shrinking kept of them."""

import pytest
import torch
from PIL import Image
from torch import nn

import densenas
from densenas import DenseNASError, Genotype
from densenas.viz.graphs import layer_pictures

SVG = "{http://www.w3.org/2000/svg}"
TITLE = "{http://www.w3.org/1999/xlink}title"


def full(sources):
    return dict.fromkeys(sources, "full")


def test_blocks_with_one_junction_each_get_a_card_each(tmp_path, read_svg):
    blocks = {
        f"B{n}.c5": full(f"B{n}.{name}" for name in ("d1", "d2", "d3", "c4")) for n in range(4)
    }
    genotype = Genotype(blocks | {"fuse.0": full(f"B{n}.esa.conv" for n in range(4))})
    densenas.plot(genotype, tmp_path / "all.png")
    width, height = Image.open(tmp_path / "all.png").size
    assert width <= 2500 and 0.5 < width / height < 2
    densenas.plot(genotype, tmp_path / "one.svg", "B2")
    labels = [label for label, _ in read_svg(tmp_path / "one.svg").layers]
    assert labels == ["d1", "d2", "d3", "c4", "c5"]


def test_layers_with_the_same_short_name_are_told_apart(tmp_path, read_svg):
    junctions = {f"up{n}.fuse": full([f"down{n}", f"up{n}.conv"]) for n in (1, 2)}
    densenas.plot(Genotype(junctions), tmp_path / "graph.svg")
    labels = [label for label, _ in read_svg(tmp_path / "graph.svg").layers]
    assert labels == ["down1", "up1.conv", "up1", "down2", "up2.conv", "up2"]


def test_a_long_block_is_a_grid_with_every_connection(tmp_path, read_svg):
    names = ["input", *(f"layer{n}" for n in range(24))]
    junctions = {f"block.{name}": full(names[:n]) for n, name in enumerate(names) if n}
    junctions["block.layer9"]["layer2"] = "cut"
    densenas.plot(Genotype(junctions), tmp_path / "graph.svg")
    drawing = read_svg(tmp_path / "graph.svg")
    cells = [group.find(f".//{SVG}a").get(TITLE) for group in drawing.groups("node")]
    assert len(cells) == 300 and [c for c in cells if "cut" in c] == ["layer2 → layer9: cut"]
    assert float(drawing.root.get("width").removesuffix("pt")) < 600


@pytest.fixture(scope="module")
def shrunk():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
    model = nn.Sequential()
    model.add_module("body", body)
    model.add_module("head<&>", nn.Linear(32, 4))
    return densenas.shrink(model, list(torch.randn(8, 64, 8)), budget="50%", moves=["width"])


def kept_bars(drawing):
    """The length of each blue bar, by its tooltip."""
    found = []
    for group in drawing.groups("node"):
        if group.get("class") == "node kept":
            corners = group.find(f".//{SVG}polygon").get("points").split()
            across = [float(corner.split(",")[0]) for corner in corners]
            found.append((group.find(f".//{SVG}a").get(TITLE), max(across) - min(across)))
    return found


def test_a_result_shows_the_real_width_and_cost_of_each_layer(tmp_path, read_svg, shrunk):
    densenas.plot(shrunk, tmp_path / "layers.svg")
    drawing, middle = read_svg(tmp_path / "layers.svg"), shrunk.model.body[2]
    assert {"body.0", "body.2", "head<&>"} <= set(drawing.texts)
    bars = [bar for bar in kept_bars(drawing) if bar[0].startswith("body.2")]
    shares = [middle.in_features / 64, middle.out_features / 32, middle.weight.numel() / 2048]
    assert [title for title, _ in bars[:3]] == [
        f"body.2: {middle.in_features}/64",
        f"body.2: {middle.out_features}/32",
        f"body.2: {shares[2]:.0%}",
    ]
    assert [length / 56 for _, length in bars[:3]] == pytest.approx(shares, abs=0.02)
    assert any(text.startswith("pinned 1: ") for text in drawing.texts)


def test_a_table_can_be_of_one_module(shrunk):
    assert "head" not in densenas.plot(shrunk, block="body")
    with pytest.raises(DenseNASError, match="Did you mean 'body'"):
        densenas.plot(shrunk, block="bodi")


def test_a_genotype_with_no_junction_lists_its_changes(shrunk):
    middle = shrunk.model.body[2]
    assert f"weight {middle.out_features} × {middle.in_features}" in shrunk.genotype._repr_svg_()
    assert "kept whole" in densenas.plot(Genotype({}))


def test_the_report_s_pictures_repeat_exactly(shrunk):
    assert layer_pictures(shrunk) == layer_pictures(shrunk)


def test_no_line_is_empty_since_graphviz_may_crash_on_one(tmp_path, shrunk):
    densenas.plot(shrunk, tmp_path / "layers.dot")
    dot = (tmp_path / "layers.dot").read_text(encoding="utf-8")
    assert r'label="Inputs\l"' in dot and r'label="\l"' not in dot
