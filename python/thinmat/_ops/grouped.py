"""The grouped product: each expert of a stack multiplies its own run of rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.autocast import autocast_dtype, cast, without_autocast
from thinmat._backend.calls import is_exporting
from thinmat._backend.runtime import DTYPE_CODES, define_operation, is_plain_call, note_kernel, run
from thinmat._ops.activations import activate, activation_code
from thinmat._ops.fused import JOINED_ROWS, allocate_result, check_rounded, named, rounded_dtype
from thinmat._ops.linear import check_operands, needs_gradient
from thinmat._ops.quantize import quantize
from thinmat._weights.formats import Descriptor
from thinmat._weights.kernel_form import packed_view
from thinmat._weights.packed import PackedWeight

Fields = tuple[Tensor, Sequence[int]]  # a packed weight's data and descriptor


def grouped_linear(
    x: Tensor,
    weight: PackedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    x_scale: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`linear` with a stack of experts [experts, out, in], for x [rows, in] that is sorted by expert.

    `offsets` [experts], int32 and on x's device, says where each expert's rows end. Later rows get zeros. An
    offset counts as at least the one before it, and as at most the number of rows. Only the device reads
    them, so a call never waits, and a CUDA graph can replay it with other offsets.

    `bias` is [experts, out]. With `gated`, the result has out / 2 columns: the activation of the first half
    of the outputs, times the second half. The other arguments, and the gradients, are as for `linear`.
    """
    check_stack_operands(x, weight, bias, x_scale)
    if not isinstance(offsets, Tensor):
        raise TypeError(f"offsets is a {type(offsets).__name__}; expected a tensor")
    fields: Fields = weight._data, weight._descriptor
    if x_scale is not None:
        x, x_scale = x.detach(), x_scale.detach()
    elif autocast := autocast_dtype(x):
        fields = under_autocast(fields, autocast)
        dtype = named(fields[1]).dtype
        x, bias = cast(x, dtype), None if bias is None else cast(bias, dtype)
        return cast(grouped_of_fields(x, fields, offsets, bias, activation, gated, None, kernel), autocast)
    return grouped_of_fields(x, fields, offsets, bias, activation, gated, x_scale, kernel)


def check_stack_operands(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, x_scale: Tensor | None
) -> None:
    check_operands(x, weight, bias, x_scale)
    if not weight._descriptor.experts:
        raise ValueError(f"weight is {list(weight.shape)}; expected a stack [experts, out, in]")
    if needs_gradient(weight):
        raise RuntimeError("a packed weight is frozen and gets no gradient; call requires_grad_(False) on it")


def under_autocast(weight: Fields, dtype: torch.dtype) -> Fields:
    """The weight with a type that has autocast's range."""
    data, descriptor = weight[0], named(weight[1])
    if dtype != torch.bfloat16 or descriptor.dtype != torch.float16:
        return weight
    if not descriptor.value_dtype_code or descriptor.group_size:
        raise TypeError(
            "the experts are float16, which lacks the range of autocast's bfloat16; call .bfloat16()"
        )
    return data, descriptor._replace(dtype_code=DTYPE_CODES[dtype])  # the same bytes serve any x


