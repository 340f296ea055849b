"""thinmat.attention, and its registration with PyTorch's dispatcher and autograd."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.autocast import autocast_dtype, cast
from thinmat._backend.checks import check_float_tensor
from thinmat._backend.runtime import define_operation, is_plain_call, run
from thinmat._ops.linear import needs_gradient
from thinmat._weights.layout import BlockLayout, check_on_device_of, check_operand
from thinmat._weights.masks import check_key_padding_mask, diagonal_of

MAX_HEAD_SIZE = 256


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout,
    causal: bool = ...,
    *,
    diagonal: int | None = ...,
    key_padding_mask: Tensor | None = ...,
    scale: float | None = ...,
    fill: bool = ...,
    return_lse: Literal[False] = ...,
    kernel: str | None = ...,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout,
    causal: bool = ...,
    *,
    diagonal: int | None = ...,
    key_padding_mask: Tensor | None = ...,
    scale: float | None = ...,
    fill: bool = ...,
    return_lse: Literal[True],
    kernel: str | None = ...,
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout,
    causal: bool = False,
    *,
    diagonal: int | None = None,
    key_padding_mask: Tensor | None = None,
    scale: float | None = None,
    fill: bool = False,
    return_lse: bool = False,
    kernel: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q @ k.mT) @ v over the blocks that `layout` keeps, without storing the scores.

    Operands are [batch, heads, tokens, size], k and v may have fewer heads, and v another size. With
    `causal`, query i sees the keys up to i + `diagonal`, which by default lines the last query up with the
    last key. `key_padding_mask` is bool, [batch, keys], and False hides a key. A query that sees nothing gets
    zeros. `return_lse` adds each query's log-sum-exp, in fp32. Gradients reach q, k and v, from both results.
    With `fill`, each dropped block stands in as its mean key and value, and there are no gradients. `kernel`
    forces the forward pass's.
    """
    check_operand(q, "q", layout)
    q, k, v = checked_operands(q=q, k=k, v=v)
    diagonal, rule = diagonal_of(causal, diagonal, q.shape[2], k.shape[2]), layout._rule
    if rule.causal:
        own = diagonal_of(True, rule.diagonal, q.shape[2], k.shape[2])
        if diagonal is not None and diagonal != own:
            raise ValueError(
                f"the diagonal is {diagonal}, and the layout was made from a mask that is causal with {own}"
            )
        diagonal = own
    if key_padding_mask is None:
        key_padding_mask = rule.key_padding_mask
    else:
        check_key_padding_mask(key_padding_mask)
        check_on_device_of(layout, key_padding_mask, "key_padding_mask")
        if rule.key_padding_mask is not None:
            key_padding_mask = key_padding_mask & rule.key_padding_mask
    if fill and needs_gradient(q, k, v):
        raise NotImplementedError("the fill has no gradient; call under torch.no_grad(), or without `fill`")
    size = v.shape[3]
    q, k, v, scale = with_one_size(q, k, v, scale)
    operation = _forward if is_plain_call(q, k, v, key_padding_mask) else torch.ops.thinmat.attention.default
    o, lse = operation(q, k, v, key_padding_mask, layout._data, layout._descriptor, scale, diagonal, kernel)
    if fill:
        mask = layout.mask.expand(*q.shape[:2], -1, -1)
        torch.ops.thinmat.fill_blocks(q, k, v, key_padding_mask, mask, o, lse, layout.block, scale, diagonal)
    o = o if o.shape[3] == size else o[..., :size]
    return (o, lse) if return_lse else o


def checked_operands(**operands: Tensor) -> list[Tensor]:
    """In the type that autocast asks for."""
    for name, tensor in operands.items():
        check_float_tensor(tensor, name)
        if tensor.dim() != 4:
            raise ValueError(f"{name} is {list(tensor.shape)}; expected [batch, heads, tokens, size]")
        if tensor.device != operands["q"].device:
            raise ValueError(f"{name} is on {tensor.device}, and q is on {operands['q'].device}")
    autocast = autocast_dtype(operands["q"])
    tensors = [cast(each, autocast) for each in operands.values()]
    if any(each.dtype != tensors[0].dtype for each in tensors):
        types = ", ".join(f"{name} is {each.dtype}" for name, each in zip(operands, tensors, strict=True))
        raise TypeError(f"{types}; expected one type")
    return tensors


