"""thinmat bench MODEL"""

import argparse
from typing import Any

import torch

from thinmat._backend.console import table, tell
from thinmat._backend.devices import describe_device
from thinmat._bench import speed
from thinmat._bench.model import build_models, measure_layers, measure_pruning
from thinmat._cli import common
from thinmat._cli.arguments import MEASURES
from thinmat._cli.flags import choose_device
from thinmat._integrations.transformers.source import Source
from thinmat._weights.formats import DTYPES, name_of


def _as_text(results: dict[str, Any]) -> str:
    parts = [f"{results['device']}, {results['compute_dtype']}, against PyTorch {torch.__version__}"]
    if "layers" in results:
        rows: list[list[object]] = [
            ["out x in", "count", "weights", "tokens", "error", "dense us", "sparse us", "x dense", "kernel"]
        ]
        for row in results["layers"]:
            what = [
                f"{row['out']} x {row['in']}",
                row["count"],
                f"{row['pattern']} {row['value_dtype']}",
                row["tokens"],
            ]
            times = [f"{row['dense_us']:.1f}", f"{row['sparse_us']:.1f}", f"{row['speedup']:.2f}"]
            rows.append(
                [
                    *what,
                    f"{row['error']:.2f}",
                    *times,
                    row["kernel"] + ("" if row["error"] <= 1 else "  WRONG"),
                ]
            )
        parts.append(table(rows, (8,)))
    if whole := [speed.speed_row(what, results[what]) for what in MEASURES[1:4] if what in results]:
        parts.append(table([["", "dense", "sparse", None], *whole], (0, 3)))
    if block := results.get("pruning"):
        parts.append(
            f"SparseGPT on one block, {block['windows']} x {block['window']} tokens: {block['seconds']:.2f} s"
        )
    verdict = "" if results["logits_error"] <= speed.MOST_LOGIT_ERROR else "  WRONG"
    parts.append(
        f"The logits are {results['logits_error']:.2%} from those of the same weights run densely.{verdict}"
    )
    return "\n\n".join(parts)


@torch.no_grad()
def run(options: argparse.Namespace) -> int:
    device = choose_device(options.device or ("cpu" if options.dtype == "fp32" else None))
    source = Source(options.model, config_only=options.random)
    dense, sparse = build_models(source, options.random, DTYPES.get(options.dtype), device)
    results: dict[str, Any] = {
        "device": describe_device(device),
        "compute_dtype": name_of(dense.dtype),
        "logits_error": speed.logits_error(sparse, dense),
    }
    for what in (what for what in MEASURES if what in (options.measure or MEASURES[:3])):
        tell(f"timing {what}")
        if what == "layers":
            results[what] = measure_layers(
                sparse, device, options.time_ms or (100 if device.type == "cuda" else 500)
            )
        elif what == "pruning":
            results[what] = measure_pruning(dense, source, device)
        else:
            results[what] = speed.measure_speed(what, dense, sparse)
    common.publish(options, _as_text(results), results)
    is_right = all(row["error"] <= 1 for row in results.get("layers", ()))
    return 0 if is_right and results["logits_error"] <= speed.MOST_LOGIT_ERROR else 1
