"""The suite that times a whole model of Llama-3-8B's shape, with random weights."""

from pathlib import Path

import torch

from thinmat._bench.output import Row
from thinmat._weights.formats import DTYPES

SUITE = "whole-model"
CONFIG = Path(__file__).with_name("llama3_8b_shape.json")

# (what is timed, the type that the weights are rounded to, whether x is rounded too)
OPERATIONS = {
    "model_decode": ("decode", None, False),
    "model_decode_fp8": ("decode", "fp8", False),
    "model_decode_int4": ("decode", "int4", False),
    "model_generate": ("generate", None, False),
    "model_prefill": ("prefill", None, False),
    "model_prefill_fp8_dynamic": ("prefill", "fp8", True),
}
CASES = [{"suite": SUITE, "operation": name} for name in OPERATIONS]


@torch.no_grad()
def run_case(case: Row, device: torch.device) -> Row:
    # These need transformers, which the other suites do without.
    from thinmat._bench import speed
    from thinmat._bench.dense_fusion import fused_like
    from thinmat._bench.model import build_models
    from thinmat._integrations.source import Source

    what, rounding, quantize_x = OPERATIONS[case["operation"]]
    source = Source(str(CONFIG), config_only=True)
    source.dtype = DTYPES[case["dtype"]]
    dense, sparse = build_models(source, True, DTYPES.get(rounding or ""), device, quantize_x)
    error = speed.output_error(sparse, dense, speed.prompt_of(dense)) / speed.most_logit_error(sparse)
    torch.compiler.reset()  # or earlier cases would use up a block's allowance of compilations
    with fused_like(dense, sparse):
        timed = speed.measure_speed(what, dense, sparse, compiles_prefill=True)
    return {
        "kernel": timed["how"],
        "error": error,
        **{f"{side}_us": 1e3 * timed[f"{side}_ms"] for side in ("sparse", "dense")},
        **{key: timed[key] for key in ("sparse_spread", "dense_spread", "speedup")},
    }
