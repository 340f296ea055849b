"""Rewrites the tables of docs/performance.md from bench/results. --check only says whether they are stale.

Each stands between `<!-- NAME -->` and `<!-- end -->`, and TABLES says what it is made of.
"""

import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from thinmat._bench import output, report, tables
from thinmat._bench.output import Row
from thinmat._bench.tables import markdown_table, mean_speedups, ratio, table_of_speedups
from thinmat._weights.break_even import share_needed
from thinmat._weights.formats import DTYPES

ROOT = Path(__file__).resolve().parent.parent
PAGE, RESULTS = ROOT / "docs/performance.md", ROOT / "bench/results"

# A suite is read from the first of its device's folders that has it.
GPU, CPU = ("h100", "h200"), ("cpu", ".")

MODELS = {"qwen3-14b": "Qwen3-14B", "gemma2-9b": "Gemma-2-9B", "phi3-mini": "Phi-3-mini"}
MODELS |= {"neox-20b": "GPT-NeoX-20B"}
EXPERT_FORMATS = {
    "experts": "16-bit",
    "experts-fp8": "fp8 weights",
    "experts-fp8-fp8": "fp8 weights and inputs",
    "experts-int4": "int4 weights",
}
INPUT_RIVALS = {
    "inputs": ("bf16, over dense bf16", "dense_us"),
    "inputs-fp8": ("fp8 with fast accumulation, over dense fp8", "dense_fp8_us"),
    "inputs-fp8-promoted": ("fp8 with sums in fp32, over dense fp8", "dense_fp8_us"),
}
WHOLE_MODEL = {
    "model_decode": "A decode step",
    "model_decode_fp8": "A decode step, with fp8 weights",
    "model_decode_int4": "A decode step, with int4 weights",
    "model_generate": "`thinmat.generate`, for each token, with its prompt and its capture",
    "model_prefill": "A prompt of 4,096 tokens",
    "model_prefill_fp8_dynamic": "A prompt of 4,096 tokens, with fp8 weights and inputs",
}
TRAINING = {
    "prune_and_pack": "Pruning and packing",
    "training_forward": "A forward pass",
    "training_step": "A step",
}
BLOCK_PRODUCTS = {
    "sdd": "sdd: a sparse result",
    "dsd": "dsd: sparse times dense",
    "dds": "dds: dense times sparse",
    "softmax": "Softmax, over a copy of as many bytes",
    "softmax_backward": "Its gradient, likewise",
}
CPU_OPERATIONS = {
    "linear": "2:4 weights",
    "linear_int8": "2:4, int8 weights",
    "linear_int4": "2:4, int4 weights",
    "grouped_8_of_32": "2:4 experts, 8 of 32",
    "inputs": "2:4 activations",
}


def _tokens(count: int) -> str:
    return f"{count:,} token{'s' * (count != 1)}"


def _block_and_kind(row: Row) -> tuple[int, str]:
    """Of an operation such as block64_sdd, or attention64_random_step."""
    found = re.fullmatch(r"[a-z]+(\d+)_(.*)", row["operation"])
    assert found
    return int(found[1]), found[2]


def _by_tokens(corner: str, lines: Iterable[tuple[str, Row, str]]) -> str:
    """Each of `lines` is a name, a row, and the column of the rival's time."""
    points = (
        (name, row["tokens"], row[rival] / row["sparse_us"]) for name, row, rival in lines if row[rival]
    )
    return table_of_speedups(corner, mean_speedups(points), _tokens)


def formats(rows: Sequence[Row]) -> str:
    return table_of_speedups("Speed-up over dense 16-bit", tables.contenders_by_tokens(rows), _tokens)


def models(rows: Sequence[Row]) -> str:
    rivals = {"dense_us": "dense", "peer_us": "cuSPARSELt"}
    lines = ((f"{MODELS[row['suite']]}, over {rivals[at]}", row, at) for at in rivals for row in rows)
    return _by_tokens("Speed-up", lines)


def _spread(groups: dict[str, Sequence[Row]]) -> str:
    places = {"Worst speed-up": 0, "5th percentile": 0.05, "Median": 0.5, "95th percentile": 0.95, "Best": 1}
    lines = []
    for name, rows in groups.items():
        ratios = sorted(row["speedup"] for row in rows)
        losses = sum(round(each, 2) < 1 for each in ratios)
        cells = (ratio(ratios[round(place * (len(ratios) - 1))]) for place in places.values())
        lines.append([name, str(len(ratios)), str(losses), *cells])
    return markdown_table(["Layers", "Count", "Slower than dense", *places], lines)


