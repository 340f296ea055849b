"""Pictures of the speed-up over dense. Each function gives None if it has nothing to show."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from thinmat._bench.output import Row
from thinmat._bench.tables import CONTENDERS, Speedups, contenders_by_tokens, mean_speedups

MOST_ACROSS = 3
LEAST_POINTS = 3
# A rival has the colour of our format that it competes with.
COLOURS = {"linear": "C0", "linear_fp8": "C2", "linear_fp8_fp8": "C1", "linear_int4": "C4"}


class Axis(NamedTuple):
    title: str
    is_logarithmic: bool
    place: Callable[[Row], float]
    line: Callable[[Row], str]


def _shape(row: Row) -> str:
    return f"{row['out']} x {row['in']}"


TOKENS = Axis(
    "Tokens in a call",
    True,
    lambda row: row["tokens"],
    lambda row: f"{_shape(row)}, {row['density']:.0%} kept",
)
SPARSITY = Axis(
    "Sparsity, %",
    False,
    lambda row: 100 * (1 - row["density"]),
    lambda row: f"{_shape(row)}, {row['tokens']} token{'s' * (row['tokens'] != 1)}",
)


def _draw(panel: Axes, lines: Speedups, axis: Axis, style: Callable[[str], str] = lambda _: "-") -> None:
    for name, points in lines.items():
        panel.plot(*zip(*sorted(points.items()), strict=True), f"{style(name)}o", markersize=3, label=name)
    ratios = [ratio for points in lines.values() for ratio in points.values()]
    low, high = 0.9 * min(*ratios, 1), 1.1 * max(*ratios, 1)
    panel.axhspan(low, 1, color="red", alpha=0.06)
    panel.axhline(1, color="black", linewidth=1)
    panel.set(xlabel=axis.title, ylabel="Speed-up over dense", yscale="log", ylim=(low, high))
    panel.yaxis.set_major_locator(LogLocator(2, (1, 1.25, 1.5) if high / low < 8 else (1,)))
    panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    panel.yaxis.set_minor_formatter(NullFormatter())
    if axis.is_logarithmic:
        panel.set_xscale("log", base=4)
        panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    panel.grid(alpha=0.25)


def _setting(row: Row) -> str:
    return f"{row['device'].split(' (')[0]}; dense is {row['dtype']}"


def formats_picture(rows: Sequence[Row]) -> Figure | None:
    """Our formats in solid lines, beside cuSPARSELt and dense quantisation."""

    def style(name: str) -> str:
        contender = CONTENDERS[name]
        dashes = "-" if contender.is_ours else ":" if name.startswith("cuSPARSELt") else "--"
        return COLOURS[contender.operation] + dashes

    if not (lines := contenders_by_tokens([row for row in rows if row["operation"] in COLOURS])):
        return None
    figure = Figure(figsize=(9.5, 4.6), layout="constrained")
    _draw(panel := figure.add_subplot(), lines, TOKENS, style)
    for line in panel.lines:
        if (name := str(line.get_label())) in CONTENDERS:
            line.set_linewidth(2.4 if CONTENDERS[name].is_ours else 1.3)
    panel.set_xticks(sorted({row["tokens"] for row in rows}))
    panel.set_xticks([], minor=True)
    panel.set_title(f"Qwen3-14B's linear layers on {_setting(rows[0])}", fontsize=10)
    panel.legend(loc="center left", bbox_to_anchor=(1.01, 0.5), frameon=False, handlelength=3.5)
    return figure


def picture_along(axis: Axis, rows: Sequence[Row], across: int = MOST_ACROSS) -> Figure | None:
    """A panel for each operation, and a line for each shape that was measured along the axis."""
    panels = {}
    for operation in dict.fromkeys(row["operation"] for row in rows):
        own = (row for row in rows if row["operation"] == operation and row["speedup"])
        lines = mean_speedups((axis.line(row), axis.place(row), row["speedup"]) for row in own)
        if long_enough := {name: points for name, points in lines.items() if len(points) >= LEAST_POINTS}:
            panels[operation] = long_enough
    if not panels:
        return None
    across, down = min(len(panels), across), math.ceil(len(panels) / across)
    figure = Figure(figsize=(max(4.6 * across, 6.5), 4.2 * down), layout="constrained")
    figure.suptitle(_setting(rows[0]), fontsize=10)
    for place, (operation, lines) in enumerate(panels.items(), 1):
        _draw(panel := figure.add_subplot(down, across, place, title=operation), lines, axis)
        panel.legend(fontsize=7, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.17), frameon=False)
    return figure


def save(figure: Figure, path: Path) -> None:
    temporary = path.with_name(f".{path.name}")
    figure.savefig(temporary, dpi=100, metadata={"Software": None})
    temporary.replace(path)
