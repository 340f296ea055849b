"""Products and softmax on block-sparse tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.autocast import autocast_dtype, cast
from thinmat._backend.checks import check_float_tensor
from thinmat._backend.runtime import define_operation, is_plain_call, run
from thinmat._weights.layout import BlockLayout, LayoutDescriptor, check_on_device_of, check_operand
from thinmat._weights.masks import diagonal_of

# The values of thin_block_mode.
MODE_CODES = {"sdd": 1, "dsd": 2, "dds": 3}


def check_mode(mode: str) -> None:
    if mode not in MODE_CODES:
        raise ValueError(f"mode is {mode!r}; expected one of {list(MODE_CODES)}")


def _as_rank_4(tensor: Tensor, name: str, layout: BlockLayout) -> Tensor:
    check_operand(tensor, name, layout)
    if not 2 <= tensor.dim() <= 4:
        raise ValueError(f"{name} is {list(tensor.shape)}; expected 2 to 4 axes")
    return tensor if tensor.dim() == 4 else tensor[(None,) * (4 - tensor.dim())]


def _without_leading_ones(tensor: Tensor, rank: int) -> Tensor:
    for _ in range(4 - rank):
        tensor = tensor.squeeze(0)
    return tensor


def block_matmul(
    a: Tensor,
    b: Tensor,
    layout: BlockLayout,
    mode: str,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    kernel: str | None = None,
) -> Tensor:
    """a @ b, where the letters of "sdd", "dsd" or "dds" say whether the result, a and b are sparse or dense.

    Dense operands are [batch, heads, rows, columns], and sparse ones are packed by `layout`, which describes
    them before any transposition. Missing leading axes count as 1, and a batch of 1 serves any. Gradients
    reach a and b.
    """
    check_mode(mode)
    left, right = _as_rank_4(a, "a", layout), _as_rank_4(b, "b", layout)
    if autocast := autocast_dtype(a):
        left, right = cast(left, autocast), cast(right, autocast)
    if left.shape[0] != right.shape[0] and 1 in (left.shape[0], right.shape[0]):
        batch = left.shape[0] * right.shape[0]
        left, right = left.expand(batch, -1, -1, -1), right.expand(batch, -1, -1, -1)
    operation = _matmul if is_plain_call(left, right) else torch.ops.thinmat.block_matmul.default
    c = operation(left, right, layout._data, layout._descriptor, mode, bool(trans_a), bool(trans_b), kernel)
    return _without_leading_ones(c, max(a.dim(), b.dim()))


def _allocate_product(
    a: Tensor, b: Tensor, data: Tensor, layout: Sequence[int], mode: str, *flags: Any
) -> Tensor:
    trans_a, trans_b, _ = flags
    if a.dtype != b.dtype:
        raise TypeError(f"a is {a.dtype}, and b is {b.dtype}")
    sizes = LayoutDescriptor(*layout)
    block, (batch, heads) = sizes.block, (b if mode == "dsd" else a).shape[:2]
    if mode == "sdd":
        return a.new_empty(batch, sizes.slots_for(heads), block, block)
    rows = (
        block * (sizes.columns if trans_a else sizes.rows) if mode == "dsd" else a.shape[3 if trans_a else 2]
    )
    columns = (
        block * (sizes.rows if trans_b else sizes.columns) if mode == "dds" else b.shape[2 if trans_b else 3]
    )
    return a.new_empty(batch, heads, rows, columns)


def _matmul(
    a: Tensor,
    b: Tensor,
    data: Tensor,
    layout: Sequence[int],
    mode: str,
    trans_a: bool,
    trans_b: bool,
    kernel: str | None,
) -> Tensor:
    c = _allocate_product(a, b, data, layout, mode, trans_a, trans_b, kernel)
    form = MODE_CODES[mode], trans_a, trans_b
    run(_native.block_matmul, data.device, (data, layout), a, b, c, form, kernel=kernel)
    return c


def _remember_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, data, ctx.layout, ctx.mode, ctx.trans_a, ctx.trans_b, _ = inputs
    ctx.save_for_backward(
        a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None, data
    )


def _readable(grad: Tensor) -> Tensor:
    """The gradient of a sum has strides of zero, which the fast kernels refuse."""
    return grad if 1 in grad.stride()[2:] else grad.contiguous()


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, data = ctx.saved_tensors
    tensors, letters = {"c": _readable(grad), "a": a, "b": b}, dict(zip("cab", ctx.mode, strict=True))

    def product(names: str, trans_left: bool, trans_right: bool) -> Any:
        """`names` are those of the gradient's own tensor, and of its two factors."""
        mode, left, right = "".join(letters[name] for name in names), tensors[names[1]], tensors[names[2]]
        return torch.ops.thinmat.block_matmul(
            left, right, data, ctx.layout, mode, trans_left, trans_right, None
        )

    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = product("abc", ctx.trans_b, True) if ctx.trans_a else product("acb", False, not ctx.trans_b)
    if ctx.needs_input_grad[1]:
        grad_b = product("bca", True, ctx.trans_a) if ctx.trans_b else product("bac", not ctx.trans_a, False)
    return grad_a, grad_b, *[None] * 6


