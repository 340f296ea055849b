"""The folder that `thinmat bench --report` fills: a CSV file for each suite, a summary and pictures."""

import importlib.util
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from thinmat._bench import output, tables, whole_model
from thinmat._bench.output import Row

# One model's layers in each format. The picture of formats is drawn from these.
FORMAT_SUITES = [f"qwen3-14b{suffix}" for suffix in ("", "-fp8", "-fp8-fp8", "-int8-int8", "-int4")]

# What docs/performance.md shows, by the type of device.
SUITES = {
    "cuda": [
        *FORMAT_SUITES,
        *("gemma2-9b", "phi3-mini", "neox-20b", "random"),
        *("experts", "experts-fp8", "experts-fp8-fp8", "experts-int4"),
        *("inputs", "inputs-fp8", "inputs-fp8-promoted"),
        *("training", "training-sizes"),
        "gather",
        *("block", "block-random", "block-tensors"),
        *("attention-models", "attention"),
        whole_model.SUITE,
    ],
    "cpu": [
        "cpu",
        "cpu-int8",
        "cpu-int4",
        "experts-cpu",
        "inputs-cpu",
        "gather-cpu",
        "block-cpu",
        "attention-cpu",
    ],
}

# These look for shapes that lose to dense. A peer would search or compile anew for each of their hundreds.
WITHOUT_PEERS = ("random", "block-random")

# Rows may share a folder only if these agree.
_SETTINGS = ("thinmat", "device", "dtype", "dense", "threads")
_CASE = ("suite", "operation", "out", "in", "tokens", "density")
_ALL_SUITES = "results"  # the stem of the two files that hold every row


def _case_of(row: Row) -> tuple[Any, ...]:
    return tuple(row.get(key) for key in _CASE)


def read_rows(folder: Path) -> list[Row]:
    """The rows of every suite's file. What --csv wrote for one suite serves as well, under its name."""
    rows = []
    for file in sorted(folder.glob("[!.]*.csv")):
        if file.stem != _ALL_SUITES:
            rows += (own := output.read_csv(file))
            if {row["suite"] for row in own} != {file.stem}:
                raise ValueError(f"'{file}' does not hold the suite that it is named for")
    return rows


class ReportFolder:
    """A suite's file is saved after each case, so a run that stops loses at most one."""

    def __init__(self, path: str, header: Row, columns: Sequence[str]) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            raise RuntimeError("--report draws with matplotlib; pip install matplotlib")
        self.path, self.header, self.columns = Path(path), header, columns
        self._json = self.path / f"{_ALL_SUITES}.json"
        self._is_saved = False  # whether the folder has the settings, and a file for each suite
        self.rows = {_case_of(row): dict.fromkeys(columns) | row for row in self._earlier_rows()}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"cannot write '{path}': {error.strerror}") from None
        output.write(str(self._json), None)

    def _earlier_rows(self) -> list[Row]:
        rows, whole = read_rows(self.path), self._read_json()
        if not rows and not whole and any(self.path.glob("[!.]*")):
            raise ValueError(f"'{self.path}' holds other files; name a new or empty folder")
        for earlier in (whole, *rows):
            for key in _SETTINGS:
                if earlier.get(key, self.header[key]) != self.header[key]:
                    raise ValueError(
                        f"'{self.path}' was measured with {key} {earlier[key]}, not {self.header[key]}; "
                        "name another folder"
                    )
        return rows or whole.get("rows", [])

    def _read_json(self) -> dict[str, Any]:
        if not self._json.exists():
            return {}
        try:
            whole = json.loads(self._json.read_text(encoding="utf-8"))
            return {key: whole[key] for key in _SETTINGS} | {"rows": list(map(dict, whole["rows"]))}
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"'{self._json}' is not the result of thinmat bench") from None

    def has(self, case: Row) -> bool:
        """A wrong result is measured again."""
        row = self.rows.get(_case_of(case))
        return row is not None and output.is_right(row)

    def add(self, row: Row) -> None:
        self.rows[_case_of(row)] = row
        if self._is_saved:
            self._write_csv(row["suite"], output.by_suite(list(self.rows.values()))[row["suite"]])
        else:
            self._write_all()

    def _write_csv(self, stem: str, rows: Sequence[Row]) -> None:
        output.write(str(self.path / f"{stem}.csv"), output.as_csv(self.columns, rows))

    def _write_all(self) -> None:
        rows = list(self.rows.values())
        output.write(str(self._json), output.as_json(self.header, self.columns, rows))
        for stem, own in (output.by_suite(rows) | {_ALL_SUITES: rows}).items():
            self._write_csv(stem, own)
        self._is_saved = True

    def summarise(self) -> None:
        from thinmat._bench import plots

        self._write_all()
        rows = list(self.rows.values())
        layers = [row for row in rows if output.is_right(row) and row["suite"] != whole_model.SUITE]
        formats = [row for row in layers if row["suite"] in FORMAT_SUITES]
        drawn = {
            "formats.png": plots.formats_picture(formats),
            "tokens.png": plots.picture_along(plots.TOKENS, layers),
            "sparsity.png": plots.picture_along(plots.SPARSITY, layers),
        }
        pictures = {name: figure for name, figure in drawn.items() if figure}
        for name, figure in pictures.items():
            plots.save(figure, self.path / name)
        output.write(str(self.path / "summary.md"), "\n".join(_summary(self.header, rows, list(pictures))))


def _summary(header: Row, rows: Sequence[Row], pictures: Sequence[str]) -> Iterator[str]:
    wrong = sum(not output.is_right(row) for row in rows)
    yield f"# thinmat {header['thinmat']} on {header['device']}\n"
    yield (
        f"{header['dtype']}, beside {header['dense']}. Times are medians, and means are geometric.\n"
        "The peer is the fastest other library or format, or a plain copy.\n"
        + (f"**{wrong} results were wrong.**" if wrong else "Every result was checked.")
        + " Losses are bold.\n"
    )
    yield tables.table_of_suites(rows)
    yield from (f"![{picture.removesuffix('.png')}]({picture})\n" for picture in pictures)
    for name, suite in output.by_suite(rows).items():
        yield f"## `{name}`\n"
        yield tables.table_of_cases(suite)
