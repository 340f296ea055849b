"""thinmat.select_blocks, and what it shares with auto_attention."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.runtime import define_operation, run
from thinmat._ops.attention import checked_operands
from thinmat._weights.layout import BlockLayout, LayoutDescriptor, Rule
from thinmat._weights.masks import check_block, check_key_padding_mask, diagonal_of

Ranges = Sequence[tuple[int, int]]

BUDGETS = {"mass": 1, "keep": 2, "error": 3}  # thin_budget
MOST_FORCED = 5  # in a row: the first block, two that the diagonal crosses, and their neighbours


class Selection(NamedTuple):
    """How to choose blocks, in the order of the operations' arguments."""

    key_padding_mask: Tensor | None
    query_padding_mask: Tensor | None
    always: Tensor | None
    block: int
    budget: int
    amount: float
    fill: bool
    scale: float | None
    diagonal: int | None


SELECTION = (
    "Tensor? key_padding_mask, Tensor? query_padding_mask, Tensor? always, int block, int budget, "
    "float amount, bool fill, float? scale, SymInt? diagonal"
)


def select_blocks(
    q: Tensor,
    k: Tensor,
    block: int = 64,
    mass: float | None = None,
    causal: bool = False,
    *,
    keep: float | None = None,
    global_keys: Ranges = (),
    global_queries: Ranges = (),
    diagonal: int | None = None,
    key_padding_mask: Tensor | None = None,
    scale: float | None = None,
) -> BlockLayout:
    """A layout of the blocks that matter to these queries and keys, made without waiting for a GPU.

    Each block row keeps its best blocks, up to `mass` of its predicted attention (by default 0.95), or up to
    the share `keep` of its visible blocks. It keeps the first block and those on or next to the diagonal in
    any case. `global_keys` are (start, stop) ranges that every query sees, and `global_queries` see every
    key. The other arguments are those of `attention`, and the layout keeps the causal rule and the padding.

    Under a causal rule a row's choice depends on its later queries too, so do not train with it.
    """
    q, k = checked_operands(q=q, k=k)
    check_block(block)
    budget, amount = budget_of("mass", mass, 0.95, keep)
    if key_padding_mask is not None:
        check_key_padding_mask(key_padding_mask)
    if 0 in q.shape[:3] or k.shape[2] == 0:
        raise ValueError(f"q is {list(q.shape)} and k is {list(k.shape)}; a layout cannot be empty")
    always = global_blocks(
        marked(global_queries, q, "global_queries"), marked(global_keys, k, "global_keys"), block
    )
    offset = diagonal_of(causal, diagonal, q.shape[2], k.shape[2])
    how = Selection(key_padding_mask, None, always, block, budget, amount, False, scale, offset)
    mask = torch.ops.thinmat.select_blocks(q.detach(), k.detach(), None, *how)[0]
    with torch.inference_mode(False):  # the layout may later be saved for a backward pass
        rule = Rule(bool(causal), offset, None if key_padding_mask is None else key_padding_mask.clone())
    return layout_of(mask, how, rule)


def budget_of(name: str, amount: float | None, default: float, keep: float | None) -> tuple[int, float]:
    if keep is not None:
        if amount is not None:
            raise ValueError(f"both {name} and keep are given; expected one of them")
        name, amount = "keep", keep
    amount = default if amount is None else amount
    check_share(name, amount)
    return BUDGETS[name], float(amount)


def check_share(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a number from 0 to 1")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} is {value}; expected 0 to 1")


def marked(ranges: Ranges, of: Tensor, name: str) -> Tensor | None:
    """Which tokens lie in the ranges, whose ends count as a slice's do. None if there are no ranges."""
    if not ranges:
        return None
    flags = torch.zeros(of.shape[2], dtype=torch.bool, device=of.device)
    for each in ranges:
        if not isinstance(each, tuple | list) or len(each) != 2:
            raise TypeError(f"{name} holds {each!r}; expected pairs (start, stop)")
        flags[each[0] : each[1]].fill_(True)
    return flags


def global_blocks(queries: Tensor | None, keys: Tensor | None, block: int) -> Tensor | None:
    """The rows and columns that hold a marked token, as a mask that broadcasts."""

    def blocks(flags: Tensor) -> Tensor:
        return F.pad(flags, (0, -flags.shape[0] % block)).view(-1, block).any(1)

    if queries is None:
        return None if keys is None else blocks(keys)
    return blocks(queries)[:, None] if keys is None else blocks(queries)[:, None] | blocks(keys)


def layout_of(mask: Tensor, how: Selection, rule: Rule) -> BlockLayout:
    """With room for whatever the selection may have kept, which only the device knows."""
    _, heads, rows, columns = mask.shape
    room = rows * columns
    if how.diagonal is not None:  # the first row hides at least this many blocks, and each next one fewer
        hidden = max(columns - 1 + -how.diagonal // how.block, 0)
        hiding = min(hidden, rows)
        room = max(room - hiding * (2 * hidden - hiding + 1) // 2, 0)
    if how.budget == BUDGETS["keep"] and how.always is None:
        room = min(room, rows * max(math.ceil(how.amount * columns) + 1, MOST_FORCED))
    return BlockLayout._build(
        LayoutDescriptor(how.block, heads * room, *mask.shape), (mask, None, None), rule
    )


def allocate_selection(
    q: Tensor, k: Tensor, v: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    planes, block = q.shape[:2], Selection(*settings).block
    mask = q.new_empty(*planes, -(-q.shape[2] // block), -(-k.shape[2] // block), dtype=torch.bool)
    return mask, q.new_empty(planes, dtype=torch.float32), q.new_empty(planes, dtype=torch.float32)


def select(q: Tensor, k: Tensor, v: Tensor | None, *settings: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The mask, and each head's share kept and estimated error. Without v, the error is NaN."""
    how = Selection(*settings)
    mask, kept, error = allocate_selection(q, k, v, *settings)
    if v is None:
        error.fill_(math.nan)
    always = None if how.always is None else how.always.expand(mask.shape)
    choice = how.block, how.budget, how.amount, how.fill, always, how.query_padding_mask
    results = kept, None if v is None else error, mask
    run(
        _native.select_blocks,
        q.device,
        *choice,
        *results,
        how.scale,
        how.diagonal,
        how.key_padding_mask,
        q,
        k,
        v,
    )
    return mask, kept, error


define_operation(
    f"select_blocks(Tensor q, Tensor k, Tensor? v, {SELECTION}) -> (Tensor, Tensor, Tensor)",
    select,
    allocate_selection,
)
