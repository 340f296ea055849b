"""The linear operation with a dense weight and 2:4 inputs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.autocast import autocast_dtype, cast, without_autocast
from thinmat._backend.checks import check_float_tensor, check_weight
from thinmat._backend.runtime import define_operation, is_plain_call, note_kernel, run
from thinmat._ops.activations import activate, activation_code
from thinmat._ops.linear import needs_gradient
from thinmat._ops.transposable import as_matrix
from thinmat._weights.formats import TWO_FOUR

_FP8 = torch.float8_e4m3fn


def sparse_input_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    importance: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    input_activation: str | None = None,
    dense_tokens: Sequence[int] = (0, 0),
    weight_scale: Tensor | None = None,
    fast_accumulation: bool = False,
    kernel: str | None = None,
) -> Tensor:
    """As `F.linear` with a dense weight, after each token has dropped two of each four inputs.

    A token keeps those with the largest `|x * importance|`, where `importance` has a number for each input,
    such as the norm of its column of the weight. Ties keep the earlier one. No token depends on another.

    With `input_activation`, named as for `linear`, the input is `activation(x)`. With `gate` too, it is
    `activation(gate) * x`. The pass that prunes computes either on its way.

    `dense_tokens` says how many tokens at the start and at the end of x's second-to-last axis are not pruned.

    A `torch.float8_e4m3fn` weight stands for `weight * weight_scale`, with one scale or one for each row. The
    pruned tokens are then rounded as by `quantize`. On Hopper, `fast_accumulation` leaves their sums in the
    tensor cores, which is faster, but errs by several percent where thousands of products share a sign.

    It follows autocast. Gradients pass straight through the pruning and the rounding, and reach x, the gate,
    the bias and a weight that is not fp8. `kernel` forces one that `thinmat info` lists.
    """
    check_float_tensor(x, "x")
    check_weight(weight, (_FP8,))
    optional = {"bias": bias, "importance": importance, "gate": gate, "weight_scale": weight_scale}
    for name, tensor in optional.items():
        if tensor is not None:
            check_float_tensor(tensor, name)
    if dtype := autocast_dtype(x):
        x, weight = cast(x, dtype), weight if weight.dtype == _FP8 else cast(weight, dtype)
        bias, gate = (None if each is None else cast(each, dtype) for each in (bias, gate))
    if importance is not None:
        importance = cast(importance.detach(), torch.float32)
    if weight_scale is not None:
        weight_scale = _scale_of_each_row(weight_scale.detach(), len(weight))
    _check(x, weight, bias, importance, gate, weight_scale, dense_tokens)
    activation_code(input_activation)
    if needs_gradient(x, weight, bias, gate):  # the backward pass needs the activated input in memory
        x, gate, input_activation = _activated(x, gate, input_activation), None, None
    tensors = x, weight, bias, importance, gate, weight_scale
    operation = _product if is_plain_call(*tensors) else torch.ops.thinmat.sparse_input_linear.default
    y: Tensor = operation(*tensors, input_activation, [*dense_tokens], fast_accumulation, kernel)
    return y


def pruned_inputs(x: Tensor) -> Tensor:
    """x with its zeros, for a dense product. The gradient passes straight through."""
    pruned: Tensor = torch.ops.thinmat.prune_inputs(x, None, [0, 0])
    return pruned


def _scale_of_each_row(scale: Tensor, rows: int) -> Tensor:
    if scale.numel() != 1 and scale.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"weight_scale is {list(scale.shape)}; expected [{rows}], or one number")
    return cast(scale, torch.float32).reshape(-1).expand(rows)


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    importance: Tensor | None,
    gate: Tensor | None,
    weight_scale: Tensor | None,
    dense_tokens: Sequence[int],
) -> None:
    is_fp8, (rows, columns) = weight.dtype == _FP8, weight.shape
    if x.dim() == 0 or x.shape[-1] != columns:
        raise ValueError(f"x is {list(x.shape)}; expected [..., {columns}]")
    for name, tensor in (("the weight", None if is_fp8 else weight), ("bias", bias), ("gate", gate)):
        if tensor is not None and tensor.dtype != x.dtype:
            raise TypeError(f"x is {x.dtype}, and {name} is {tensor.dtype}")
    if x.is_cuda and x.dtype == torch.float32:
        raise TypeError("a GPU has no fp32 2:4 kernels; use torch.autocast, or bfloat16 or float16 operands")
    shapes = ("bias", bias, (rows,)), ("importance", importance, (columns,)), ("gate", gate, x.shape)
    for name, tensor, shape in shapes:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} is {list(tensor.shape)}; expected {list(shape)}")
    if is_fp8 != (weight_scale is not None):
        raise ValueError(f"weight_scale goes with an fp8 weight and no other; the weight is {weight.dtype}")
    if not isinstance(dense_tokens, Sequence) or len(dense_tokens) != 2 or min(dense_tokens) < 0:
        raise ValueError(f"dense_tokens is {dense_tokens!r}; expected two counts, for the start and the end")
    if is_fp8 and any(dense_tokens):
        raise ValueError("dense_tokens needs a weight that is not fp8")


def _activated(x: Tensor, gate: Tensor | None, activation: str | None) -> Tensor:
    return activate(x, activation) if gate is None else activate(gate, activation) * x


def _ends(tensor: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Views of the dense tokens, at the start and at the end, which share none."""
    tokens = torch.atleast_2d(tensor)
    length = tokens.shape[-2]
    first = torch.sym_min(counts[0], length)
    last = torch.sym_min(counts[1], length - first)
    return [tokens.narrow(-2, 0, first), tokens.narrow(-2, length - last, last)]


