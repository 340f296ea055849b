"""Makes up times from cost models with changed terms, and checks that fitting finds those terms again."""

import itertools
import json
import math
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPT, LIBRARY = ROOT / "scripts/fit_costs.py", Path(sys.argv[1])
GPU = {
    "major": 9,
    "minor": 0,
    "shared_bytes": 232448,
    "l2_bytes": 50 << 20,
    "cluster_slots": [132, 66, 39, 30, 22, 17, 15, 15],
}
KERNELS = {
    "linear": ["sm90_wgmma_128x128", "sm90_wgmma_128x128_split2"],
    "linear_int8_int8": ["sm90_wgmma_128x128"],
    "block64_linear": ["sm90_lines_128"],
    "block64_sdd": ["sm90_lines_128"],
    "gated_mlp": ["sm90_gather_tiled64"],
}
CHANGED = {"reduction_start": 2.0, "gather_launch": 5.0, "lines_launch": 6.0}

rows = [
    {
        "operation": operation,
        "kernel": kernel,
        "dtype": "fp16",
        "out": out,
        "in": 4096,
        "tokens": tokens,
        "density": density,
    }
    for operation, kernels in KERNELS.items()
    for kernel, out, tokens, density in itertools.product(kernels, (512, 4096), (16, 1024), (0.25, 0.5))
]
results = {"device": "made up", "gpu": GPU, "bytes_per_us": 3.35e6, "rows": rows}
models = runpy.run_path(str(SCRIPT))["Models"](LIBRARY, ROOT / "src", [results])
for name, value in CHANGED.items():
    assert models.terms[name].value != value
    models.terms[name].value = value
for row, us in zip(rows, models.estimates(), strict=True):
    row |= {"sparse_us": us, "dense_us": us / (row["density"] / 0.4)}  # level with dense at 60% empty

with tempfile.TemporaryDirectory() as folder:
    sources, file = shutil.copytree(ROOT / "src", Path(folder, "src")), Path(folder, "rows.json")
    file.write_text(json.dumps(results))
    terms = "|".join([*CHANGED, "break_even_64", "sweep_launch"])
    subprocess.run(
        [sys.executable, SCRIPT, LIBRARY, file, "--sources", sources, "--terms", terms, "--write"], check=True
    )
    for name, value in (
        CHANGED | {"break_even_64": 0.6, "sweep_launch": models.terms["sweep_launch"].value}
    ).items():
        text = (sources / models.files[name].relative_to(ROOT / "src")).read_text()
        written = float(re.search(rf"{name} = ([\d.]+)", text)[1])
        assert math.isclose(written, value, rel_tol=0.2), (name, written)
