"""A dense weight with 2:4 inputs, beside F.linear and dense fp8. Our times include the pass that prunes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

import thinmat
from thinmat._bench.case import Case, Contest, trying_a_peer
from thinmat._bench.eight_bit import FP8, dense_fp8_calls
from thinmat._reference import FP8_SUM_LOOSENESS, product_error, pruned_by_token


def prepare(case: Case, is_fp8: bool = False, is_fast: bool = False) -> Contest:
    x, weight = case.randn(case.tokens, case.inputs), case.randn(case.out, case.inputs)
    values, exact_x, exact_weight = weight, pruned_by_token(x), weight
    settings: dict[str, Any] = {"kernel": case.kernel}
    if is_fp8:
        (values, scale), (x_values, x_scale) = thinmat.quantize(weight, FP8), thinmat.quantize(exact_x, FP8)
        exact_x, exact_weight = x_values.float() * x_scale[:, None], values.float().mul_(scale[:, None])
        settings |= {"weight_scale": scale, "fast_accumulation": is_fast}
    multiply: Callable[..., Tensor] = partial(thinmat.sparse_input_linear, x, **settings)
    is_narrow = is_fp8 and x.is_cuda
    with thinmat.record_kernels() as kernels:
        y = multiply(values)
    contest = Contest(
        kernel=kernels[-1],
        error=product_error(y, exact_x, exact_weight, FP8_SUM_LOOSENESS if is_narrow else 1),
        bytes=values.nbytes + x.nbytes + y.nbytes,
        multiply_adds=case.tokens * weight.numel() / (4 if is_narrow else 2),
        sparse=[partial(multiply, values.clone()) for _ in case.cold_copies(values.nbytes)],
        dense=case.dense_linear(x, weight),
    )
    if case.with_peers and is_narrow:
        with trying_a_peer("Dense fp8"):
            contest.dense_fp8 = dense_fp8_calls(case, x, weight, rounds_x=False)
    return contest


OPERATIONS: dict[str, Callable[[Case], Contest]] = {
    "inputs": prepare,
    "inputs_fp8": partial(prepare, is_fp8=True, is_fast=True),
    "inputs_fp8_promoted": partial(prepare, is_fp8=True),
}
