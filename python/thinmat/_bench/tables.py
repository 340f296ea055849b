"""Markdown tables of the benchmark's rows."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from thinmat._bench import output
from thinmat._bench.output import Row

# Speed-ups by the name of a line, and then by the place in it.
Speedups = Mapping[str, Mapping[Any, float]]

# (column, heading, format)
_CASE_COLUMNS = [
    ("operation", "Operation", ""),
    ("out", "Outputs", ",d"),
    ("in", "Inputs", ",d"),
    ("tokens", "Tokens", ",d"),
    ("density", "Share kept", ".2g"),
    ("sparse_us", "thinmat, µs", ",.1f"),
    ("dense_us", "Dense, µs", ",.1f"),
    ("speedup", "Speed-up over dense", ""),
    ("peer", "Fastest peer", ""),
    ("peer_speedup", "Speed-up over the peer", ""),
    ("limit_share", "Share of the hardware's limit", ".0%"),
]
_ATTENTION_HEADINGS = {"out": "Queries", "in": "Keys", "tokens": "Head size"}


class Contender(NamedTuple):
    """Where the rows of linear layers hold a library's time."""

    operation: str
    column: str
    peer: str | None = None  # needed if the operation has several kinds

    @property
    def is_ours(self) -> bool:
        return self.column == "sparse_us"


DENSE_INT4 = "humming int4"  # as the rows name that peer
CONTENDERS = {
    "thinmat 2:4, 16-bit": Contender("linear", "sparse_us"),
    "thinmat 2:4, fp8 weights": Contender("linear_fp8", "sparse_us"),
    "thinmat 2:4, fp8 weights and inputs": Contender("linear_fp8_fp8", "sparse_us"),
    "thinmat 2:4, int8 weights and inputs": Contender("linear_int8_int8", "sparse_us"),
    "thinmat 2:4, int4 weights": Contender("linear_int4", "sparse_us"),
    "cuSPARSELt 2:4, 16-bit": Contender("linear", "peer_us"),
    "cuSPARSELt 2:4, fp8 weights and inputs": Contender("linear_fp8_fp8", "peer_us"),
    "cuSPARSELt 2:4, int8 weights and inputs": Contender("linear_int8_int8", "peer_us"),
    "Dense, fp8 weights and inputs": Contender("linear_fp8_fp8", "dense_fp8_us"),
    "Dense, int4 weights": Contender("linear_int4", "peer_us", DENSE_INT4),
}


def mean_speedups(points: Iterable[tuple[str, Hashable, float]]) -> Speedups:
    """The geometric mean of the speed-ups that share a line and a place."""
    lines: dict[str, dict[Hashable, list[float]]] = defaultdict(lambda: defaultdict(list))
    for line, place, speedup in points:
        lines[line][place].append(speedup)
    return {
        line: {place: statistics.geometric_mean(each) for place, each in places.items()}
        for line, places in lines.items()
    }


def contenders_by_tokens(rows: Sequence[Row]) -> Speedups:
    """Each contender's speed-up over the dense product of the same run."""
    return mean_speedups(
        (name, row["tokens"], row["dense_us"] / row[column])
        for name, (operation, column, peer) in CONTENDERS.items()
        for row in rows
        if row["operation"] == operation and row.get(column) and peer in (None, row.get("peer"))
    )


def ratio(value: float | None) -> str:
    """A loss is bold."""
    return "" if value is None else f"**{value:.2f}**" if round(value, 2) < 1 else f"{value:.2f}"


def markdown_table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    cells = [headings, ["---"] * len(headings), *lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def table_of_speedups(corner: str, speedups: Speedups, heading: Callable[[Any], str]) -> str:
    places = sorted({place for line in speedups.values() for place in line})
    lines = [[name, *(ratio(line.get(place)) for place in places)] for name, line in speedups.items()]
    return markdown_table([corner, *map(heading, places)], lines)


def table_of_cases(rows: Sequence[Row], without: Sequence[str] = (), is_attention: bool = False) -> str:
    """Leaves out the columns that are empty, and those named."""

    def cell(row: Row, column: str, spec: str) -> str:
        if row.get(column) is None:
            return ""
        if column.endswith("speedup"):
            return ratio(row[column]) if output.is_right(row) else "**wrong**"
        return format(row[column], spec)

    shown = [
        (column, heading, spec)
        for column, heading, spec in _CASE_COLUMNS
        if column not in without and any(row.get(column) is not None for row in rows)
    ]
    is_attention = is_attention or all(row["operation"].startswith("attention") for row in rows)
    own = _ATTENTION_HEADINGS if is_attention else {}
    lines = [[cell(row, column, spec) for column, _, spec in shown] for row in rows]
    return markdown_table([own.get(column, heading) for column, heading, _ in shown], lines)


def table_of_suites(rows: Sequence[Row]) -> str:
    def mean_and_worst(suite: Sequence[Row], column: str) -> list[str]:
        ratios = [row[column] for row in suite if row.get(column) and output.is_right(row)]
        return [ratio(statistics.geometric_mean(ratios)), ratio(min(ratios))] if ratios else ["", ""]

    rivals = {"speedup": "dense"}
    if any(row.get("peer_speedup") for row in rows):
        rivals["peer_speedup"] = "the peer"
    lines = [
        [f"`{name}`", str(len(suite)), *(cell for column in rivals for cell in mean_and_worst(suite, column))]
        for name, suite in output.by_suite(rows).items()
    ]
    headings = [f"{which} speed-up over {rival}" for rival in rivals.values() for which in ("Mean", "Worst")]
    return markdown_table(["Suite", "Cases", *headings], lines)