def _as_mask(mask: Tensor | None, name: str, shape: tuple[int, ...], layout: BlockLayout) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        check_float_tensor(mask, f"{name}, which is not bool,")
    check_on_device_of(layout, mask, name)
    if mask.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"{name} gets no gradient; detach it, or add layout.pack({name}) to x")
    if mask.dim() > len(shape) or any(
        size not in (1, full) for size, full in zip(mask.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} is {list(mask.shape)}; expected a shape that broadcasts to {list(shape)}")
    return mask.expand(shape)


def block_softmax(
    x: Tensor,
    layout: BlockLayout,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """softmax(scale * x + bias + masks) along each row's stored blocks, out of place. The gradient reaches x.

    They broadcast to [batch, heads, M, N], [batch, N] and [M, N]. A floating-point one is added, and a bool
    one hides a score where it is False. `causal` hides the columns after a row's own number. A row with
    nothing visible is zeros.
    """
    scores = _as_rank_4(x, "x", layout)
    descriptor = layout._descriptor
    batch, rows, columns = scores.shape[0], layout.block * descriptor.rows, layout.block * descriptor.columns
    masks = (
        _as_mask(bias, "bias", (batch, descriptor.heads_in(scores.shape[1]), rows, columns), layout),
        _as_mask(key_padding_mask, "key_padding_mask", (batch, columns), layout),
        _as_mask(attention_mask, "attention_mask", (rows, columns), layout),
    )
    if (rule := layout._rule).causal:
        if diagonal_of(True, rule.diagonal, rows, columns) != 0:
            raise ValueError(
                "the layout was made from a causal mask whose diagonal is not 0; use thinmat.attention"
            )
        causal = True
    if (shown := rule.key_padding_mask) is not None:
        shown, own = F.pad(shown, (0, columns - shown.shape[1])).expand(batch, -1), masks[1]
        hidden = False if own is None or own.dtype == torch.bool else -torch.inf
        masks = masks[0], shown if own is None else own.masked_fill(~shown, hidden), masks[2]
    operation = _softmax if is_plain_call(scores, *masks) else torch.ops.thinmat.block_softmax.default
    return _without_leading_ones(
        operation(scores, layout._data, descriptor, float(scale), *masks, bool(causal)), x.dim()
    )


def _allocate_like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _softmax(
    x: Tensor,
    data: Tensor,
    layout: Sequence[int],
    scale: float,
    bias: Tensor | None,
    key_padding_mask: Tensor | None,
    attention_mask: Tensor | None,
    causal: bool,
) -> Tensor:
    y, masks = _allocate_like(x), (bias, key_padding_mask, attention_mask)
    run(_native.block_softmax, data.device, (data, layout), x, y, scale, *masks, causal)
    return y


def _softmax_gradient(y: Tensor, grad: Tensor, data: Tensor, layout: Sequence[int], scale: float) -> Tensor:
    dx = _allocate_like(y)
    run(_native.block_softmax_backward, data.device, (data, layout), y, grad, dx, scale)
    return dx


def _remember_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, ctx.layout, ctx.scale = inputs[:4]
    ctx.save_for_backward(output, data)


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, data = ctx.saved_tensors
    return torch.ops.thinmat.block_softmax_backward(y, grad, data, ctx.layout, ctx.scale), *[None] * 7


def _refuse_second_derivative(ctx: Any, grad: Tensor) -> None:
    raise NotImplementedError("block_softmax has no second derivative")


define_operation(
    "block_matmul(Tensor a, Tensor b, Tensor data, SymInt[] layout, str mode, bool trans_a, bool trans_b, "
    "str? kernel) -> Tensor",
    _matmul,
    _allocate_product,
    _matmul_backward,
    _remember_product,
)
define_operation(
    "block_softmax(Tensor x, Tensor data, SymInt[] layout, float scale, Tensor? bias, "
    "Tensor? key_padding_mask, Tensor? attention_mask, bool causal) -> Tensor",
    _softmax,
    _allocate_like,
    _softmax_backward,
    _remember_softmax,
)
define_operation(
    "block_softmax_backward(Tensor y, Tensor grad, Tensor data, SymInt[] layout, float scale) -> Tensor",
    _softmax_gradient,
    _allocate_like,
    _refuse_second_derivative,
)
