"""The products in PyTorch's own operations, for many tokens and for gradients. None waits for a GPU."""

import math
import struct

import torch
import torch.nn.functional as F
from torch import Tensor

from thinmat._ops.activations import activate


def _rounded_down(threshold: float, dtype: torch.dtype) -> float:
    """Kernels compare with the fp32 threshold. PyTorch would round it to the nearest of the tensor's type."""
    numbers = torch.finfo(dtype)
    single: float = struct.unpack("f", struct.pack("f", min(threshold, numbers.max)))[0]
    spacing = numbers.eps * 2.0 ** (math.frexp(max(single, numbers.tiny))[1] - 1)
    return math.floor(single / spacing) * spacing


def is_dropped(values: Tensor, threshold: float) -> Tensor:
    return values.abs() <= _rounded_down(threshold, values.dtype)


class _Selection:
    """Indices and a count, treated as the GPU kernels treat them: what is out of range gives NaN."""

    def __init__(self, idx: Tensor, count: Tensor | None, neurons: int) -> None:
        self.rows = idx.clamp(0, neurons - 1)
        self.bad, self.unused = self.rows != idx, None
        if count is not None:
            count = count.reshape(())
            self.unused = torch.arange(idx.shape[0], device=idx.device) >= count
            self.bad = self.bad & ~self.unused | (count < 0) | (count > idx.shape[0])

    def take(self, tensor: Tensor) -> Tensor:
        taken = tensor.index_select(0, self.rows)
        if self.unused is None:
            return taken
        return taken.masked_fill(self.unused if tensor.dim() == 1 else self.unused[:, None], 0)

    def settle(self, values: Tensor) -> Tensor:
        if self.unused is not None:
            values = values.masked_fill(self.unused, 0)
        return values.masked_fill(self.bad, math.nan)


def dense_product(
    name: str,
    x: Tensor,
    gate: Tensor | None,
    up: Tensor | None,
    down: Tensor | None,
    idx: Tensor | None,
    count: Tensor | None,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    threshold: float,
    activation: str | None,
) -> Tensor:
    weight = up if down is None else down
    assert weight is not None
    selection = None if idx is None else _Selection(idx, count, weight.shape[0])

    def project(rows: Tensor, bias: Tensor | None) -> Tensor:
        if selection is None:
            return F.linear(x, rows, bias)
        return F.linear(x, selection.take(rows), None if bias is None else selection.take(bias))

    active = x
    if up is not None:
        active = activate(project(up, up_bias) if gate is None else project(gate, gate_bias), activation)
    hidden = active if gate is None or up is None else active * project(up, up_bias)
    hidden = (
        hidden.masked_fill(is_dropped(active, threshold), 0)
        if selection is None
        else selection.settle(hidden)
    )
    if down is None:
        return hidden
    if name != "threshold_linear":
        down = (down if selection is None else selection.take(down)).t()
    y = F.linear(hidden, down, down_bias)
    return activate(y, activation) if up is None else y
