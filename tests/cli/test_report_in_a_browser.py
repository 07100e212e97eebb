import shutil
from pathlib import Path

import pytest

from browser import CHROMIUM, chromium
from commands import TINY

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

AWKWARD = "<img src=x onerror=alert(1)>&amp;$\\frac$\"'" + "w" * 60
CODE = f"""
import densenas, torch
NAME = {AWKWARD!r}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(4, 4)
        self.last = densenas.Junction({{NAME: 4, "first": 4}}, torch.nn.Linear(8, 2))
    def forward(self, x):
        return self.last([x, self.first(x)])
def task():
    data = [(torch.randn(8, 4), torch.randn(8, 2)) for _ in range(4)]
    loss = torch.nn.MSELoss()
    return densenas.Task(data, data, loss, metrics={{NAME: loss}}, minimize=NAME)
"""


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def assert_sound(tab, page):
    for width, height in [(1280, 720), (360, 740)]:
        visit = tab.open(page, width, height)
        assert [url for url in visit.requests if not url.startswith("data:")] == [page.as_uri()]
        assert visit.errors == []
        assert tab.evaluate("[...document.images].map(i => i.naturalWidth > 0)").count(False) == 0
        tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_a_page_stands_alone_with_its_result_on_the_first_screen(tab, run, tmp_path):
    assert_sound(tab, Path(shutil.copy(run / "report.html", tmp_path)))
    assert (
        tab.evaluate("document.images.length") == 4 + 2 + 5
    )  # charts, the layers, a block and a crop
    on_dense = "document.querySelector('.notes li')"  # It comes after all the figures.
    assert "supernet" in tab.evaluate(f"{on_dense}.textContent")
    assert tab.evaluate(f"{on_dense}.getBoundingClientRect().bottom") <= 740


def test_awkward_names_stay_text_in_a_page_with_controls(tab, densenas):
    Path("<b>own.py").write_text(CODE)
    code = ("--space", "<b>own.py:Net", "--task", "<b>own.py:task", "--run", "r")
    verdict = densenas("compare", *code, *TINY, "--seeds", 2, "--json").json["verdict"]
    assert densenas("report", *code).status == 0
    assert_sound(tab, Path("r/report.html").absolute())
    for part, text in [("header", "<b>own.py:Net"), (".lead", AWKWARD), ("#blocks", AWKWARD)]:
        assert text in tab.evaluate(f"document.querySelector('{part}').textContent")
    assert verdict in tab.evaluate("document.querySelector('#controls').textContent")
    assert "$\\frac$" in Path("r/report-figures/controls.svg").read_text()


def test_the_browser_would_notice(tab, tmp_path):
    (page := tmp_path / "page.html").write_text('<img src="missing.png">')
    visit = tab.open(page, 360, 740)
    assert (tmp_path / "missing.png").as_uri() in visit.requests
    assert visit.errors
