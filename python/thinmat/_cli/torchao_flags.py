"""The flags of torchao's benchmark_gpu_sparsity.py, in terms of our own."""

import argparse

from thinmat._bench.output import Row
from thinmat._weights.formats import DTYPES, ROUNDINGS
from thinmat._weights.masks import BLOCK_SIZES

LAYER_FLAGS = ("--sparsity", "--sparsity-level", "--block-size", "-save")
_OUR_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float8_e4m3fn": "fp8"}


def our_dtype(name: str) -> str:
    return _OUR_DTYPES.get(name, name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the flags of torchao's benchmark")
    group.add_argument("--mode", action="append", dest="suite", help="the same as --suite")
    group.add_argument("--sparsity", choices=["semi-structured", "block-sparse"])
    group.add_argument("--sparsity-level", type=float, help="the share of empty blocks; default: 0.8")
    group.add_argument("--block-size", type=int, choices=BLOCK_SIZES, help="default: 64")
    group.add_argument("--eval-fn", choices=["linear", "mm"], help="both time the product without a bias")
    group.add_argument("-save", action="store_true", help="write SUITE_DTYPE_thinmat.csv")
    group.add_argument("--backend", help="ignored")
    group.add_argument("-contiguous", "-bsr-autotune", action="store_true", help="ignored")


def translate(options: argparse.Namespace) -> None:
    """Rewrites the options in place."""
    is_blocks = options.sparsity == "block-sparse"
    if not is_blocks and (options.block_size or options.sparsity_level not in (None, 0.5)):
        raise ValueError("--block-size and --sparsity-level need --sparsity block-sparse")
    if options.sparsity_level is not None and not 0 <= options.sparsity_level < 1:
        raise ValueError(f"--sparsity-level is {options.sparsity_level}; expected from 0 up to 1")
    if options.save and options.csv is None:
        options.csv = f"{'_'.join(options.suite) or 'default'}_{options.dtype or 'default'}_thinmat.csv"
    if DTYPES.get(options.dtype) in ROUNDINGS:
        if is_blocks or not (options.suite or options.shape):
            raise ValueError("an int4 or 8-bit --dtype needs a MODEL, or a 2:4 suite or shape")
        sides = 1 if options.dtype == "int4" else 2  # as in torchao, 8 bits are for both sides of the product
        suffix, options.dtype = f"-{options.dtype}" * sides, None
        options.suite = [name + suffix for names in options.suite for name in names.split(",")]
        options.shape = [shape + suffix for shape in options.shape]


def with_pattern(cases: list[Row], options: argparse.Namespace) -> list[Row]:
    """Under --sparsity block-sparse, the same layers with block weights."""
    if options.sparsity != "block-sparse":
        return cases
    for case in cases:
        if case["operation"] != "linear":
            raise ValueError(f"suite '{case['suite']}' is not of 2:4 layers, so it has no block-sparse form")
    empty = 0.8 if options.sparsity_level is None else options.sparsity_level
    blocks = {"operation": f"block{options.block_size or 64}_linear", "density": round(1 - empty, 6)}
    return [case | blocks for case in cases]
