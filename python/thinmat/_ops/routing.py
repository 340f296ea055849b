"""Moving tokens to their experts and back, on their device."""

from typing import Any

import torch
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.runtime import define_operation, is_plain_call, run

_Sorted = tuple[Tensor, Tensor, Tensor, Tensor]


def sort_tokens(x: Tensor, expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Copies x [tokens, in] to the experts that `expert_ids` [tokens, k] names.

    It gives the rows [tokens * k, in] and the offsets that `grouped_linear` takes, and each choice's row
    [tokens, k]. That is -1 for a choice that names no expert.
    """
    return sort_scaled_tokens(x, None, expert_ids, experts)[:3]


def sort_scaled_tokens(x: Tensor, x_scale: Tensor | None, expert_ids: Tensor, experts: int) -> _Sorted:
    """Also gives the rows' scales, if x is 8-bit."""
    sort = _sort if is_plain_call(x, x_scale, expert_ids) else torch.ops.thinmat.sort_tokens.default
    return sort(x, x_scale, expert_ids, experts)


def combine_tokens(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Each token's sum of `weights * rows[places]`, taken in fp32 in the order of its choices."""
    combine = _combine if is_plain_call(rows, places, weights) else torch.ops.thinmat.combine_tokens.default
    return combine(rows, places, weights)


def _allocate_sorted(x: Tensor, x_scale: Tensor | None, expert_ids: Tensor, experts: int) -> _Sorted:
    choices = expert_ids.numel()
    return (
        x.new_empty(choices, x.shape[-1]),
        x.new_empty(experts, dtype=torch.int32),
        x.new_empty(expert_ids.shape, dtype=torch.int32),
        x.new_empty(0 if x_scale is None else choices, dtype=torch.float32),
    )


def _sort(x: Tensor, x_scale: Tensor | None, expert_ids: Tensor, experts: int) -> _Sorted:
    results = _allocate_sorted(x, x_scale, expert_ids, experts)
    run(_native.sort_tokens, x.device, x, x_scale, expert_ids, *results)
    return results


def _remember_places(ctx: Any, inputs: tuple[Any, ...], output: _Sorted) -> None:
    ctx.save_for_backward(output[2])


def _sort_backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    (places,) = ctx.saved_tensors
    return combine_tokens(grad, places, grad.new_ones(places.shape)), None, None, None


def _allocate_combined(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return rows.new_empty(places.shape[0], rows.shape[-1])


def _combine(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    y = _allocate_combined(rows, places, weights)
    run(_native.combine_tokens, y.device, rows, places, weights, y)
    return y


def _remember_operands(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """No two choices share a row. Those that have none go to a spare last one."""
    rows, places, weights = ctx.saved_tensors
    grad_rows = grad_weights = None
    if ctx.needs_input_grad[0]:
        grad_rows = rows.new_zeros(rows.shape[0] + 1, rows.shape[1])
        grad_rows = grad_rows.index_put((places,), (grad[:, None] * weights[..., None]).to(rows.dtype))[:-1]
    if ctx.needs_input_grad[2]:
        products = (rows[places].float() * grad[:, None]).sum(-1)
        grad_weights = products.where(places >= 0, 0).to(weights.dtype)
    return grad_rows, None, grad_weights


define_operation(
    "sort_tokens(Tensor x, Tensor? x_scale, Tensor expert_ids, SymInt experts)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _sort,
    _allocate_sorted,
    _sort_backward,
    _remember_places,
)
define_operation(
    "combine_tokens(Tensor rows, Tensor places, Tensor weights) -> Tensor",
    _combine,
    _allocate_combined,
    _combine_backward,
    _remember_operands,
)
