"""A whole model's layers and its pruning, timed. speed.py times the model itself."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from thinmat._backend.console import tell
from thinmat._backend.runtime import FLOAT_DTYPES, record_kernels
from thinmat._bench import program, speed
from thinmat._bench.case import cold_copies
from thinmat._bench.eight_bit import looseness_of
from thinmat._bench.int4 import as_multiplied
from thinmat._bench.timing import now, side_by_side
from thinmat._compress.prune.journal import Journal
from thinmat._compress.prune.model import Pruning, prune_model
from thinmat._compress.prune.outcome import weight_of
from thinmat._compress.prune.pattern import parse_pattern
from thinmat._compress.prune.solver import Recipe
from thinmat._compress.replay import Enough, find_blocks
from thinmat._compress.text import calibration_batches, choose_sizes
from thinmat._integrations.source import Source
from thinmat._models.densify import densify
from thinmat._models.sparsify import pack_as, sparsify
from thinmat._models.survey import packed_layers
from thinmat._nn.kinds import is_linear
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.stacks import stacks_in
from thinmat._ops.linear import linear
from thinmat._reference import product_error
from thinmat._weights.formats import EIGHT_BIT, name_of
from thinmat._weights.packed import PackedWeight
from thinmat._weights.quantize import quantize


def build_models(
    source: Source,
    is_random: bool,
    asked: torch.dtype | None,
    device: torch.device,
    quantize_x: bool = False,
    group_size: int | None = None,
) -> tuple[Any, Any]:
    """The dense model and the packed one. They hold the same weights, so each checks the other."""
    if quantize_x and asked not in EIGHT_BIT:
        raise ValueError("--quantize-x needs --dtype fp8 or int8")
    dtype = asked if asked in FLOAT_DTYPES else source.working_dtype(device)
    if device.type == "cuda" and dtype == torch.float32:
        raise ValueError("a GPU has no 2:4 kernel for fp32; use --dtype fp16 or bf16, or --device cpu")
    torch.manual_seed(0)
    sparse = source.random_model(dtype, device) if is_random else source.load(dtype).to(device)
    if is_random or not any(layer.pattern for layer in sparsify(sparse).layers):
        if not is_random:
            tell("this model is dense, so a copy is pruned to 2:4 by magnitude for timing")
        prune_model(sparse, method="magnitude")
    pack_as(sparse, asked, quantize_x, group_size)
    shared = {id(layer.weight): layer.weight for layer in packed_layers(sparse).values()}
    dense = copy.deepcopy(sparse, shared)
    densify(dense)
    return dense.requires_grad_(False), sparse


def _error_of(y: torch.Tensor, x: torch.Tensor, packed: PackedWeight) -> float:
    weight = as_multiplied(packed)
    if not packed.quantizes_x:
        return product_error(y, x, weight)
    values, scale = quantize(x, packed.value_dtype)
    return product_error(y, values.float() * scale[:, None], weight, looseness_of(packed))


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
    for layer in (each for each in packed_layers(sparse).values() if isinstance(each, SparseLinear)):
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
        self.device, self.marks = device, [now(device)]

    def track(self, indices: range) -> Iterator[int]:
        for index in indices[:2]:
            yield index
            self.marks.append(now(self.device))
        raise Enough


def measure_pruning(model: Any, source: Source, device: torch.device) -> dict[str, Any]:
    """This spoils the model's weights."""
    sizes = choose_sizes(source, device, None, None, None)
    pruning = Pruning(model, Recipe(parse_pattern("2:4"), "sparsegpt"), (), 0.0)
    for block in list(find_blocks(model.get_decoder()).values())[:2]:
        for layer in (*filter(is_linear, block.modules()), *stacks_in(block).values()):
            weight_of(layer).normal_(std=0.02)  # zeros would save the sweep some work
    batches = calibration_batches(torch.randint(source.vocabulary, (sizes.samples, sizes.window)), device)
    stopwatch = _Stopwatch(device)
    with contextlib.suppress(Enough):
        pruning.run(batches, device, None, stopwatch)
    return {
        "windows": sizes.samples,
        "window": sizes.window,
        "seconds": stopwatch.marks[-1] - stopwatch.marks[-2],
    }
