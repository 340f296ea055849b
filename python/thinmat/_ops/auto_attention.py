"""thinmat.auto_attention: choose blocks for an error, attend to them, and fill in for the rest."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.runtime import define_operation, run
from thinmat._ops.attention import allocate_like, attention, checked_operands, with_one_size
from thinmat._ops.linear import needs_gradient
from thinmat._ops.select_blocks import (
    SELECTION,
    Ranges,
    Selection,
    allocate_selection,
    budget_of,
    global_blocks,
    layout_of,
    marked,
    select,
)
from thinmat._ops.tiles import Tiles, inverse_of, order_of_grid, reordered
from thinmat._weights.layout import Rule
from thinmat._weights.masks import check_block, check_key_padding_mask, diagonal_of

DEFAULT_ERROR = 0.05

# Small blocks follow the attention more closely, and large ones run faster. From here on speed wins.
LARGE_BLOCKS_FROM = 8192


class AttentionStats(NamedTuple):
    """What auto_attention did. `kept` and `error` are [batch, heads], in fp32."""

    kept: Tensor
    """The share of the visible blocks that was computed. A head that ran densely has 1."""
    error: Tensor
    """An estimate of the Frobenius norm of the head's error, over that of its exact result."""
    mask: Tensor
    """The kept blocks, [batch, heads, block rows, block columns]. With a grid, they follow its tiles."""


def auto_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    error: float | None = None,
    causal: bool = False,
    *,
    keep: float | None = None,
    block: int | None = None,
    fill: bool | None = None,
    grid: Sequence[int] | None = None,
    grid_start: int = 0,
    global_keys: Ranges = (),
    global_queries: Ranges = (),
    diagonal: int | None = None,
    key_padding_mask: Tensor | None = None,
    query_padding_mask: Tensor | None = None,
    scale: float | None = None,
    return_stats: bool = False,
) -> Any:
    """Attention over as few blocks as keep each head's relative error under `error`, by default 0.05.

    The error is estimated on a sample of exact queries, and a head that cannot meet it runs densely. `keep`
    fixes the share of blocks instead. With `fill`, a dropped block stands in as its mean key and value,
    unless a gradient is wanted; it is the default without `causal`. `grid` is ([frames,] rows, columns) for
    the tokens from `grid_start` on, which are then taken in tiles; all others are global. Queries that are
    False in `query_padding_mask` do not count towards the error. The other arguments are those of
    `select_blocks` and `attention`.

    Gives the result, and with `return_stats` also an AttentionStats. It never waits for a GPU.
    """
    q, k, v = checked_operands(q=q, k=k, v=v)
    budget = budget_of("error", error, DEFAULT_ERROR, keep)
    if causal and needs_gradient(q, k, v):
        raise NotImplementedError(
            "causal auto_attention is for inference, since a block's choice sees its later queries; "
            "call it under torch.no_grad()"
        )
    for name, mask, of in ("key", key_padding_mask, k), ("query", query_padding_mask, q):
        if mask is not None:
            check_key_padding_mask(mask, f"{name}_padding_mask")
            if mask.shape != (of.shape[0], of.shape[2]):
                raise ValueError(
                    f"{name}_padding_mask is {list(mask.shape)}; expected {[of.shape[0], of.shape[2]]}"
                )
    o, stats = attend_within(
        q,
        k,
        v,
        budget,
        block=block,
        fill=fill,
        tiles=None if grid is None else _tiles_of(grid, grid_start, q, k, causal),
        marks=(marked(global_queries, q, "global_queries"), marked(global_keys, k, "global_keys")),
        padding=(query_padding_mask, key_padding_mask),
        scale=scale,
        diagonal=diagonal_of(causal, diagonal, q.shape[2], k.shape[2]),
    )
    return (o, stats) if return_stats else o


