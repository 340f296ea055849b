"""Speed-up against tokens, and against sparsity, with a panel for each operation."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from thinmat._bench.output import Row

MOST_ACROSS = 3
LEAST_POINTS = 3

# Each line's speed-up by place on the axis.
Lines = dict[str, dict[float, float]]


class Axis(NamedTuple):
    title: str
    is_logarithmic: bool
    place: Callable[[Row], float]
    line: Callable[[Row], str]


def _shape(row: Row) -> str:
    return f"{row['out']} x {row['in']}"


AXES = {
    "tokens.png": Axis(
        "tokens", True, lambda row: row["tokens"], lambda row: f"{_shape(row)}, {row['density']:.0%} kept"
    ),
    "sparsity.png": Axis(
        "sparsity, %",
        False,
        lambda row: 100 * (1 - row["density"]),
        lambda row: f"{_shape(row)}, {row['tokens']} token{'s' * (row['tokens'] != 1)}",
    ),
}


def _panels(rows: Sequence[Row], axis: Axis) -> dict[str, Lines]:
    panels: dict[str, Lines] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        if row["speedup"]:
            panels[row["operation"]][axis.line(row)][axis.place(row)] = row["speedup"]
    long_enough = {
        operation: {name: points for name, points in lines.items() if len(points) >= LEAST_POINTS}
        for operation, lines in panels.items()
    }
    return {operation: lines for operation, lines in long_enough.items() if lines}


def _draw_panel(panel: Axes, operation: str, lines: Lines, axis: Axis) -> None:
    for name, points in lines.items():
        panel.plot(*zip(*sorted(points.items()), strict=True), marker="o", markersize=3, label=name)
    ratios = [ratio for points in lines.values() for ratio in points.values()]
    low, high = 0.8 * min(*ratios, 1), 1.25 * max(*ratios, 1)
    panel.axhspan(low, 1, color="red", alpha=0.08)
    panel.axhline(1, color="black", linewidth=1, label="dense")
    panel.set(title=operation, xlabel=axis.title, ylabel="speed-up", yscale="log", ylim=(low, high))
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    panel.yaxis.set_major_locator(LogLocator(2, (1, 1.25, 1.5) if high / low < 8 else (1,)))
    panel.yaxis.set_major_formatter(plain)
    panel.yaxis.set_minor_formatter(NullFormatter())
    if axis.is_logarithmic:
        panel.set_xscale("log", base=4)
        panel.xaxis.set_major_formatter(plain)
    panel.grid(alpha=0.25)
    panel.legend(fontsize=7, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.17), frameon=False)


def draw(rows: Sequence[Row], header: Row, folder: Path) -> list[str]:
    """Gives the names of the files. A plot with nothing to show is left out."""
    drawn = []
    for name, axis in AXES.items():
        if not (panels := _panels(rows, axis)):
            continue
        across, down = min(len(panels), MOST_ACROSS), math.ceil(len(panels) / MOST_ACROSS)
        figure = Figure(figsize=(max(4.6 * across, 6.5), 4.6 * down), layout="constrained")
        figure.suptitle(f"{header['device']}, {header['dtype']}", fontsize=10)
        for place, (operation, lines) in enumerate(panels.items(), 1):
            _draw_panel(figure.add_subplot(down, across, place), operation, lines, axis)
        temporary = folder / f".{name}"
        figure.savefig(temporary, dpi=100, metadata={"Software": None})
        temporary.replace(folder / name)
        drawn.append(name)
    return drawn
