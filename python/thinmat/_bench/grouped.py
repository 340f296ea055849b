"""The grouped product under random routing, beside PyTorch's. A case's tokens are the model's."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import thinmat
from thinmat._backend.runtime import INT4
from thinmat._bench.case import Case, Contest
from thinmat._bench.eight_bit import FP8, looseness_of
from thinmat._bench.int4 import as_multiplied
from thinmat._reference import product_error


def prepare(active: int, experts: int, options: dict[str, Any], case: Case) -> Contest:
    chosen = torch.rand(case.tokens, experts).topk(active).indices
    counts = chosen.flatten().bincount(minlength=experts)
    offsets, busy_share = counts.cumsum(0).to(case.device, torch.int32), float((counts > 0).float().mean())
    x = case.randn(case.tokens * active, case.inputs)
    weight = thinmat.prune(case.randn(experts * case.out, case.inputs)).view(experts, case.out, -1)
    packed = thinmat.pack(weight, **options)
    values, scale = thinmat.quantize(x, FP8) if packed.quantizes_x else (x, None)
    multiply = partial(thinmat.grouped_linear, values, offsets=offsets, x_scale=scale, kernel=case.kernel)
    with thinmat.record_kernels() as kernels:
        y = multiply(packed)

    last = int(chosen.max())  # its place depends on all the other experts
    own, expert = slice(-int(counts[last]), None), packed[last]
    assert isinstance(expert, thinmat.PackedWeight)
    exact_x = x[own] if scale is None else values[own].float() * scale[own, None]
    if x.is_cuda:  # where PyTorch has a kernel only for bfloat16
        x, weight = x.bfloat16(), weight.bfloat16()
    return Contest(
        kernel=kernels[-1],
        error=product_error(y[own], exact_x, as_multiplied(expert), looseness_of(packed)),
        bytes=busy_share * packed.nbytes + values.nbytes + y.nbytes,
        multiply_adds=y.numel() * case.inputs / (4 if packed.quantizes_x and x.is_cuda else 2),
        sparse=[partial(multiply, packed.clone()) for _ in case.cold_copies(int(busy_share * packed.nbytes))],
        dense=[
            partial(F.grouped_mm, x, weight.clone().mT, offs=offsets)
            for _ in case.cold_copies(int(busy_share * weight.nbytes))
        ],
    )


FORMATS: dict[str, dict[str, Any]] = {
    "": {},
    "_fp8": {"dtype": FP8},
    "_fp8_fp8": {"dtype": FP8, "quantize_x": True},
    "_int4": {"dtype": INT4},
}
OPERATIONS = {
    f"grouped_{active}_of_{experts}{suffix}": partial(prepare, active, experts, options)
    for active, experts in ((8, 128), (8, 32), (2, 8))
    for suffix, options in FORMATS.items()
}