def _tiles_of(grid: Sequence[int], start: int, q: Tensor, k: Tensor, causal: bool) -> Tiles:
    if causal or q.shape[2] != k.shape[2]:
        raise ValueError("a grid reorders tokens, so it needs self-attention that is not causal")
    if len(grid) not in (2, 3) or min(grid) < 1 or not 0 <= start <= q.shape[2] - math.prod(grid):
        raise ValueError(
            f"the grid is {list(grid)} from token {start}; expected ([frames,] rows, columns) "
            f"within the {q.shape[2]} tokens"
        )
    return Tiles(order_of_grid(grid, q.device), start)


def attend_within(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    budget: tuple[int, float],
    *,
    block: int | None,
    fill: bool | None,
    tiles: Tiles | None,
    marks: Sequence[Tensor | None],
    padding: Sequence[Tensor | None],
    scale: float | None,
    diagonal: int | None,
) -> tuple[Tensor, AttentionStats]:
    """auto_attention on checked operands. `marks`, of global tokens, and `padding` are for q and for k."""
    block = (128 if k.shape[2] >= LARGE_BLOCKS_FROM else 64) if block is None else block
    check_block(block)
    if 0 in q.shape[:3] or k.shape[2] == 0:
        zeros = q.new_zeros(q.shape[:2], dtype=torch.float32)
        mask = q.new_zeros(*q.shape[:2], -(-q.shape[2] // block), -(-k.shape[2] // block), dtype=torch.bool)
        return q.new_zeros(*q.shape[:3], v.shape[3]), AttentionStats(zeros + 1, zeros, mask)
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(
            f"k is {list(k.shape)} and v is {list(v.shape)}; expected the same batch, heads and tokens"
        )
    size = v.shape[3]
    q, k, v, scale = with_one_size(q, k, v, scale)
    if tiles is not None:
        order = tiles.order_of(q.shape[2]).to(q.device)
        q, k, v = (reordered(each, order) for each in (q, k, v))
        outside = torch.arange(q.shape[2], device=q.device) >= tiles.order.shape[0]
        marks = [outside if each is None else each[order] | outside for each in marks]
        padding = [None if each is None else each[:, order] for each in padding]
    always, is_inference = global_blocks(marks[0], marks[1], block), not needs_gradient(q, k, v)
    fills = is_inference and (diagonal is None if fill is None else bool(fill))  # text gains nothing from it
    how = Selection(padding[1], padding[0], always, block, *budget, fills, scale, diagonal)
    if is_inference:
        o, mask, kept, error = torch.ops.thinmat.auto_attention(q, k, v, *how)
    elif torch.compiler.is_compiling():  # the layout that the backward pass keeps has no symbolic size
        o, mask, kept, error = torch.compiler.disable(_attend_with_gradient)(q, k, v, how)
    else:
        o, mask, kept, error = _attend_with_gradient(q, k, v, how)
    o = o if tiles is None else reordered(o, inverse_of(order))
    return o if o.shape[3] == size else o[..., :size], AttentionStats(kept, error, mask)


def _attend_with_gradient(q: Tensor, k: Tensor, v: Tensor, how: Selection) -> tuple[Tensor, ...]:
    mask, kept, error = select(q.detach(), k.detach(), v.detach(), *how)
    layout = layout_of(mask, how, Rule(how.diagonal is not None, how.diagonal, how.key_padding_mask))
    return attention(q, k, v, layout, scale=how.scale), mask, kept, error


def _allocate(q: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return allocate_like(q), *allocate_selection(q, *others)


def _attend(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    """One operation, so that a compiler need not know the size of a layout."""
    how = Selection(*settings)
    mask, kept, error = select(q, k, v, *how)
    layout = layout_of(mask, how, Rule())
    o, lse = allocate_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    operands = how.scale, how.diagonal, how.key_padding_mask, q, k, v, o, lse
    run(_native.attention, q.device, (layout._data, layout._descriptor), *operands)
    if how.fill:
        run(_native.fill_blocks, q.device, how.block, mask, *operands)
    return o, mask, kept, error


define_operation(
    f"auto_attention(Tensor q, Tensor k, Tensor v, {SELECTION}) -> (Tensor, Tensor, Tensor, Tensor)",
    _attend,
    _allocate,
)
