"""The table, and the CSV and JSON files."""

import contextlib
import csv
import io
import json
import math
import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from thinmat._backend.console import table

Row = dict[str, Any]

# (column, heading, width, format)
TABLE = [
    ("out", "out", 6, "d"),
    ("in", "in", 6, "d"),
    ("tokens", "tokens", 6, "d"),
    ("density", "density", 7, ".3g"),
    ("error", "error", 5, ".2f"),
    ("sparse_us", "sparse us", 9, ".1f"),
    ("sparse_spread", "+-", 4, ".0%"),
    ("dense_us", "dense us", 9, ".1f"),
    ("dense_spread", "+-", 4, ".0%"),
    ("speedup", "x dense", 7, ".2f"),
    ("peer_speedup", "x peer", 6, ".2f"),
    ("limit_share", "limit", 5, ".0%"),
    ("eager_us", "eager us", 8, ".1f"),
    ("dense_eager_us", "dense", 8, ".1f"),
    ("torch_eager_us", "torch", 8, ".1f"),
]


def is_right(row: Row) -> bool:
    return row["error"] is not None and row["error"] <= 1


def by_suite(rows: Sequence[Row]) -> dict[str, list[Row]]:
    suites: dict[str, list[Row]] = {}
    for row in rows:
        suites.setdefault(row["suite"], []).append(row)
    return suites


def _as_line(cells: Sequence[str]) -> str:
    """Rows are shown as they are measured, so the widths are fixed."""
    widths = [15, *(width for _, _, width, _ in TABLE), 21]
    return table([cells], (0, len(cells) - 2, len(cells) - 1), widths)


def heading() -> str:
    return _as_line(["suite", *(title for _, title, _, _ in TABLE), "kernel", "operation"])


def line(row: Row) -> str:
    cells = ("-" if row[key] is None else format(row[key], spec) for key, _, _, spec in TABLE)
    fp8 = row.get("dense_fp8_us")
    beside = f"  (dense fp8: {fp8:.1f} us, {fp8 / row['sparse_us']:.2f}x)" if fp8 else ""
    verdict = "" if is_right(row) else "  WRONG"
    return _as_line([row["suite"], *cells, row["kernel"], row["operation"] + beside + verdict])


def summaries(rows: Sequence[Row]) -> str:
    lines = []
    for suite, own in by_suite(rows).items():
        for column, rival in (
            ("dense_us", "dense"),
            ("dense_fp8_us", "dense fp8"),
            ("peer_us", "the fastest peer"),
        ):
            if ratios := [row[column] / row["sparse_us"] for row in own if row.get(column)]:
                mean = statistics.geometric_mean(ratios)
                lines.append(f"{suite}: geometric mean {mean:.2f}x {rival}, worst {min(ratios):.2f}x")
    return "\n".join(lines)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def as_csv(columns: Sequence[str], rows: Sequence[Row]) -> str:
    def as_text(value: Any) -> Any:  # or a spreadsheet would take it for a formula
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else _cell(value)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [columns, *([as_text(row[key]) for key in columns] for row in rows)]
    )
    return text.getvalue()


def _parsed(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text or None


def read_csv(file: Path) -> list[Row]:
    """The rows that as_csv wrote."""
    with contextlib.suppress(csv.Error, TypeError, ValueError):
        lines = csv.DictReader(file.read_text(encoding="utf-8").splitlines())
        if {"suite", "operation", "error", "speedup"} <= set(lines.fieldnames or ()):
            return [{column: _parsed(text) for column, text in row.items()} for row in lines]
    raise ValueError(f"'{file}' is not the result of thinmat bench")


def as_json(header: Row, columns: Sequence[str], rows: Sequence[Row]) -> str:
    return (
        json.dumps({**header, "rows": [{key: _cell(row[key]) for key in columns} for row in rows]}, indent=1)
        + "\n"
    )


def write(path: str | None, text: str | None) -> None:
    """Writes the file whole or not at all. With no text, only finds out whether that would work."""
    if path is None:
        return
    if path == "-":
        sys.stdout.write(text or "")
        return
    target, temporary = Path(path), Path(path).parent / f".{Path(path).name}.{os.getpid()}.tmp"
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write '{path}': it is not a regular file (use - for standard output)")
    try:
        temporary.write_text(text or "", encoding="utf-8")
        if text is not None:
            temporary.replace(target)
    except OSError as error:
        raise OSError(f"cannot write '{path}': {error.strerror}") from None
    finally:
        temporary.unlink(missing_ok=True)