def grouped_of_fields(
    x: Tensor,
    weight: Fields,
    offsets: Tensor,
    bias: Tensor | None,
    activation: str | None,
    is_gated: bool,
    x_scale: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    data, descriptor = weight[0], named(weight[1])
    outputs = descriptor.shape[1]
    if is_gated and outputs % 2:
        raise ValueError(f"an expert has {outputs} outputs, which gate and up cannot share")
    has_gradients = needs_gradient(x, bias) or is_exporting()
    if (is_gated and outputs % (2 * JOINED_ROWS)) or (has_gradients and (is_gated or activation)):
        activation_code(activation)
        y = grouped_of_fields(x, weight, offsets, bias, None, False, x_scale, kernel)
        if not is_gated:
            return activate(y, activation)
        return activate(y[:, : outputs // 2], activation) * y[:, outputs // 2 :]
    if is_plain_call(x, offsets, bias, x_scale):
        return _grouped(x, x_scale, data, offsets, bias, descriptor, activation, is_gated, kernel)
    if descriptor.quantizes_x and x.dtype == descriptor.dtype and x_scale is None and not has_gradients:
        x, x_scale = quantize(x, rounded_dtype(descriptor))  # which the compiler can fuse
    result: Tensor = torch.ops.thinmat.grouped_linear.default(
        x, x_scale, data, offsets, bias, [*descriptor], activation, is_gated, kernel
    )
    return result


def _allocate(
    x: Tensor,
    x_scale: Tensor | None,
    data: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    fields: Sequence[int],
    activation: str | None,
    is_gated: bool,
    kernel: str | None,
) -> Tensor:
    descriptor = named(fields)
    if x.dim() != 2:
        raise ValueError(f"x is {list(x.shape)}; expected [rows, {descriptor.columns}]")
    if offsets.dtype != torch.int32:
        raise TypeError(f"offsets is {offsets.dtype}; expected torch.int32")
    if x_scale is not None:
        check_rounded(x, x_scale, descriptor)
    outputs = descriptor.shape[1] // (2 if is_gated else 1)
    return allocate_result(x, data, bias, descriptor, outputs, x_scale is not None)


def _grouped(
    x: Tensor,
    x_scale: Tensor | None,
    data: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    fields: Sequence[int],
    activation: str | None,
    is_gated: bool,
    kernel: str | None,
) -> Tensor:
    y = _allocate(x, x_scale, data, offsets, bias, fields, activation, is_gated, kernel)
    if x_scale is not None:
        x_scale = x_scale.reshape(-1).expand(len(x))
    operands = packed_view(data, named(fields)), offsets, y, bias, activation_code(activation)
    run(_native.grouped_linear, y.device, x, *operands, is_gated, x_scale, kernel=kernel)
    return y


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, data, offsets, _, ctx.descriptor, *_ = inputs
    ctx.save_for_backward(data, offsets)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """A call with gradients has no activation or gate."""
    data, offsets = ctx.saved_tensors
    grad_x = grad_bias = None
    ends = offsets.clamp(0, grad.shape[0]).cummax(0).values
    experts = torch.searchsorted(ends, torch.arange(grad.shape[0], device=grad.device), right=True)[:, None]
    is_routed = experts < len(ends)
    with without_autocast(grad):
        if ctx.needs_input_grad[0]:
            grad_x = torch.ops.thinmat.grouped_backward(grad, data, ends, ctx.descriptor).where(is_routed, 0)
        if ctx.needs_input_grad[4]:
            is_own = experts == torch.arange(len(ends), device=grad.device)
            grad_bias = is_own.to(grad.dtype).T @ grad.where(is_routed, 0)
    return grad_x, None, None, None, grad_bias, None, None, None, None


def _dense_backward(grad: Tensor, data: Tensor, ends: Tensor, fields: Sequence[int]) -> Tensor:
    """No kernel reads a packed weight transposed. Rows after the last end are left unwritten."""
    weight = torch.ops.thinmat.unpack(data, fields)
    _, outputs, inputs = weight.shape
    if not grad.numel() or not inputs:
        return grad.new_zeros(len(grad), inputs)
    note_kernel("dense")
    if outputs % 8 or inputs % 8:  # PyTorch wants rows of whole 16-byte pieces
        grad, weight = F.pad(grad, (0, -outputs % 8)), F.pad(weight, (0, -inputs % 8, 0, -outputs % 8))
    result: Tensor = F.grouped_mm(grad.contiguous(), weight, offs=ends)
    return result[:, :inputs].contiguous()


define_operation(
    "grouped_linear(Tensor x, Tensor? x_scale, Tensor data, Tensor offsets, Tensor? bias, "
    "SymInt[] descriptor, str? activation, bool is_gated, str? kernel) -> Tensor",
    _grouped,
    _allocate,
    _backward,
    _remember,
)
define_operation(
    "grouped_backward(Tensor grad, Tensor data, Tensor ends, SymInt[] descriptor) -> Tensor",
    _dense_backward,
    lambda grad, data, ends, fields: grad.new_empty(grad.shape[0], Descriptor(*fields).columns),
)