def with_one_size(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None
) -> tuple[Tensor, Tensor, Tensor, float | None]:
    """Kernels take one head size, and zeros change no product."""
    if v.shape[3] != q.shape[3] and q.shape[3] == k.shape[3]:
        scale = q.shape[3] ** -0.5 if scale is None else scale
        common = -(-max(v.shape[3], q.shape[3]) // 8) * 8
        q, k, v = (
            F.pad(each, (0, common - each.shape[3])) if each.shape[3] < common else each for each in (q, k, v)
        )
    return q, k, v, None if scale is None else float(scale)


def allocate_like(x: Tensor) -> Tensor:
    """Keeps the order of heads and tokens in memory, so that a model's transpose back is free."""
    batch, heads, tokens, size = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty_strided(x.shape, (tokens * heads * size, size, heads * size, 1))
    return x.new_empty(batch, heads, tokens, size)


def _allocate_results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return allocate_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding_mask: Tensor | None,
    data: Tensor,
    layout: Sequence[int],
    scale: float | None,
    diagonal: int | None,
    kernel: str | None,
) -> tuple[Tensor, Tensor]:
    o, lse = _allocate_results(q)
    tensors = key_padding_mask, q, k, v, o, lse
    run(_native.attention, data.device, (data, layout), scale, diagonal, *tensors, kernel=kernel)
    return o, lse


def _fill(*operands: Any) -> None:
    q, k, v, key_padding_mask, mask, o, lse, block, scale, diagonal = operands
    run(_native.fill_blocks, q.device, block, mask, scale, diagonal, key_padding_mask, q, k, v, o, lse)


def _allocate_gradients(wanted: Sequence[bool], *operands: Any) -> tuple[Tensor, ...]:
    """`wanted` is for q, and for k and v together. One that is not wanted is empty."""
    needs = (*wanted, wanted[1])
    return tuple(
        allocate_like(x) if need else x.new_empty(0) for x, need in zip(operands, needs, strict=False)
    )


def _gradients(wanted: Sequence[bool], *operands: Any) -> tuple[Tensor, ...]:
    q, k, v, key_padding_mask, data, o, lse, d_o, d_lse, layout, scale, diagonal = operands
    gradients = _allocate_gradients(wanted, q, k, v)
    dq, dk, dv = (each if each.dim() == 4 else None for each in gradients)
    tensors = key_padding_mask, q, k, v, o, lse, d_o, d_lse, dq, dk, dv
    run(_native.attention_backward, data.device, (data, layout), scale, diagonal, *tensors)
    return gradients


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:8]


def _backward(ctx: Any, d_o: Tensor, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[:3]
    gradients = torch.ops.thinmat.attention_backward(
        [needs[0], needs[1] or needs[2]], *ctx.saved_tensors, d_o, d_lse, *ctx.settings
    )
    return *(each if need else None for each, need in zip(gradients, needs, strict=True)), *[None] * 6


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("attention has no second derivative")


_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? key_padding_mask, Tensor data"
_SETTINGS = "SymInt[] layout, float? scale, SymInt? diagonal"

define_operation(
    f"attention({_OPERANDS}, {_SETTINGS}, str? kernel) -> (Tensor, Tensor)",
    _forward,
    _allocate_results,
    _backward,
    _remember,
)
define_operation(
    f"attention_backward(bool[2] wanted, {_OPERANDS}, Tensor o, Tensor lse, Tensor d_o, Tensor? d_lse, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    _gradients,
    _allocate_gradients,
    _refuse_second_derivative,
)
define_operation(
    "fill_blocks(Tensor q, Tensor k, Tensor v, Tensor? key_padding_mask, Tensor mask, Tensor(a!) o, "
    "Tensor(b!) lse, int block, float? scale, SymInt? diagonal) -> ()",
    _fill,
    lambda *_: None,
)