def random_shapes(rows: Sequence[Row]) -> str:
    return _spread({"All": rows})


def random_blocks(rows: Sequence[Row]) -> str:
    def is_packed(row: Row) -> bool:
        needed = share_needed(_block_and_kind(row)[0], (row["out"], row["in"]), DTYPES[row["dtype"]], True)
        return bool(1 - row["density"] >= needed)

    return _spread({"Those that `sparsify` would pack": list(filter(is_packed, rows)), "All": rows})


def eager(rows: Sequence[Row]) -> str:
    own = [row for row in rows if row["out"] == row["in"]]
    columns = {
        "eager_us": "thinmat",
        "dense_eager_us": "`F.linear`",
        "torch_eager_us": "PyTorch's 2:4 tensor",
    }
    lines = [[name, *(f"{row[at]:,.0f}" if row[at] else "" for row in own)] for at, name in columns.items()]
    return markdown_table(["µs a call", *(_tokens(row["tokens"]) for row in own)], lines)


def experts(rows: Sequence[Row]) -> str:
    kinds = {"_of_128": "8 of 128 experts", "_of_8": "2 of 8 experts"}
    lines = (
        (f"{kind}, {EXPERT_FORMATS[row['suite']]}", row, "dense_us")
        for part, kind in kinds.items()
        for row in rows
        if part in row["operation"]
    )
    return _by_tokens("Speed-up over dense bf16", lines)


def inputs(rows: Sequence[Row]) -> str:
    rivals = (INPUT_RIVALS[row["suite"]] for row in rows)
    return _by_tokens("Speed-up", ((name, row, at) for row, (name, at) in zip(rows, rivals, strict=True)))


def training(rows: Sequence[Row]) -> str:
    named = [row | {"operation": TRAINING[row["operation"]], "tokens": row["tokens"] or None} for row in rows]
    return tables.table_of_cases(named, without=["density", "peer", "limit_share"])


def training_sizes(rows: Sequence[Row]) -> str:
    return _by_tokens("A step's speed-up", ((f"{row['out']} x {row['in']}", row, "dense_us") for row in rows))


def gathered_mlp(rows: Sequence[Row]) -> str:
    own = (row for row in rows if row["operation"] == "gated_mlp" and row["density"] >= 0.01)
    return _by_tokens("Speed-up", ((f"{row['density']:.0%} of the neurons", row, "dense_us") for row in own))


def thresholds(rows: Sequence[Row]) -> str:
    own = [row for row in rows if row["operation"].startswith("threshold")]
    named = [row | {"operation": f"`{row['operation']}`"} for row in own]
    return tables.table_of_cases(named, without=["density", "limit_share"])


def block_layers(rows: Sequence[Row]) -> str:
    points = (
        (f"Blocks of {_block_and_kind(row)[0]}, {_tokens(row['tokens'])}", 1 - row["density"], row["speedup"])
        for row in rows
    )
    return table_of_speedups("Speed-up over dense", mean_speedups(points), lambda share: f"{share:.0%} empty")


def block_products(rows: Sequence[Row]) -> str:
    points = (
        (BLOCK_PRODUCTS[kind], block, row["speedup"] or row["peer_speedup"])
        for row in rows
        for block, kind in [_block_and_kind(row)]
    )
    return table_of_speedups("Speed-up", mean_speedups(points), lambda block: f"Blocks of {block}")


def attention_models(rows: Sequence[Row]) -> str:
    kinds = {"video": "Video", "random": "Small heads", "causal": "Large heads, causal", "decode": "Decoding"}

    def named(row: Row) -> Row:
        block, kind = _block_and_kind(row)
        what = "Building the layout" if kind.endswith("layout") else kinds[kind.split("_")[0]]
        return row | {"operation": f"{what}, blocks of {block}"}

    return tables.table_of_cases(list(map(named, rows)), ["peer", "limit_share"], is_attention=True)


def attention(rows: Sequence[Row]) -> str:
    patterns = {"random": "Random", "window": "Sliding window", "bigbird": "BigBird"}
    columns = [
        ("forward", "speedup"),
        ("step", "speedup"),
        ("forward", "peer_speedup"),
        ("step", "peer_speedup"),
    ]
    lines: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in rows:
        block, kind = _block_and_kind(row)
        pattern, which = kind.split("_")
        lines.setdefault((patterns[pattern], str(block), f"{row['density']:.0%}"), {})[which] = row
    headings = [
        f"{which} over {rival}" for rival in ("dense", "FlexAttention") for which in ("Forward", "Step")
    ]
    cells = [
        [*case, *(ratio(own.get(at, {}).get(key)) for at, key in columns)] for case, own in lines.items()
    ]
    return markdown_table(["Pattern", "Block size", "Blocks kept", *headings], cells)


