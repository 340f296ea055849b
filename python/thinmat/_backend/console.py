"""Tables and progress. rich is imported only when one is shown."""

import datetime
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 20


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def table(
    rows: Sequence[Sequence[object]], text_columns: Sequence[int] = (0,), least_widths: Sequence[int] = ()
) -> str:
    """Plain text that is never wrapped. The columns that are not text are aligned to the right."""
    from rich.console import Console
    from rich.table import Column, Table

    widths = dict(enumerate(least_widths))
    columns = (
        Column(justify="left" if at in text_columns else "right", min_width=widths.get(at))
        for at in range(len(rows[0]))
    )
    grid, console = Table.grid(*columns, padding=(0, 2)), Console(width=10_000, markup=False, emoji=False)
    for row in rows:
        grid.add_row(*("" if cell is None else str(cell) for cell in row))
    lines = console.render_lines(grid, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


def progress(items: Sequence[Item], what: str) -> Iterator[Item]:
    """A bar with the time left on a terminal, and a line now and then in a log."""
    from rich.console import Console
    from rich.progress import track

    if sys.stderr.isatty():
        yield from track(items, what, console=Console(stderr=True), transient=True)
        return
    shown, done_then = time.monotonic(), 0
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - shown >= SECONDS_BETWEEN_LINES:
            left = (now - shown) / (done - done_then) * (len(items) - done)
            shown, done_then = now, done
            tell(f"{what}: {done} of {len(items)}, {datetime.timedelta(seconds=round(left))} left")
