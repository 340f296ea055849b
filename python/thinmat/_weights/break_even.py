"""Whether a block weight is sparse enough to beat the dense product (src/block/break_even.c)."""

import math
from collections.abc import Sequence

import torch

from thinmat._backend import _native
from thinmat._backend.runtime import DTYPE_CODES
from thinmat._weights.formats import Blocks
from thinmat._weights.masks import BLOCK_SIZES
from thinmat._weights.packed import PackedWeight, pack

# A GPU's 16-bit time over dense, at the number of tokens where that is worst, is fitted to random layers as
#     fixed + per_in / in + per_out / out + density * (slope + crowding / out * in / (in + 2000)).
# The worst is at a few hundred tokens, where a layer with few rows has too few tiles to fill the GPU.
_WORST_TIME = {  # fixed, per_in, per_out, slope, crowding
    16: (0.45, 450, 0, 4.06, 6320),
    32: (0.28, 360, 0, 2.4, 8060),  # the slope was fitted as 2.0, at which a large layer met 0.9x dense
    64: (0.43, 160, 430, 0.93, 5840),
    128: (0.53, 380, 80, 0.26, 10420),
}
_LEAST_SIDE = 512  # a layer with both sides under this takes about as long as a launch, packed or not


def share_for_any_batch(block: int, rows: int, columns: int) -> float:
    """The share of empty blocks at which a 16-bit layer on a GPU loses at no number of tokens."""
    if max(rows, columns) < _LEAST_SIDE:
        return 0
    fixed, per_in, per_out, slope, crowding = _WORST_TIME[block]
    spare = 1 - fixed - per_in / columns - per_out / rows
    return 1 - max(spare, 0) / (slope + crowding / rows * columns / (columns + 2000))


def share_needed(block: int, shape: Sequence[int], dtype: torch.dtype, on_gpu: bool) -> float:
    """The share of a layer's blocks that must be empty for it to be packed."""
    needed = _native.break_even(on_gpu, DTYPE_CODES[dtype], block)[0]
    return max(needed, share_for_any_batch(block, *shape)) if on_gpu and dtype != torch.float32 else needed


def _assess(weight: PackedWeight) -> tuple[float, float, float]:
    """The share of its blocks that is empty, the share that must be, and the relative time of a kept
    value."""
    descriptor = weight._descriptor
    places = math.prod(descriptor.format.stored_shapes(descriptor.rows, descriptor.columns, 0)[1])
    needed = share_needed(descriptor.pattern, weight.shape, weight.dtype, weight.is_cuda)
    cost = _native.break_even(weight.is_cuda, descriptor.dtype_code, descriptor.pattern)[1]
    return 1 - descriptor.blocks / places, needed, cost


def below_break_even(weight: PackedWeight) -> str | None:
    """Words for a report, if a block weight has too few empty blocks to beat dense."""
    if not isinstance(kind := weight._descriptor.format, Blocks):
        return None
    empty, needed, _ = _assess(weight)
    words = (
        f"{empty:.0%} of its blocks of {kind.code} are empty, which is below the break-even of {needed:.0%}"
    )
    return f"{words} on {weight.device.type}" if empty < needed else None


def best_block_pattern(weight: torch.Tensor) -> str | None:
    """The one that should be fastest, or else the nearest to its break-even. None if no block is empty."""
    ranks: dict[str, tuple[bool, float]] = {}
    for block in BLOCK_SIZES if weight.numel() else ():
        empty, needed, cost = _assess(packed := pack(weight, f"block{block}"))
        if not empty:
            break
        ranks[packed.pattern] = (True, needed - empty) if empty < needed else (False, (1 - empty) * cost)
    return min(reversed(ranks), key=ranks.__getitem__, default=None)