def whole_models(rows: Sequence[Row]) -> str:
    lines = [
        [name, *(f"{row[side] / 1e3:.2f}" for side in ("dense_us", "sparse_us")), ratio(row["speedup"])]
        for operation, name in WHOLE_MODEL.items()
        for row in rows
        if row["operation"] == operation
    ]
    return markdown_table(["Work", "Dense bf16, ms", "2:4, ms", "Speed-up"], lines)


def cpu(rows: Sequence[Row]) -> str:
    """The dense time is the lower of PyTorch's and OpenBLAS's, so the speed-up is the lower too."""

    def name(row: Row) -> str:
        if row["operation"] in CPU_OPERATIONS:
            return CPU_OPERATIONS[row["operation"]]
        what = f"Blocks of {_block_and_kind(row)[0]}" if "block" in row["suite"] else f"`{row['operation']}`"
        return f"{what}, {row['density']:.0%} kept"

    lowest: dict[tuple[Any, ...], float] = {}
    for row in (row for row in rows if row["speedup"]):
        case = name(row), row["tokens"], row["out"], row["in"]
        lowest[case] = min(row["speedup"], lowest.get(case, math.inf))
    points = ((line, tokens, speedup) for (line, tokens, *_), speedup in lowest.items())
    return table_of_speedups("Speed-up over dense fp32", mean_speedups(points), _tokens)


# (what makes it, the folders, the suites)
TABLES: dict[str, tuple[Callable[[Sequence[Row]], str], Sequence[str], Iterable[str]]] = {
    "formats": (formats, GPU, report.FORMAT_SUITES),
    "models": (models, GPU, MODELS),
    "random": (random_shapes, GPU, ["random"]),
    "eager": (eager, GPU, ["qwen3-14b"]),
    "whole-models": (whole_models, GPU, ["whole-model"]),
    "experts": (experts, GPU, EXPERT_FORMATS),
    "inputs": (inputs, GPU, INPUT_RIVALS),
    "training": (training, GPU, ["training"]),
    "training-sizes": (training_sizes, GPU, ["training-sizes"]),
    "thresholds": (thresholds, GPU, ["gather"]),
    "gathered-mlp": (gathered_mlp, GPU, ["gather"]),
    "block-layers": (block_layers, GPU, ["block"]),
    "block-random": (random_blocks, GPU, ["block-random"]),
    "block-products": (block_products, GPU, ["block-tensors"]),
    "attention-models": (attention_models, GPU, ["attention-models"]),
    "attention": (attention, GPU, ["attention"]),
    "cpu": (
        cpu,
        CPU,
        [*(each for each in report.SUITES["cpu"] if "attention" not in each), "cpu-openblas"],
    ),
    "attention-cpu": (
        partial(tables.table_of_cases, without=["operation", "limit_share"]),
        CPU,
        ["attention-cpu"],
    ),
}


def _table(name: str) -> str:
    """With a line under it that says where its rows are from."""
    make, folders, suites = TABLES[name]
    rows: list[Row] = []
    sources: dict[str, list[str]] = {}
    for suite in suites:
        files = (RESULTS / folder / f"{suite}.csv" for folder in folders)
        if not (file := next(filter(Path.exists, files), None)):
            sources.setdefault("Not measured", []).append(f"`{suite}`")
            continue
        rows += (own := output.read_csv(file))
        if not all(map(output.is_right, own)):
            sys.exit(f"{file} has a wrong result")
        device = re.sub(r" \(sm_.*|NVIDIA | 80GB HBM3", "", own[0]["device"])
        sources.setdefault(f"On an {device}", []).append(f"[`{suite}`](../{file.relative_to(ROOT)})")
    line = " ".join(f"{setting}: {', '.join(links)}." for setting, links in sources.items())
    return f"{make(rows)}\n{line}\n" if rows else f"{line}\n"


def main(check: bool) -> int:
    before = PAGE.read_text(encoding="utf-8")
    after = re.sub(
        r"<!-- ([\w-]+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{_table(found[1])}<!-- end -->",
        before,
        flags=re.DOTALL,
    )
    if check and after != before:
        sys.exit(f"{PAGE} is stale; run scripts/{Path(__file__).name}")
    if not check:
        PAGE.write_text(after, encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main("--check" in sys.argv[1:]))
