"""Draws docs/speed.svg from the tables of docs/benchmarks.md. It needs the extra `chart`."""

import re
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parent.parent / "docs"
CHART = DOCS / "speed.svg"
SECTIONS = "CPU", "GPU"  # Those whose ratios are to a peer.
MEAN = "geometric mean"
LEADS, TRAILS = "#0072b2", "#d55e00"


class Bar(NamedTuple):
    row: str
    workload: str
    ratio: str

    @property
    def label(self) -> str:
        return f"{self.row}: {self.workload}"


def bars(section: str) -> list[Bar]:
    """A row that has a mean is shown by that alone."""
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8").replace("`", "")
    text = page.split(f"\n## {section}\n")[1].split("\n## ")[0]
    found: list[Bar] = []
    for table in re.findall(r"^\| Row \|.*\| Ratio \|\n.*\n((?:\|.*\n)+)", text, re.MULTILINE):
        for line in table.splitlines():
            row, workload, *_, ratio = (cell.strip() for cell in line.split("|")[1:-1])
            found.append(Bar(row or found[-1].row, workload, ratio))
    rows = [list(row) for _, row in groupby(found, lambda bar: bar.row)]
    return [bar for row in rows for bar in (row[-1:] if row[-1].workload == MEAN else row)]


def draw() -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    groups = [bars(section) for section in SECTIONS]
    heights = list(map(len, groups))
    size = 10, 0.24 * sum(heights) + 1.2
    figure, panels = plt.subplots(len(groups), sharex=True, height_ratios=heights, figsize=size, layout="constrained")
    for panel, section, group in zip(panels, SECTIONS, groups, strict=True):
        ratios, places = [float(bar.ratio) for bar in group], range(len(group))
        drawn = panel.barh(places, [x - 1 for x in ratios], left=1, color=[LEADS if x >= 1 else TRAILS for x in ratios])
        panel.bar_label(drawn, [bar.ratio for bar in group], padding=3)
        panel.set_yticks(places, [bar.label for bar in group])
        panel.set(title=section, xscale="log", xlim=(0.3, 32), ylim=(len(group) - 0.5, -0.5))
        panel.axvline(1, color="black", linewidth=0.8)
        panel.spines[["top", "right"]].set_visible(False)
        panel.minorticks_off()
    ticks = 0.5, 1, 2, 4, 8, 16
    panels[-1].set_xticks(ticks, [f"{tick}×" for tick in ticks])
    panels[-1].set_xlabel("The best peer's figure over ours: above 1, parigrad leads")
    figure.savefig(CHART, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    draw()
