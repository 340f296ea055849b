"""8-bit 2:4 layers, beside F.linear in 16 bits, dense fp8 and cuSPARSELt in the same 8 bits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import thinmat
from thinmat._backend.private import dense_fp8_product
from thinmat._bench.case import Case, Contest, trying_a_peer
from thinmat._bench.linear import cusparselt_calls
from thinmat._bench.timing import Calls
from thinmat._reference import FP8_SUM_LOOSENESS, product_error
from thinmat._weights.formats import EIGHT_BIT, ROUNDINGS
from thinmat._weights.quantize import quantize

FP8 = torch.float8_e4m3fn


def looseness_of(weight: thinmat.PackedWeight) -> float:
    """Only a GPU's product of two fp8 operands keeps fewer bits than fp32."""
    return FP8_SUM_LOOSENESS if weight.quantizes_x and weight.value_dtype == FP8 and weight.is_cuda else 1


def dense_fp8_calls(case: Case, x: Tensor, weight: Tensor, rounds_x: bool) -> Calls:
    """It has a scale for each operand, and its sums stay in the tensor cores, as ours do."""
    one = torch.ones((), device=case.device)
    multiply = partial(dense_fp8_product, scale_a=one, scale_b=one, out_dtype=case.dtype, use_fast_accum=True)
    ready, weight = x.to(FP8), weight.to(FP8)
    multiply(ready, weight.t())
    calls = [partial(multiply, ready, weight.clone().t()) for _ in case.cold_copies(weight.nbytes)]
    return _after_rounding(x, FP8, calls) if rounds_x else calls


def _after_rounding(x: Tensor, dtype: torch.dtype, calls: Calls) -> Calls:
    """Where our call rounds x, a rival's runs the same kernel first."""

    def round_and(call: Callable[[], object]) -> None:
        quantize(x, dtype)
        call()

    return [partial(round_and, call) for call in calls]


def prepare(dtype: torch.dtype, quantize_x: bool, is_x_ready: bool, case: Case) -> Contest:
    x, weight = case.randn(case.tokens, case.inputs), thinmat.prune(case.randn(case.out, case.inputs))
    (values, scale), (x_values, x_scale) = quantize(weight, dtype), quantize(x, dtype)

    def pack() -> thinmat.PackedWeight:
        return thinmat.pack(values, scale=scale, quantize_x=quantize_x, x_dtype=case.dtype)

    multiply: Callable[..., Tensor] = partial(thinmat.linear, x, kernel=case.kernel)
    if is_x_ready:
        multiply = partial(thinmat.linear, x_values, x_scale=x_scale, kernel=case.kernel)
    packed, on_gpu = pack(), case.device.type == "cuda"
    with thinmat.record_kernels() as kernels:
        y = multiply(packed)
    contest = Contest(
        kernel=kernels[-1],
        error=product_error(
            y,
            x_values.float() * x_scale[:, None] if quantize_x else x,
            values.float().mul_(scale[:, None]),
            looseness_of(packed),
        ),
        bytes=packed.nbytes + (x_values if is_x_ready else x).nbytes + y.nbytes,
        multiply_adds=case.tokens * weight.numel() / (4 if quantize_x and on_gpu else 2),
        sparse=[partial(multiply, pack()) for _ in case.cold_copies(packed.nbytes)],
        dense=case.dense_linear(x, weight),
    )
    if case.with_peers and on_gpu:
        rounds_x = quantize_x and not is_x_ready
        with trying_a_peer("Dense fp8"):
            contest.dense_fp8 = dense_fp8_calls(case, x, weight, rounds_x)
        if quantize_x:  # cuSPARSELt is spared the scales
            with trying_a_peer("cuSPARSELt"):
                peers = cusparselt_calls(x_values, values, len(contest.sparse), case.dtype)
                contest.peers = {
                    name: _after_rounding(x, dtype, calls) if rounds_x else calls
                    for name, calls in peers.items()
                }
    return contest


OPERATIONS = {
    f"linear_{name}{suffix}": partial(prepare, dtype, quantize_x, is_x_ready)
    for dtype, name in ((each, ROUNDINGS[each].name) for each in EIGHT_BIT)
    for suffix, quantize_x, is_x_ready in (
        ("", False, False),
        ("_dynamic", True, False),
        (f"_{name}", True, True),
    )
}
