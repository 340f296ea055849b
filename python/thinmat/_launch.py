"""Importing PyTorch takes seconds, and comes before the command can catch Ctrl-C."""

import sys
from pathlib import Path
from typing import Any

_usual_hook = sys.excepthook


def _report(kind: type[BaseException], *details: Any) -> None:
    if issubclass(kind, KeyboardInterrupt):
        print("thinmat: interrupted", file=sys.stderr)
    else:
        _usual_hook(kind, *details)


# While `python -m NAME` imports the package, the first argument is "-m".
_first = "".join(sys.argv[:1])
if Path(sys.orig_argv[-len(sys.argv)] if _first == "-m" else _first).name == "thinmat":
    sys.excepthook = _report
