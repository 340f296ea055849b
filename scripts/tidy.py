"""Runs clang-tidy once on each source file of a build: tidy.py CLANG_TIDY BUILD_FOLDER [PATTERN].

Kernels are checked as the simulator compiles them, and simd_*.c files for each instruction set.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main(program: str, build: str, pattern: str = "") -> int:
    commands: dict[str, dict[str, str]] = {}
    for entry in json.loads(Path(build, "compile_commands.json").read_text()):
        if (
            pattern in entry["file"]
            and Path(entry["file"]).parent.name != "images"
            and "/planted/" not in entry["command"]
        ):
            commands.setdefault(entry["file"], entry)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(folder, "compile_commands.json").write_text(json.dumps(list(commands.values())))

        def fails(file: str) -> bool:
            arguments = [program, "--quiet", "--config-file=.clang-tidy", "-p", folder, file]
            finished = subprocess.run(arguments, capture_output=True, text=True, check=False)
            if finished.returncode != 0:
                print(finished.stdout or finished.stderr, flush=True)
            return finished.returncode != 0

        failures = sum(pool.map(fails, commands))
    print(f"clang-tidy: {failures} of {len(commands)} files have findings")
    return failures > 0 or not commands


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
