import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import densenas
from densenas import DenseNASError, Genotype
from densenas.search_spaces.asdcn import ASDCN
from densenas.search_spaces.crdn import CRDN
from densenas.search_spaces.gated import GatedNet
from densenas.space.wiring import Wiring
from densenas.viz.blocks import group_junctions
from densenas.viz.graphs import plot

SPARSE = Genotype(
    {
        "block.layer1": {"input": "full"},
        "block.layer2": {"input": "cut", "layer1": "cut"},
        "block.layer3": {"input": "full", "layer1": "pointwise", "layer2": "cut"},
    }
)


@pytest.fixture
def draw(tmp_path, read_svg):
    def drawn(genotype, block=None):
        plot(genotype, tmp_path / "graph.svg", block)
        return read_svg(tmp_path / "graph.svg")

    return drawn


def crdn_wiring():
    return Wiring(CRDN(blocks=2, units=2, layers=2, channels=2, growth=2))


@pytest.fixture(scope="module")
def crdn():
    return crdn_wiring().dense()


def heights(path):
    return [float(y) for y in re.findall(r",(-?[\d.]+)", path.get("d"))]


def test_a_block_shows_its_layers_in_order_and_its_counts(draw):
    drawing = draw(SPARSE)
    assert drawing.layers == [
        ("input", "input"),
        ("layer1", "searched"),
        ("layer2", "removed"),
        ("layer3", "searched"),
    ]
    counts = [text for text in drawing.texts if "kept" in text]
    assert [" ".join(text.split()) for text in counts] == [
        "3 of 6 connections kept · 2 full, 1 pointwise · 1 layer removed"
    ]
    assert {"block", "full", "pointwise", "cut", "removed"} <= set(drawing.texts)


def test_the_order_of_junctions_in_a_file_does_not_matter(draw):
    backwards = Genotype(dict(reversed(SPARSE.junctions.items())))
    assert draw(backwards).layers == draw(SPARSE).layers


def test_the_three_states_differ_in_more_than_colour(draw):
    links = draw(SPARSE).links
    full, pointwise = links["input → layer3: full"], links["layer1 → layer3: pointwise"]
    row = heights(links["input → layer1: full"])[0]
    assert max(heights(full)) < row < min(heights(pointwise))
    assert pointwise.get("stroke-dasharray") and not full.get("stroke-dasharray")
    assert float(links["input → layer2: cut"].get("stroke-opacity")) < 0.5
    assert full.get("stroke-width") == pointwise.get("stroke-width")


def test_a_larger_share_is_a_thicker_line(draw):
    shares = {"block.layer3": {"input": 0.6, "layer1": 0.3, "layer2": 0.1}}
    links = draw(replace(SPARSE, shares=shares)).links
    large = float(links["input → layer3: full, share 60%"].get("stroke-width"))
    small = float(links["layer1 → layer3: pointwise, share 30%"].get("stroke-width"))
    assert large == pytest.approx(2 * small)


def test_the_wiring_adds_the_fixed_fusion(draw):
    genotype = Wiring(ASDCN(blocks=2, layers=2, channels=2)).dense()
    drawing = draw(genotype, "blocks.1")
    assert drawing.layers[-1] == ("fusion", "fixed")
    assert {link for link in drawing.links if "fusion" in link} == {
        f"{source} → fusion: fixed" for source in ("input", "layer1", "layer2")
    }
    assert "3 of 3 connections kept" in drawing.texts


@pytest.mark.parametrize("wired", [True, False])
def test_a_cascade_shows_units_as_boxes_and_greys_one_that_is_cut_off(draw, crdn, wired):
    link = {"input": "full", "link1": "full", "rsdb2": "cut"}
    genotype = crdn_wiring().genotype({**crdn.junctions, "cascade.crsdb1.link2": link})
    drawing = draw(genotype if wired else replace(genotype, outline=None), "cascade.crsdb1")
    assert drawing.layers == [
        ("input", "input"),
        ("rsdb1", "unit"),
        ("link1", "searched"),
        ("rsdb2", "removed"),
        ("link2", "searched"),
    ]
    feeds = {link for link in drawing.links if link.endswith("feed")}
    assert feeds == ({"input → rsdb1: feed", "link1 → rsdb2: feed"} if wired else set())


