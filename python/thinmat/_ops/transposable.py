"""Pruning in 4x4 tiles at run time, and the differentiable product with a matrix that was pruned so."""

import functools
from typing import Any, NamedTuple

import torch

from thinmat._backend import _native
from thinmat._backend.autocast import autocast_dtype, cast, without_autocast
from thinmat._backend.private import constant_when_compiled
from thinmat._backend.runtime import DTYPE_CODES, define_operation, is_plain_call, note_kernel, run
from thinmat._ops.linear import _linear
from thinmat._weights.formats import TWO_FOUR, Descriptor

# Every kernel form is made of whole pieces of a square of this side. Counting squares gives enough bytes
# for any shape, including one that torch.compile knows only as a symbol.
_SQUARE = 64

_BLANK = Descriptor(TWO_FOUR.code, 0, 0, 0)


class Operand(NamedTuple):
    """The sparse side of a product. Its gradient goes to `source`, unmasked."""

    source: torch.Tensor
    data: torch.Tensor
    transposed: torch.Tensor | None  # without it, the other side's gradient needs a dense product
    descriptor: Descriptor

    def turned(self) -> "Operand":
        assert self.transposed is not None
        return Operand(self.source.t(), self.transposed, self.data, _turned(self.descriptor))


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The type in which F.linear would use the tensor."""
    return autocast_dtype(tensor) or tensor.dtype


def prune_operand(
    matrix: torch.Tensor, dtype: torch.dtype, with_transpose: bool, by_rows: bool = False
) -> Operand:
    """Rounds a matrix to `dtype`, prunes it and packs it, all in one pass that never waits for the GPU.

    `by_rows` keeps two of each four along rows, and so has no transpose.
    """
    if matrix.is_cuda and dtype == torch.float32:
        raise TypeError(
            "a GPU has no fp32 2:4 kernels; run the forward pass under "
            "torch.autocast('cuda', dtype=torch.bfloat16), or convert the model with .bfloat16() or .half()"
        )
    if matrix.dtype != torch.float32:
        matrix = cast(matrix, dtype)
    values = matrix.detach()
    operation = _prune_and_pack if is_plain_call(values) else torch.ops.thinmat.prune_and_pack.default
    data, transposed = operation(values, dtype, with_transpose, by_rows)
    descriptor = TWO_FOUR.describe(dtype, *matrix.shape, form=_form_on(matrix.device, dtype))
    return Operand(matrix, data, transposed if with_transpose else None, descriptor)


def add_pruned(gradient: torch.Tensor, matrix: torch.Tensor, dtype: torch.dtype, strength: float) -> None:
    """Adds `strength` times each value that `prune_operand` drops."""
    plain = is_plain_call(gradient, matrix)
    (_decay_pruned if plain else torch.ops.thinmat.decay_pruned_.default)(
        gradient, matrix, dtype if matrix.dtype == torch.float32 else matrix.dtype, strength
    )


def product(dense: torch.Tensor, sparse: Operand, bias: torch.Tensor | None = None) -> torch.Tensor:
    """dense @ sparse.T + bias."""
    if not torch.is_grad_enabled():
        return _multiply(dense, sparse.data, bias, sparse.descriptor)
    y: torch.Tensor = _Product.apply(dense, bias, *sparse)
    return y


def _turned(descriptor: Descriptor) -> Descriptor:
    return descriptor._replace(rows=descriptor.columns, columns=descriptor.rows)


def _multiply(
    x: torch.Tensor, data: torch.Tensor, bias: torch.Tensor | None, descriptor: Descriptor
) -> torch.Tensor:
    if is_plain_call(x, bias):
        return _linear(x, data, bias, descriptor, None, None)
    y: torch.Tensor = torch.ops.thinmat.linear.default(x, data, bias, [*descriptor], None, None)
    return y


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """Folds all leading axes into one, even if there are none or the last is empty."""
    rank = tensor.dim()
    return tensor if rank == 2 else tensor.unsqueeze(0) if rank == 1 else tensor.flatten(0, -2)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        dense: torch.Tensor,
        bias: torch.Tensor | None,
        source: torch.Tensor,
        data: torch.Tensor,
        transposed: torch.Tensor | None,
        descriptor: Descriptor,
    ) -> torch.Tensor:
        ctx.descriptor, ctx.source_dtype = descriptor, source.dtype
        ctx.save_for_backward(
            dense if source.requires_grad else None,
            data if transposed is None and dense.requires_grad else None,
            transposed,
        )
        return _multiply(dense, data, bias, descriptor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise NotImplementedError("2:4 training has no second derivatives, so create_graph must be False")
        dense, data, transposed = ctx.saved_tensors
        grad_dense = grad_bias = grad_source = None
        with without_autocast(grad):
            if ctx.needs_input_grad[0] and transposed is not None:
                grad_dense = _multiply(grad, transposed, None, _turned(ctx.descriptor))
            elif ctx.needs_input_grad[0]:
                grad_dense = _dense_product(
                    grad, torch.ops.thinmat.unpack(data, [*ctx.descriptor]), grad.dtype
                )
            rows = as_matrix(grad)
            if ctx.needs_input_grad[1]:
                grad_bias = rows.sum(0)
            if ctx.needs_input_grad[2]:
                grad_source = _dense_product(rows.t(), as_matrix(dense), ctx.source_dtype)
        return grad_dense, grad_bias, grad_source, None, None, None


def _dense_product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    note_kernel("dense")
    if a.is_cuda and a.dtype != dtype:  # cuBLAS can keep its fp32 sums, which saves a pass
        return torch.mm(a, b, out_dtype=dtype)
    return cast(a @ b, dtype)


@functools.cache
def _square_on(device: torch.device, dtype: torch.dtype) -> tuple[int, int]:
    """The bytes that a square takes, and the device's form."""
    device = torch.device("cpu") if device.type == "meta" else device
    size, form = run(_native.size_square, device, _SQUARE, DTYPE_CODES[dtype])
    return size, form


@constant_when_compiled
def _form_on(device: torch.device, dtype: torch.dtype) -> int:
    return _square_on(device, dtype)[1]


def _allocate(
    matrix: torch.Tensor, dtype: torch.dtype, with_transpose: bool, by_rows: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    size: Any = _square_on(matrix.device, dtype)[0]
    for length in matrix.shape:
        size *= torch.sym_max((length + _SQUARE - 1) // _SQUARE, 1)
    data = matrix.new_empty(size, dtype=torch.uint8)
    return data, data.new_empty(size if with_transpose else 0)


def _prune_and_pack(
    matrix: torch.Tensor, dtype: torch.dtype, with_transpose: bool, by_rows: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    data, transposed = _allocate(matrix, dtype, with_transpose)
    destinations = (data, _BLANK), (transposed, _BLANK) if with_transpose else None
    run(_native.prune_and_pack, matrix.device, matrix, DTYPE_CODES[dtype], *destinations, by_rows)
    return data, transposed


def _decay_pruned(gradient: torch.Tensor, matrix: torch.Tensor, dtype: torch.dtype, strength: float) -> None:
    run(_native.decay_pruned, matrix.device, matrix, DTYPE_CODES[dtype], strength, gradient)


define_operation(
    "prune_and_pack(Tensor matrix, ScalarType dtype, bool with_transpose, bool by_rows) -> (Tensor, Tensor)",
    _prune_and_pack,
    _allocate,
)
define_operation(
    "decay_pruned_(Tensor(a!) gradient, Tensor matrix, ScalarType dtype, float strength) -> ()",
    _decay_pruned,
    lambda *_: None,
)
