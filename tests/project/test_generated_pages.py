"""The generated pages of the docs say what the source does, and the chart what the tables do."""

import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize("name", ["support_page.py", "reference_page.py"])
def test_page_is_up_to_date(name):
    script = runpy.run_path(str(SCRIPTS / name))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), f"Run: python scripts/{name}"


def test_chart_shows_the_figures_of_the_tables():
    script = runpy.run_path(str(SCRIPTS / "speed_chart.py"))
    texts = [x.text for x in ElementTree.parse(script["CHART"]).iter("{http://www.w3.org/2000/svg}text")]
    bars = [bar for section in script["SECTIONS"] for bar in script["bars"](section)]
    assert {"cpu-step", "gpu-gpt2-step"} <= {bar.row for bar in bars}
    labels = [text for text in texts if text.startswith(tuple(f"{bar.row}:" for bar in bars))]
    ratios = [text for text in texts if text.replace(".", "").isdigit()]
    expected = [(bar.label, bar.ratio) for bar in bars]
    assert list(zip(labels, ratios, strict=True)) == expected, "Run: python scripts/speed_chart.py"
