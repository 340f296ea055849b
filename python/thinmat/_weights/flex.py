"""Reads FlexAttention's BlockMask."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from thinmat._weights.masks import BLOCK_SIZES, check_block, check_key_padding_mask, diagonal_of

SCORES_AT_A_TIME = 2**22


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """The blocks that a BlockMask lists, as [batch, heads, rows, columns]."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = torch.where(is_used, indices, columns).clamp(max=columns).long()
    mask = places.new_zeros(*counts.shape, columns + 1, dtype=torch.bool).scatter_(-1, places, True)
    mask = mask[(None,) * (4 - mask.dim())]
    return F.pad(mask[..., :columns], (0, 0, 0, rows - mask.shape[2]))


def _choose_block(sizes: tuple[int, int], block: int | None) -> int:
    if block is not None:
        check_block(block)
    choices = BLOCK_SIZES if block is None else (block,)
    fitting = [each for each in choices if sizes[0] % each == sizes[1] % each == 0]
    if not fitting:
        raise ValueError(
            f"the BlockMask's blocks are {sizes[0]} x {sizes[1]}; expected multiples of {min(choices)}"
        )
    return max(fitting)


def mask_of_flex(
    source: BlockMask, block: int | None, causal: bool, diagonal: int | None, key_padding_mask: Tensor | None
) -> tuple[Tensor, int]:
    """The mask, and the block size, with which `attention` sees just what FlexAttention would."""
    if not isinstance(source, BlockMask):
        raise TypeError(f"block_mask is a {type(source).__name__}; expected a BlockMask")
    (queries, keys), (height, width) = source.seq_lengths, source.BLOCK_SIZE
    block, diagonal = _choose_block((height, width), block), diagonal_of(causal, diagonal, queries, keys)
    rows, columns, device = -(-queries // height), -(-keys // width), source.kv_indices.device
    partial = _listed(source.kv_num_blocks, source.kv_indices, rows, columns)
    full = torch.zeros_like(partial)
    if source.full_kv_num_blocks is not None and source.full_kv_indices is not None:
        full = _listed(source.full_kv_num_blocks, source.full_kv_indices, rows, columns)

    # Full blocks need a look only where our own rules would hide something.
    doubtful = partial.clone()
    if diagonal is not None:
        last_keys = (torch.arange(1, columns + 1, device=device) * width).clamp(max=keys) - 1
        doubtful |= full & (last_keys > torch.arange(rows, device=device)[:, None] * height + diagonal)
    if key_padding_mask is not None:
        check_key_padding_mask(key_padding_mask)
        if key_padding_mask.shape != (len(full), keys):
            raise ValueError(
                f"key_padding_mask is {list(key_padding_mask.shape)}; expected {[len(full), keys]}"
            )
        padding = F.pad(~key_padding_mask, (0, -keys % width)).view(-1, 1, 1, columns, width)
        doubtful |= full & padding.any(-1)

    kept = full[..., None, None].repeat(1, 1, 1, 1, height // block, width // block)
    for places in doubtful.nonzero().split(max(1, SCORES_AT_A_TIME // (height * width))):
        if not len(places):
            break
        batch, head, row, column = places.unbind(1)
        query = (row[:, None] * height + torch.arange(height, device=device))[:, :, None]
        key = (column[:, None] * width + torch.arange(width, device=device))[:, None, :]
        exists = (query < queries) & (key < keys)
        query, key = query.clamp(max=queries - 1), key.clamp(max=keys - 1)
        theirs = exists & (
            _evaluate(source, batch, head, query, key) | full[batch, head, row, column, None, None]
        )
        ours = exists if diagonal is None else exists & (key <= query + diagonal)
        if key_padding_mask is not None:
            ours = ours & key_padding_mask[batch[:, None, None], key]
        parts = theirs.view(len(places), -1, block, width // block, block).any(4).any(2)
        differs = theirs != ours & parts.repeat_interleave(block, 1).repeat_interleave(block, 2)
        if differs.any():
            at, down, across = differs.nonzero()[0]
            raise ValueError(
                f"the BlockMask {'shows' if theirs[at, down, across] else 'hides'} key {key[at, 0, across]} "
                f"for query {query[at, down, 0]} (batch entry {batch[at]}, head {head[at]}), which "
                f"blocks of {block} with causal={bool(causal)} cannot express. Inside a block, only a causal "
                "rule and key padding can hide a score: pass them here as you will to attention, or try a "
                "smaller block"
            )
        kept[batch, head, row, column] = parts
    mask = kept.transpose(3, 4).flatten(4).flatten(2, 3)
    return mask[..., : -(-queries // block), : -(-keys // block)], block


def _evaluate(source: BlockMask, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The mask function on some blocks, as [blocks, queries, keys]."""
    query, key = query[:, :, 0], key[:, 0]

    def in_block(at: Tensor, _: Tensor, down: Tensor, across: Tensor) -> Tensor:
        return source.mask_mod(batch[at], head[at], query[at, down], key[at, across])

    return create_mask(in_block, len(batch), 1, query.shape[1], key.shape[1], batch.device)[:, 0]
