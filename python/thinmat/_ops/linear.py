"""The linear operation on a packed weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.autocast import autocast_dtype, cast, without_autocast
from thinmat._backend.calls import is_exporting
from thinmat._backend.runtime import DTYPE_CODES, define_operation, is_plain_call, note_kernel, run
from thinmat._ops.activations import activate, activation_backward, activation_code
from thinmat._ops.fused import allocate_result, named, product_of_fields
from thinmat._weights.kernel_form import packed_view
from thinmat._weights.packed import FUNCTIONS, PackedWeight


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    x_scale: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """As `F.linear`, then an optional "relu", "gelu", "gelu_tanh", "silu" or "squared_relu".

    x and the bias have the weight's type and device. Under autocast they may have any, and the result has
    autocast's type and range. Gradients reach x and the bias. `kernel` forces one that `thinmat info` lists.

    A weight with `quantize_x` also takes an x of its `value_dtype`, with `x_scale` as `quantize` gives it, or
    one number. The result then has the weight's type, and only the bias gets a gradient.
    """
    check_operands(x, weight, bias, x_scale)
    data, descriptor = weight._data, weight._descriptor
    if x_scale is None:
        return linear_of_fields(x, data, descriptor, bias, activation, kernel, weight)
    x, x_scale = x.detach(), x_scale.detach()
    if bias is None or not needs_gradient(bias):
        return product_of_fields(x, [data], [descriptor], [bias], activation, False, x_scale, kernel)
    activation_code(activation)
    y = product_of_fields(x, [data], [descriptor], [None], None, False, x_scale, kernel)
    return activate(y + bias, activation)


def check_operands(x: Tensor, weight: PackedWeight, bias: Tensor | None, x_scale: Tensor | None) -> None:
    if not isinstance(weight, PackedWeight):
        raise TypeError(f"weight is a {type(weight).__name__}; expected a PackedWeight, from thinmat.pack")
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}; expected a tensor")
    if bias is not None and not isinstance(bias, Tensor):
        raise TypeError(f"bias is a {type(bias).__name__}; expected a tensor or None")
    if x_scale is not None and not isinstance(x_scale, Tensor):
        raise TypeError(f"x_scale is a {type(x_scale).__name__}; expected a tensor or None")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def linear_of_fields(
    x: Tensor,
    data: Tensor,
    descriptor: Sequence[int],
    bias: Tensor | None,
    activation: str | None,
    kernel: str | None = None,
    weight: PackedWeight | None = None,
) -> Tensor:
    """The weight itself is needed only where gradients are enabled."""
    autocast = autocast_dtype(x)
    if autocast:
        descriptor = named(descriptor)
        if autocast == torch.bfloat16 and descriptor.dtype == torch.float16:  # whose range is narrower
            if not descriptor.value_dtype_code or descriptor.group_size:  # its bytes hold fp16 numbers
                wide = torch.ops.thinmat.scaled_linear.default(cast(x, autocast), data, descriptor, kernel)
                activation_code(activation)
                return cast(activate(wide if bias is None else wide + bias, activation), autocast)
            descriptor = descriptor._replace(dtype_code=DTYPE_CODES[autocast])  # the same bytes serve any x
        x, bias = cast(x, descriptor.dtype), None if bias is None else cast(bias, descriptor.dtype)
    if is_plain_call(x, bias):
        y = _linear(x, data, bias, descriptor, activation, kernel)
    elif weight is not None and torch.is_grad_enabled() and weight.requires_grad:
        raise RuntimeError("a packed weight is frozen and gets no gradient; call requires_grad_(False) on it")
    elif (
        torch.compiler.is_compiling()
        and named(descriptor).quantizes_x
        and not (needs_gradient(x, bias) or is_exporting())
    ):
        # The compiler can then fuse the rounding of x.
        y = product_of_fields(x, [data], [descriptor], [bias], activation, kernel=kernel)
    else:
        y = torch.ops.thinmat.linear.default(x, data, bias, [*descriptor], activation, kernel)
    return cast(y, autocast) if autocast else y


def _allocate(x: Tensor, data: Tensor, bias: Tensor | None, fields: Sequence[int], *_: object) -> Tensor:
    descriptor = named(fields)
    return allocate_result(x, data, bias, descriptor, descriptor.rows)


def _linear(
    x: Tensor,
    data: Tensor,
    bias: Tensor | None,
    fields: Sequence[int],
    activation: str | None,
    kernel: str | None,
) -> Tensor:
    descriptor = named(fields)
    y, weight = allocate_result(x, data, bias, descriptor, descriptor.rows), packed_view(data, descriptor)
    run(_native.linear, data.device, x, weight, y, bias, activation_code(activation), None, kernel=kernel)
    return y


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, data, bias, ctx.descriptor, ctx.activation, _ = inputs
    ctx.save_for_backward(data, *((x, bias) if ctx.activation else ()))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, *operands = ctx.saved_tensors
    grad_x = grad_bias = None
    if ctx.activation:  # its input never reached memory, so it is computed again
        before = torch.ops.thinmat.linear(operands[0], data, operands[1], ctx.descriptor, None, None)
        grad = activation_backward(grad, before, ctx.activation)
    if ctx.needs_input_grad[0]:  # no kernel reads a packed weight transposed
        with without_autocast(grad):
            grad_x = grad @ torch.ops.thinmat.unpack(data, ctx.descriptor)
        note_kernel("dense")
    if ctx.needs_input_grad[2]:
        grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0)
    return grad_x, None, grad_bias, None, None, None


def _scaled_linear(x: Tensor, data: Tensor, fields: Sequence[int], kernel: str | None) -> Tensor:
    """A bf16 x times an fp16 weight, in fp32. Each token goes through the kernel with a largest magnitude of
    1."""
    peaks = x.abs().amax(-1, keepdim=True).float().clamp(min=2.0**-100) if x.numel() else 1.0
    return _linear((x / peaks).half(), data, None, fields, None, kernel).float() * peaks


def _allocate_scaled(x: Tensor, data: Tensor, fields: Sequence[int], _: object) -> Tensor:
    return _allocate(x.half(), data, None, fields).float()


def _remember_scaled(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, ctx.descriptor, _ = inputs
    ctx.save_for_backward(data)


def _scaled_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    note_kernel("dense")
    with without_autocast(grad):
        return (
            grad.bfloat16() @ torch.ops.thinmat.unpack(*ctx.saved_tensors, ctx.descriptor).bfloat16(),
            None,
            None,
            None,
        )


def _functional_linear(input: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    return linear(input, weight, bias)


define_operation(
    "linear(Tensor x, Tensor data, Tensor? bias, SymInt[] descriptor, str? activation, str? kernel)"
    " -> Tensor",
    _linear,
    _allocate,
    _backward,
    _remember,
)
define_operation(
    "scaled_linear(Tensor x, Tensor data, SymInt[] descriptor, str? kernel) -> Tensor",
    _scaled_linear,
    _allocate_scaled,
    _scaled_backward,
    _remember_scaled,
)
FUNCTIONS[torch.nn.functional.linear] = _functional_linear
