"""thinmat bench MODEL"""

import argparse
import contextlib
import copy
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from thinmat._backend.runtime import record_kernels
from thinmat._bench import program, speed
from thinmat._bench.case import cold_copies, product_error
from thinmat._bench.eight_bit import looseness_of
from thinmat._bench.timing import side_by_side
from thinmat._cli import common
from thinmat._cli.arguments import MEASURES
from thinmat._cli.convert import pack_as
from thinmat._cli.flags import DTYPES, choose_device, name_of
from thinmat._cli.prune import calibration_batches
from thinmat._compress.prune.calibration import Layers, Outcome, weight_of
from thinmat._compress.prune.model import Journal, Pruning, prune_model
from thinmat._compress.prune.pattern import parse_pattern
from thinmat._compress.prune.solver import Recipe
from thinmat._compress.text import choose_sizes
from thinmat._integrations.transformers.quantizer import packed_layers
from thinmat._integrations.transformers.source import Source
from thinmat._integrations.transformers.writing import unpack_model
from thinmat._models.sparsify import sparsify
from thinmat._nn.sparse import SparseLinear
from thinmat._ops.linear import linear
from thinmat._weights.packed import PackedWeight
from thinmat._weights.quantize import quantize


def build_models(
    source: Source, is_random: bool, dtype_name: str | None, device: torch.device
) -> tuple[Any, Any]:
    """The dense model and the packed one. They hold the same weights, so each checks the other."""
    dtype = common.working_dtype(source.dtype, device)
    is_eight_bit = dtype_name in ("fp8", "int8")
    dtype = DTYPES[dtype_name] if dtype_name and not is_eight_bit else dtype
    if device.type == "cuda" and dtype == torch.float32:
        raise ValueError("a GPU has no 2:4 kernel for fp32; use --dtype fp16 or bf16, or --device cpu")
    torch.manual_seed(0)
    sparse = source.random_model(dtype, device) if is_random else source.load(dtype).to(device)
    if is_random or not any(layer.pattern for layer in sparsify(sparse).layers):
        if not is_random:
            common.tell("this model is dense, so a copy is pruned to 2:4 by magnitude for timing")
        prune_model(sparse)
    pack_as(sparse, DTYPES[dtype_name] if dtype_name else None)
    shared = {id(layer.weight): layer.weight for layer in packed_layers(sparse).values()}
    dense = copy.deepcopy(sparse, shared)
    unpack_model(dense)
    return dense, sparse


def _error_of(y: torch.Tensor, x: torch.Tensor, packed: PackedWeight) -> float:
    weight = packed.to(torch.float32)  # so that 8-bit values times their scales are not rounded again
    assert isinstance(weight, PackedWeight)
    if not packed.quantizes_x:
        return product_error(y, x, weight.unpack())
    values, scale = quantize(x, packed.value_dtype)
    return product_error(y, values.float() * scale[:, None], weight.unpack(), looseness_of(packed))


def _time_layer(layer: SparseLinear, cache_bytes: int, milliseconds: float) -> list[dict[str, Any]]:
    packed, weight = layer.weight, layer.weight.unpack()
    packed_copies: list[Any] = [packed.clone() for _ in cold_copies(packed.nbytes, cache_bytes)]
    dense_copies = [weight.clone() for _ in cold_copies(weight.nbytes, cache_bytes)]
    rows = []
    for tokens in (1, speed.PREFILL_TOKENS[weight.device.type]):
        x = torch.randn(tokens, layer.in_features, dtype=weight.dtype, device=weight.device)
        with record_kernels() as kernels:
            y = linear(x, packed)
        calls = {
            "sparse": [partial(linear, x, each) for each in packed_copies],
            "dense": [partial(F.linear, x, each) for each in dense_copies],
        }
        times = side_by_side(calls, weight.device, milliseconds)
        rows.append(
            {
                "tokens": tokens,
                "kernel": kernels[-1],
                "error": _error_of(y, x, packed),
                "sparse_us": times["sparse"].us,
                "dense_us": times["dense"].us,
                "speedup": times["dense"].us / times["sparse"].us,
            }
        )
    return rows


def measure_layers(sparse: Any, device: torch.device, milliseconds: float) -> list[dict[str, Any]]:
    kinds = defaultdict(list)
    for layer in packed_layers(sparse).values():
        kinds[(*layer.weight.shape, layer.weight.pattern, name_of(layer.weight.value_dtype))].append(layer)
    cache_bytes = program.listing([f"--device={device}", "--shape=64x64x1"])["cache_bytes"]
    return [
        dict(zip(("out", "in", "pattern", "value_dtype"), kind, strict=True)) | {"count": len(layers)} | row
        for kind, layers in kinds.items()
        for row in _time_layer(layers[0], cache_bytes, milliseconds)
    ]


class _Stopwatch(Journal):
    """Times the second block, since the first also starts the libraries."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.marks = device, [time.perf_counter()]

    def record(self, index: int, layers: Layers, outcomes: Mapping[str, Outcome]) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())
        if index == 1:
            raise StopIteration


def measure_pruning(model: Any, source: Source, device: torch.device) -> dict[str, Any]:
    """This spoils the model's weights."""
    sizes = choose_sizes(source, device, None, None, None)
    pruning = Pruning(model, Recipe(parse_pattern("2:4"), "sparsegpt"), (), 0.0)
    for layers in pruning.layers_by_block[:2]:
        for layer in layers.values():
            weight_of(layer).normal_(std=0.02)  # zeros would save the sweep some work
    batches = calibration_batches(torch.randint(source.vocabulary, (sizes.samples, sizes.window)), device)
    stopwatch = _Stopwatch(device)
    with contextlib.suppress(StopIteration):
        pruning.run(batches, device, None, stopwatch)
    return {
        "windows": sizes.samples,
        "window": sizes.window,
        "seconds": stopwatch.marks[-1] - stopwatch.marks[-2],
    }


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
        parts.append(common.table(rows, (8,)))
    if whole := [speed.speed_row(what, results[what]) for what in MEASURES[1:4] if what in results]:
        parts.append(common.table([["", "dense", "sparse", None], *whole], (0, 3)))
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
    dense, sparse = build_models(source, options.random, options.dtype, device)
    results: dict[str, Any] = {
        "device": common.describe(device),
        "compute_dtype": name_of(dense.dtype),
        "logits_error": speed.logits_error(sparse, dense),
    }
    for what in (what for what in MEASURES if what in (options.measure or MEASURES[:3])):
        common.tell(f"timing {what}")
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
