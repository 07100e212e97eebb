"""The colours, pens and numbers that graphs and charts share."""

INK = "#1c2430"
MUTED = "#667085"
FAINT = "#c4cad4"
RULE = "#e3e7ed"
STRIPE = "#f3f5f9"
PAPER = "#fafbfd"
# Dark against light, so that the two stay apart in greyscale and for the colour-blind.
BLUE = "#1f4e9e"
ORANGE = "#e8890c"
OTHERS = (ORANGE, "#2a9d8f", "#a05195", "#c2453b")
"""For further lines of one chart."""

FONT = "Helvetica"
BOLD = "Helvetica-Bold"

LAYERS = {
    "input": {"fillcolor": INK, "color": INK, "fontcolor": "white"},
    "searched": {"fillcolor": "#e4edfc", "color": BLUE, "fontcolor": INK},
    "fixed": {"fillcolor": "#e9ecf1", "color": MUTED, "fontcolor": INK},
    "unit": {"fillcolor": "white", "color": MUTED, "fontcolor": INK},
    "removed": {
        "fillcolor": PAPER,
        "color": FAINT,
        "fontcolor": "#a3abb8",
        "style": "rounded,filled,dashed",
    },
}

LINKS = {
    "full": {"color": BLUE},
    "pointwise": {"color": ORANGE, "style": "dashed"},
    "cut": {"color": "#7b869944"},
    "fixed": {"color": "#aab2bf"},
    "feed": {"color": "#8b95a5"},
}


def short_number(value: float, digits: int = 5) -> str:
    """A count as people write it.

    >>> short_number(0.25), short_number(34_500), short_number(9.1e10)
    ('0.25', '34.5K', '91G')
    """
    for unit, size in [("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3)]:
        if abs(float(f"{value:.{digits}g}")) >= size:
            return f"{value / size:.{digits}g}{unit}"
    return f"{value:.{digits}g}"
