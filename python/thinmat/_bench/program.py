"""The C benchmark, which ships inside the package."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

PATH = Path(__file__).parent.parent / "thinmat-bench"


def listing(arguments: Sequence[str]) -> dict[str, Any]:
    """The device, its limits, the columns and the cases that these arguments select."""
    finished = subprocess.run([PATH, "--list", *arguments], capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        raise ValueError(finished.stderr.strip().removeprefix("thinmat-bench: "))
    result: dict[str, Any] = json.loads(finished.stdout)
    return result


def main() -> NoReturn:
    """The `thinmat-bench` command. It offers the program the dense libraries that pip installed."""
    wheels = {
        "THINMAT_CUBLASLT": "nvidia/cu*/lib/libcublasLt.so.*",
        "THINMAT_OPENBLAS": "scipy_openblas32/lib/libscipy_openblas*.so",
    }
    for variable, pattern in wheels.items():
        for library in (library for folder in sys.path for library in Path(folder).glob(pattern)):
            os.environ.setdefault(variable, str(library))
    os.execv(PATH, ["thinmat-bench", *sys.argv[1:]])


if __name__ == "__main__":
    main()
