"""Differentiable products with a dense matrix that holds the zeros of a pattern."""

from typing import Any

import torch
import torch.nn.functional as F

from thinmat._backend.autocast import without_autocast
from thinmat._backend.runtime import is_plain_call, note_kernel
from thinmat._ops.linear import linear
from thinmat._ops.transposable import as_matrix, product, prune_operand
from thinmat._weights.formats import TWO_FOUR
from thinmat._weights.packed import pack

# A weight changes at every step, so it is packed at every call. The sparse kernels win that time back from
# this many tokens and multiply-adds, in these types.
LEAST_TO_PACK = {"cpu": (1024, 2**30, (torch.float32,)), "cuda": (4096, 2**36, TWO_FOUR.gpu_dtypes)}


def packing_pays(x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype, pattern: str) -> bool:
    tokens, work, dtypes = LEAST_TO_PACK["cuda" if weight.is_cuda else "cpu"]
    rows, columns = weight.shape
    is_large = x.numel() >= tokens * columns and x.numel() * rows >= work
    return is_large and dtype in dtypes and _can_pack(weight, pattern)


def _can_pack(matrix: torch.Tensor, pattern: str) -> bool:
    """Packing blocks waits to count them. A compiled graph cannot, and a GPU loses more than it gains."""
    if torch.compiler.is_compiling() or matrix.is_cuda:
        return pattern == "2:4" and not matrix.is_meta
    return matrix.is_cpu and is_plain_call(matrix.detach())


def dense_product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    note_kernel("dense")
    return F.linear(x, weight, bias)


def packed_product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, pattern: str
) -> torch.Tensor:
    """F.linear, with the forward pass on the sparse kernels. The operands have one type."""
    y: torch.Tensor = _PackedProduct.apply(x, weight, bias, pattern)
    return y


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, pattern: str
    ) -> torch.Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        with without_autocast(x):
            if pattern == "2:4":
                return product(x, prune_operand(weight, x.dtype, with_transpose=False, by_rows=True), bias)
            return linear(x, pack(weight, pattern), bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, as_matrix(grad)
        with without_autocast(grad):  # the transpose of a 2:4 matrix is not 2:4
            grad_x = dense_product(grad, weight.t(), None) if wanted[0] else None
            grad_weight = dense_product(rows.t(), as_matrix(x).t(), None) if wanted[1] else None
        return grad_x, grad_weight, rows.sum(0) if wanted[2] else None, None