def test_the_overview_holds_every_block_and_connection(draw, crdn):
    drawing = draw(crdn)
    inner = [f"cascade.crsdb{n}{unit}" for n in (1, 2) for unit in (".rsdb1", ".rsdb2", "")]
    assert list(group_junctions(crdn)) == [*inner, "cascade"]
    assert {"7 blocks", "27 of 27 connections kept", *group_junctions(crdn)} <= set(drawing.texts)
    assert sum(edge.get("class") == "edge full" for edge in drawing.groups("edge")) == 27


def test_a_value_and_its_gate_are_drawn_in_the_block_around_them(draw):
    genotype = Wiring(GatedNet(blocks=2, layers=2, channels=4, growth=4)).dense()
    junctions = ["layer1.value", "layer1.gate", "layer2.value", "layer2.gate"]
    assert group_junctions(genotype) == {
        block: [f"{block}.{name}" for name in junctions] for block in ("blocks.0", "blocks.1")
    }
    assert {"6 of 6 connections kept", *junctions} <= set(draw(genotype, 1).texts)


@pytest.mark.parametrize("block", ["cascade.crsdb2.rsdb1", "crsdb2.rsdb1", "4", 4])
def test_a_block_is_found_by_name_ending_or_number(draw, crdn, block):
    assert [text for text in draw(crdn, block).texts if "cascade" in text] == [
        "cascade.crsdb2.rsdb1"
    ]


@pytest.mark.parametrize(
    ("name", "block", "message"),
    [
        ("a.svg", "cascade.crsbd1", "Did you mean 'cascade.crsdb1'"),
        ("a.svg", "rsdb1", "several.*cascade.crsdb1.rsdb1, cascade.crsdb2.rsdb1"),
        ("a.svg", "0", "from 1 to 7"),
        ("a.svg", "8", "from 1 to 7"),
        ("a.svgz", None, r"Did you mean '\.svg'"),
        ("a", None, r"\.svg, \.png, \.pdf, \.dot"),
        ("", None, "is a folder"),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(tmp_path, crdn, name, block, message):
    with pytest.raises(DenseNASError, match=message):
        plot(crdn, tmp_path / name, block)
    assert list(tmp_path.iterdir()) == []


def test_a_densenet_s_transition_ends_the_block_that_it_reads(draw):
    junctions = {}
    for block, first in [(1, "features.conv0"), (2, "features.transition1.conv")]:
        layers = [f"features.denseblock{block}.denselayer{n}" for n in (1, 2, 3)]
        outputs = [first, *(f"{layer}.conv2" for layer in layers)]
        readers = [f"{layer}.conv1" for layer in layers[1:]] + [f"features.transition{block}.conv"]
        for count, reader in enumerate(readers, 2):
            junctions[reader] = dict.fromkeys(outputs[:count], "full")
    genotype = Genotype(junctions)
    assert list(group_junctions(genotype)) == ["features.denseblock1", "features.denseblock2"]
    labels = [label for label, _ in draw(genotype, "denseblock1").layers]
    assert labels == ["conv0", "denselayer1", "denselayer2", "denselayer3", "transition1"]


def test_a_relaxed_u_net_stands_in_running_order(draw):
    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down1, self.down2, self.bottom = (nn.Conv2d(2, 2, 1) for _ in range(3))
            self.up2, self.up1 = nn.Conv2d(4, 2, 1), nn.Conv2d(4, 2, 1)

        def forward(self, x):
            first = self.down1(x)
            second = self.down2(first)
            x = self.up2(torch.cat([second, self.bottom(second)], 1)).relu()
            return self.up1(torch.cat([first, x], 1))

    genotype = Wiring(densenas.relax(UNet(), torch.rand(1, 2, 4, 4))).dense()
    drawing = draw(genotype, "network")
    assert [label for label, _ in drawing.layers] == ["down1", "down2", "bottom", "up2", "up1"]
    assert {"down1 → down2: feed", "down1 → up1: full", "up2 → up1: full"} <= set(drawing.links)
