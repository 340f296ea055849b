"""8-bit 2:4 layers, beside F.linear in 16 bits, dense fp8 and cuSPARSELt in the same 8 bits."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import thinmat
from thinmat._backend import _native
from thinmat._backend.private import dense_fp8_product
from thinmat._backend.runtime import run
from thinmat._bench.case import Case, Contest, trying_a_peer
from thinmat._bench.linear import cusparselt_calls
from thinmat._bench.timing import Calls
from thinmat._reference import FP8_SUM_LOOSENESS, product_error
from thinmat._weights.formats import ROUNDINGS
from thinmat._weights.kernel_form import packed_view
from thinmat._weights.quantize import quantize

FP8 = torch.float8_e4m3fn


def looseness_of(weight: thinmat.PackedWeight) -> float:
    """Only a GPU's product of two fp8 operands keeps fewer bits than fp32."""
    return FP8_SUM_LOOSENESS if weight.quantizes_x and weight.value_dtype == FP8 and weight.is_cuda else 1


def _linear_of_8_bit_x(
    x: Tensor, x_scale: Tensor, weight: thinmat.PackedWeight, kernel: str | None
) -> Tensor:
    """Only the C API takes such an x."""
    y = x.new_empty(len(x), weight.shape[0], dtype=weight.dtype)
    packed = packed_view(weight._data, weight._descriptor)
    run(_native.linear, x.device, x, packed, y, None, 0, x_scale, kernel=kernel)
    return y


def _dense_fp8_calls(case: Case, x: Tensor, weight: Tensor) -> Calls:
    """Its x is fp8 already, and its sums stay in the tensor cores, as ours do."""
    one = torch.ones((), device=case.device)
    multiply = partial(dense_fp8_product, scale_a=one, scale_b=one, out_dtype=case.dtype, use_fast_accum=True)
    x, weight = x.to(FP8), weight.to(FP8)
    multiply(x, weight.t())
    return [partial(multiply, x, weight.clone().t()) for _ in case.cold_copies(weight.nbytes)]


def prepare(dtype: torch.dtype, quantize_x: bool, is_x_ready: bool, case: Case) -> Contest:
    x, weight = case.randn(case.tokens, case.inputs), thinmat.prune(case.randn(case.out, case.inputs))
    (values, scale), (x_values, x_scale) = quantize(weight, dtype), quantize(x, dtype)

    def pack() -> thinmat.PackedWeight:
        return thinmat.pack(values, scale=scale, quantize_x=quantize_x, x_dtype=case.dtype)

    multiply: Callable[..., Tensor] = partial(thinmat.linear, x, kernel=case.kernel)
    if is_x_ready:
        multiply = partial(_linear_of_8_bit_x, x_values, x_scale, kernel=case.kernel)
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
        dense=[partial(F.linear, x, weight.clone()) for _ in case.cold_copies(weight.nbytes)],
    )
    if case.with_peers and on_gpu:
        with trying_a_peer("Dense fp8"):
            contest.dense_fp8 = _dense_fp8_calls(case, x, weight)
        if quantize_x:  # cuSPARSELt is spared the scales, and the rounding of x
            with trying_a_peer("cuSPARSELt"):
                contest.peers = cusparselt_calls(x_values, values, len(contest.sparse), case.dtype)
    return contest


OPERATIONS = {
    f"linear_{name}{suffix}": partial(prepare, dtype, quantize_x, is_x_ready)
    for dtype, name in ((each.dtype, each.name) for each in ROUNDINGS.values())
    for suffix, quantize_x, is_x_ready in (
        ("", False, False),
        ("_dynamic", True, False),
        (f"_{name}", True, True),
    )
}