def _joined_ends(tensor: Tensor, counts: Sequence[int]) -> Tensor:
    first, last = _ends(tensor, counts)
    return torch.cat([first, last], -2) if all(counts) else first if counts[0] else last


def _allocate(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    importance: Tensor | None,
    gate: Tensor | None,
    weight_scale: Tensor | None,
    activation: str | None,
    dense_tokens: Sequence[int],
    is_fast: bool,
    kernel: str | None,
) -> Tensor:
    y, options = _allocate(x, weight), (bias, importance, gate, weight_scale, activation_code(activation))
    run(_native.sparse_input_linear, weight.device, x, weight, y, *options, is_fast, kernel=kernel)
    if any(dense_tokens):  # both ends in one product, whose time is that of reading the weight
        with without_autocast(x):
            gate = None if gate is None else _joined_ends(gate, dense_tokens)
            exact = F.linear(_activated(_joined_ends(x, dense_tokens), gate, activation), weight, bias)
        note_kernel("dense")
        for end, results in zip(_ends(y, dense_tokens), _ends(exact, dense_tokens), strict=True):
            end.copy_(results)
    return y


def _prune_inputs(x: Tensor, importance: Tensor | None, dense_tokens: Sequence[int]) -> Tensor:
    """What the product multiplied, with its zeros."""
    pruned = x.new_empty(x.shape)
    run(
        _native.prune,
        x.device,
        as_matrix(x),
        as_matrix(pruned),
        (TWO_FOUR.code, 0, 0),
        0.0,
        importance,
        False,
    )
    if any(dense_tokens):
        for end, whole in zip(_ends(pruned, dense_tokens), _ends(x, dense_tokens), strict=True):
            end.copy_(whole)
    return pruned


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, importance, _, weight_scale, _, ctx.dense_tokens, *_ = inputs
    is_trained = weight.requires_grad and weight_scale is None
    ctx.save_for_backward(x if is_trained else None, weight, importance, weight_scale)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, importance, weight_scale = ctx.saved_tensors
    grad_x = grad_weight = None
    with without_autocast(grad):  # neither product has a 2:4 operand along its sum
        if ctx.needs_input_grad[0]:
            if weight_scale is not None:
                weight = (weight.float() * weight_scale[:, None]).to(grad.dtype)
            grad_x = grad @ weight
            note_kernel("dense")
        if x is not None:
            pruned = torch.ops.thinmat.prune_inputs(x, importance, ctx.dense_tokens)
            grad_weight = as_matrix(grad).t() @ as_matrix(pruned)
            note_kernel("dense")
    return grad_x, grad_weight, as_matrix(grad).sum(0) if ctx.needs_input_grad[2] else None, *[None] * 7


define_operation(
    "sparse_input_linear(Tensor x, Tensor weight, Tensor? bias, Tensor? importance, Tensor? gate, "
    "Tensor? weight_scale, str? activation, SymInt[] dense_tokens, bool is_fast, str? kernel) -> Tensor",
    _product,
    _allocate,
    _backward,
    _remember,
)
define_operation(
    "prune_inputs(Tensor x, Tensor? importance, SymInt[] dense_tokens) -> Tensor",
    _prune_inputs,
    lambda x, *_: x.new_empty(x.shape),
    lambda _, grad: (grad, None, None),
)
