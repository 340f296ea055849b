"""Finding out which kernel would serve a weight."""

import torch

from thinmat._backend.runtime import record_kernels
from thinmat._ops.grouped import grouped_linear
from thinmat._ops.linear import linear
from thinmat._weights.packed import PackedWeight


def kernel_for(weight: PackedWeight, rows: int) -> str:
    """For that many rows of x. A stack gets a row for each of a token's experts."""
    x = torch.zeros(rows, weight.shape[-1], dtype=weight.dtype, device=weight.device)
    with record_kernels() as names:
        if weight.dim() == 3:  # the choice cannot depend on the routing, which the host never reads
            grouped_linear(x, weight, x.new_zeros(weight.shape[0], dtype=torch.int32))
        else:
            linear(x, weight)
    return names[-1]
