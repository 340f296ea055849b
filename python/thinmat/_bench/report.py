"""The folder that `thinmat bench --report` fills: the rows so far, a summary and plots."""

import importlib.util
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from thinmat._bench import output
from thinmat._bench.output import Row

# Rows may share a folder only if these agree.
_SETTINGS = ("thinmat", "device", "dtype", "dense", "threads")
_CASE = ("suite", "operation", "out", "in", "tokens", "density")

# (column, heading, format)
_TABLE = [
    ("operation", "Operation", ""),
    ("out", "Out", "d"),
    ("in", "In", "d"),
    ("tokens", "Tokens", "d"),
    ("density", "Density", ".2g"),
    ("sparse_us", "µs", ".1f"),
    ("dense_us", "Dense µs", ".1f"),
    ("speedup", "x dense", ".2f"),
    ("peer", "Peer", ""),
    ("peer_speedup", "x peer", ".2f"),
    ("limit_share", "Of the limit", ".0%"),
]


def _case_of(row: Row) -> tuple[Any, ...]:
    return tuple(row[key] for key in _CASE)


class ReportFolder:
    """It is saved after each case, so a run that stops loses at most one."""

    def __init__(self, path: str, header: Row, columns: Sequence[str]) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            raise RuntimeError("--report draws with matplotlib; pip install matplotlib")
        self.path, self.header, self.columns = Path(path), header, columns
        self.rows = {_case_of(row): row for row in self._earlier_rows()}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"cannot write '{path}': {error.strerror}") from None
        output.write(str(self.path / "results.json"), None)

    def _earlier_rows(self) -> list[Row]:
        file = self.path / "results.json"
        if not file.exists():
            if self.path.is_dir() and any(self.path.glob("[!.]*")):
                raise ValueError(f"'{self.path}' holds other files; name a new or empty folder")
            return []
        try:
            earlier = json.loads(file.read_text(encoding="utf-8"))
            changed = [key for key in _SETTINGS if earlier[key] != self.header[key]]
            rows = [dict.fromkeys(self.columns) | row for row in earlier["rows"]]
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"'{file}' is not the result of thinmat bench; name another folder") from None
        for key in changed:
            raise ValueError(
                f"'{file}' was measured with {key} {earlier[key]}, not {self.header[key]}; "
                "name another folder"
            )
        return rows

    def has(self, case: Row) -> bool:
        """A wrong result is measured again."""
        row = self.rows.get(_case_of(case))
        return row is not None and output.is_right(row)

    def add(self, row: Row) -> None:
        self.rows[_case_of(row)] = row
        rows = list(self.rows.values())
        output.write(str(self.path / "results.json"), output.as_json(self.header, self.columns, rows))
        output.write(str(self.path / "results.csv"), output.as_csv(self.columns, rows))

    def summarise(self) -> None:
        from thinmat._bench import plots

        rows = list(self.rows.values())
        pictures = plots.draw([row for row in rows if output.is_right(row)], self.header, self.path)
        output.write(str(self.path / "summary.md"), "\n".join(_summary(self.header, rows, pictures)))


def _cell(row: Row, column: str, spec: str) -> str:
    if row.get(column) is None:
        return ""
    if column.endswith("speedup") and not output.is_right(row):
        return "**wrong**"
    is_loss = column.endswith("speedup") and row[column] < 1
    return f"**{row[column]:{spec}}**" if is_loss else format(row[column], spec)


def markdown_table(headings: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    cells = [headings, ["---"] * len(headings), *lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def table_of_cases(rows: Sequence[Row]) -> str:
    """Leaves out the columns that are empty. Losses are bold."""
    shown = [column for column in _TABLE if any(row.get(column[0]) is not None for row in rows)]
    lines = [[_cell(row, key, spec) for key, _, spec in shown] for row in rows]
    return markdown_table([heading for _, heading, _ in shown], lines)


def table_of_suites(rows: Sequence[Row]) -> str:
    def mean_and_worst(suite: Sequence[Row], column: str) -> list[str]:
        ratios = [row[column] for row in suite if row.get(column) and output.is_right(row)]
        return [f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"] if ratios else ["", ""]

    lines = [
        [
            f"`{name}`",
            str(len(suite)),
            *mean_and_worst(suite, "speedup"),
            *mean_and_worst(suite, "peer_speedup"),
        ]
        for name, suite in output.by_suite(rows).items()
    ]
    return markdown_table(["Suite", "Cases", "x dense", "Worst", "x peer", "Worst"], lines)


def _summary(header: Row, rows: Sequence[Row], pictures: Sequence[str]) -> Iterator[str]:
    wrong = sum(not output.is_right(row) for row in rows)
    yield f"# thinmat {header['thinmat']} on {header['device']}\n"
    yield (
        f"{header['dtype']}, beside {header['dense']}. "
        "Times are medians, and a suite's figure is its geometric mean.\n"
        "The peer is the fastest other library, or a plain copy. The limit is the hardware's.\n"
        + (f"**{wrong} results were wrong.**" if wrong else "Every result was checked against fp64.")
        + " Losses are bold.\n"
    )
    yield table_of_suites(rows)
    yield from (f"![{picture.removesuffix('.png')}]({picture})\n" for picture in pictures)
    for name, suite in output.by_suite(rows).items():
        yield f"## `{name}`\n"
        yield table_of_cases(suite)
