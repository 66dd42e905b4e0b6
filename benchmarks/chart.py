"""Draw docs/speed.svg from the table of results in docs/performance.md.

python -m benchmarks.chart
"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (\S+) \| (W\d [^|]+) \| ([^|]+) \|" + r" \**([\d.,]+)\** \|" * 4, re.M)
COLOURS = {"mini-sglang": "#9aa5b1", "Radixmesh": "#1f6feb"}


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text())
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.add_subplot()
    for place, (_, _, unit, *cells) in enumerate(rows):
        ours, peer, _, roofline = (float(cell.replace(",", "")) for cell in cells)
        power = -1 if unit.startswith("ms") else 1
        for offset, name, value in (-0.2, "Radixmesh", ours), (0.2, "mini-sglang", peer):
            share = 100 * (value / roofline) ** power
            bars = axes.barh(place + offset, share, 0.4, color=COLOURS[name])
            bars.set_label(name if place == 0 else None)
            if name == "Radixmesh":
                axes.bar_label(bars, [f"{(ours / peer) ** power:.2f}x"], padding=3)
    axes.set_yticks(range(len(rows)), [f"{shape} {workload}" for shape, workload, *_ in rows])
    axes.set(xlim=(0, 106), xlabel="speed on an H100, in % of the roofline")
    axes.axvline(100, color="black", linewidth=0.8, linestyle=":")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
