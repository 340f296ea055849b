"""The suite that times a whole model of Llama-3-8B's shape, with random weights."""

import gc
from pathlib import Path
from typing import Any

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
def models_for(case: Row, device: torch.device) -> tuple[Any, Any]:
    """The dense model and the packed one."""
    # These need transformers, which the other suites do without.
    from thinmat._bench.model import build_models
    from thinmat._integrations.source import Source

    _, rounding, quantize_x = OPERATIONS[case["operation"]]
    source = Source(str(CONFIG), config_only=True)
    source.dtype = DTYPES[case["dtype"]]
    return build_models(source, True, DTYPES.get(rounding or ""), device, quantize_x)


@torch.no_grad()
def measure(case: Row, dense: Any, sparse: Any) -> Row:
    from thinmat._bench import speed
    from thinmat._bench.dense_fusion import fused_like

    error = speed.output_error(sparse, dense, speed.prompt_of(dense)) / speed.most_logit_error(sparse)
    with fused_like(dense, sparse):
        timed = speed.measure_speed(OPERATIONS[case["operation"]][0], dense, sparse, compiles_prefill=True)
    return {
        "kernel": timed["how"],
        "error": error,
        **{f"{side}_us": 1e3 * timed[f"{side}_ms"] for side in ("sparse", "dense")},
        **{key: timed[key] for key in ("sparse_spread", "dense_spread", "speedup")},
    }


def run_case(case: Row, device: torch.device) -> Row:
    torch.compiler.reset()  # or the shapes of earlier cases would make the compiler leave this one's open
    gc.collect()  # the last case's models, which hold cycles
    return measure(case, *models_for(case, device))
