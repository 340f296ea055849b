"""thinmat bench MODEL"""

import argparse
from pathlib import Path
from typing import Any

import torch

from thinmat._backend.console import table, tell
from thinmat._backend.devices import describe_device
from thinmat._bench import speed
from thinmat._bench.dense_fusion import fused_like
from thinmat._bench.model import build_models, measure_layers, measure_pruning
from thinmat._cli import common
from thinmat._cli.arguments import MEASURES
from thinmat._cli.flags import choose_device
from thinmat._compress.examples import example_batch
from thinmat._integrations.source import Source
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
    if whole := [
        speed.speed_row(what, results[what]) for what in ("forward", *MEASURES[1:4]) if what in results
    ]:
        parts.append(table([["", "dense", "sparse", None], *whole], (0, 3)))
    if block := results.get("pruning"):
        parts.append(
            f"SparseGPT on one block, {block['windows']} x {block['window']} tokens: {block['seconds']:.2f} s"
        )
    if (error := results["logits_error"]) is None:
        parts.append("The whole model was not run, as its arguments cannot be guessed: use thinmat.compare.")
    else:
        verdict = "" if error <= results["most_logits_error"] else "  WRONG"
        parts.append(f"The results are {error:.2%} from those of the same weights run densely.{verdict}")
    return "\n\n".join(parts)


@torch.no_grad()
def run(options: argparse.Namespace) -> int:
    device = choose_device(options.device or ("cpu" if options.dtype == "fp32" else None))
    if Path(options.model).is_file() and not options.random:
        raise ValueError(f"'{options.model}' is a file; give a model's folder, or a config with --random")
    source = Source(options.model, config_only=options.random)
    if not source.is_causal and (unfit := set(options.measure) & set(MEASURES[2:])):
        raise ValueError(f"--measure {unfit.pop()} is for causal language models, and this is another kind")
    dense, sparse = build_models(
        source, options.random, DTYPES.get(options.dtype), device, options.quantize_x, options.group_size
    )
    batch = speed.prompt_of(dense) if source.is_causal else example_batch(dense)
    results: dict[str, Any] = {
        "device": describe_device(device),
        "compute_dtype": name_of(dense.dtype),
        "logits_error": None if batch is None else speed.output_error(sparse, dense, batch),
        "most_logits_error": speed.most_logit_error(sparse),
    }
    measures = [what for what in MEASURES if what in (options.measure or MEASURES[:3])]
    if not source.is_causal:
        others = {"layers": "layers"} | ({} if batch is None else {"prefill": "forward"})
        measures = [others[what] for what in measures if what in others]
    for what in measures:
        tell(f"timing {what}")
        if what == "layers":
            results[what] = measure_layers(
                sparse, device, options.time_ms or (100 if device.type == "cuda" else 500)
            )
        elif what == "pruning":
            results[what] = measure_pruning(dense, source, device)
        else:
            with fused_like(dense, sparse):
                results[what] = speed.measure_speed(what, dense, sparse, batch, compiles_prefill=True)
    common.publish(options, _as_text(results), results)
    is_right = all(row["error"] <= 1 for row in results.get("layers", ()))
    return 0 if is_right and (results["logits_error"] or 0) <= results["most_logits_error"] else 1
