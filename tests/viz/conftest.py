from dataclasses import dataclass
from xml.etree import ElementTree

import pytest

SVG = "{http://www.w3.org/2000/svg}"
LINK_TITLE = "{http://www.w3.org/1999/xlink}title"


@dataclass
class Drawing:
    """What an SVG file shows."""

    root: ElementTree.Element

    @property
    def texts(self):
        return [text.text for text in self.root.iter(f"{SVG}text")]

    def groups(self, kind):
        return [g for g in self.root.iter(f"{SVG}g") if g.get("class", "").startswith(f"{kind} ")]

    @property
    def layers(self):
        """The label and look of each box, from left to right."""
        boxes = [(g.find(f"{SVG}text"), g.get("class").split()[1]) for g in self.groups("node")]
        boxes.sort(key=lambda box: float(box[0].get("x")))
        return [(text.text, look) for text, look in boxes]

    @property
    def links(self):
        """The path of each link, by its tooltip."""
        anchors = [group.find(f".//{SVG}a") for group in self.groups("edge")]
        return {anchor.get(LINK_TITLE): anchor.find(f"{SVG}path") for anchor in anchors}

    def marks(self, name):
        """The places of a chart's markers. In SVG, y grows downwards."""
        uses = self.root.findall(f".//{SVG}g[@id='{name}']//{SVG}use")
        return [(float(use.get("x")), float(use.get("y"))) for use in uses]

    def corners(self, name):
        words = self.root.find(f".//{SVG}g[@id='{name}']/{SVG}path").get("d").split()
        return [(float(x), float(y)) for x, y in zip(words[1::3], words[2::3], strict=True)]


@pytest.fixture
def read_svg():
    return lambda path: Drawing(ElementTree.parse(path).getroot())
