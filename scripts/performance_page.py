"""Rewrites the tables of docs/performance.md from bench/results. --check only says whether they are stale.

A table stands between `<!-- KIND FILE FILTER... -->` and `<!-- end -->`. KIND is `suites` or `cases`, and a
filter is `column=pattern,pattern`.
"""

import csv
import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from thinmat._bench import tables
from thinmat._bench.output import Row

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/performance.md"
TABLES = {"suites": tables.table_of_suites, "cases": tables.table_of_cases}


def _value(text: str) -> object:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text or None


def _rows(file: str, filters: list[str]) -> list[Row]:
    rows = list(csv.DictReader((ROOT / "bench/results" / file).read_text().splitlines()))
    for column, patterns in (each.split("=") for each in filters):
        rows = [row for row in rows if any(fnmatchcase(row[column], each) for each in patterns.split(","))]
    if not rows:
        sys.exit(f"no row of {file} matches {' '.join(filters)}")
    return [{column: _value(text) for column, text in row.items()} for row in rows]


def _table(found: re.Match[str]) -> str:
    kind, file, *filters = found[1].split()
    return f"<!-- {found[1]} -->\n{TABLES[kind](_rows(file, filters))}<!-- end -->"


def main(check: bool) -> int:
    before = PAGE.read_text(encoding="utf-8")
    after = re.sub(r"<!-- ((?:suites|cases) .*?) -->.*?<!-- end -->", _table, before, flags=re.DOTALL)
    if check and after != before:
        sys.exit(f"{PAGE} is stale; run scripts/{Path(__file__).name}")
    if not check:
        PAGE.write_text(after, encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main("--check" in sys.argv[1:]))
