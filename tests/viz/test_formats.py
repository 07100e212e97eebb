from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread

from densenas import DenseNASError, Genotype
from densenas.viz import graphs
from densenas.viz.graphs import plot

NAMES = ["<b>", "<<i>x</i>>", 'a"b', "a&amp;b&", "\\N\\l", "end\\", "a:n", "$x$", "[red]", "层слой"]
AWKWARD = Genotype({"<&\\G>.out": dict.fromkeys(NAMES, "full")})


def chain(source):
    return Genotype({"layer": {source: "full"}})


def test_names_stay_text(tmp_path, read_svg):
    plot(AWKWARD, tmp_path / "graph.svg")
    drawing = read_svg(tmp_path / "graph.svg")
    assert [label for label, _ in drawing.layers] == [*NAMES, "out"]
    assert "<&\\G>" in drawing.texts
    assert set(drawing.links) == {f"{name} → out: full" for name in NAMES}


def test_control_characters_are_replaced(tmp_path, read_svg):
    plot(chain("a\0\n\ud800b"), tmp_path / "graph.svg")
    assert read_svg(tmp_path / "graph.svg").layers[0] == ("a���b", "input")


@pytest.mark.parametrize(
    ("suffix", "start"),
    [(".SVG", b"<?xml"), (".png", b"\x89PNG"), (".Pdf", b"%PDF"), (".dot", b"digraph")],
)
def test_every_format_is_written_in_silence_with_no_dot(
    tmp_path, monkeypatch, capfd, suffix, start
):
    monkeypatch.setenv("PATH", "")
    out = tmp_path / "new folder" / f"gráph{suffix}"
    plot(AWKWARD, str(out))
    assert out.read_bytes().startswith(start)
    assert list(out.parent.iterdir()) == [out]
    assert capfd.readouterr() == ("", "")


def test_a_png_has_letters_on_a_machine_with_no_fonts(tmp_path, monkeypatch):
    (tmp_path / "fonts.conf").write_text("<fontconfig/>")
    monkeypatch.setenv("FONTCONFIG_FILE", str(tmp_path / "fonts.conf"))

    def white_on_the_input(source):
        plot(chain(source), tmp_path / "graph.png")
        return np.sum(imread(tmp_path / "graph.png")[..., :3].min(-1) > 0.9)

    # Boxes for missing glyphs would take about the same ink for any letter.
    blank, thin, thick = map(white_on_the_input, ["    ", "----", "BBBB"])
    assert thick - blank > 5 * (thin - blank) > 0


def test_a_large_png_is_scaled_down(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_PIXELS", 200_000)
    plot(AWKWARD, tmp_path / "graph.png")
    height, width, _ = imread(tmp_path / "graph.png").shape
    assert 100_000 < height * width < 250_000


def test_a_graphviz_that_cannot_load_is_explained(tmp_path, monkeypatch):
    problem = "libglib-2.0.so.0: cannot open shared object file"
    (tmp_path / "pygraphviz.py").write_text(f"raise ImportError({problem!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(DenseNASError, match=r"(?s)libglib-2.0.so.0.*install libglib2.0-0"):
        plot(AWKWARD, tmp_path / "graph.svg")
    assert not (tmp_path / "graph.svg").exists()


def test_a_notebook_gets_one_svg_element():
    svg = chain("input")._repr_svg_()
    assert svg.startswith("<svg")
    assert "1 of 1 connections kept" in ElementTree.fromstring(svg).itertext()
