"""Well-known attention patterns, as bool masks [blocks, blocks] on the CPU, for `BlockLayout.from_mask`.

Every size counts blocks. Stack masks to give heads different ones. `causal` keeps the lower triangle of
blocks; to hide later tokens inside the diagonal blocks too, pass `causal` to the operation.
"""

import itertools
import random
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

__all__ = ["bigbird", "fixed", "longformer", "sliding_window", "variable"]


def _check_count(name: str, count: int, least: int, blocks: int) -> None:
    if not least <= count <= blocks:
        raise ValueError(f"{name} is {count}; expected {least} up to the {blocks} blocks of a row")


def _windows(blocks: int, sizes: Sequence[int]) -> Tensor:
    if not sizes or min(sizes) < 1:
        raise ValueError(f"the windows are {list(sizes)}; expected at least one, each of 1 block or more")
    mask, start = torch.zeros(blocks, blocks, dtype=torch.bool, device="cpu"), 0
    for size in itertools.chain(sizes, itertools.repeat(sizes[-1])):
        if start >= blocks:
            break
        mask[start : start + size, start : start + size] = True
        start += size
    return mask


def _add_random(mask: Tensor, count: int, only_earlier: bool, generator: random.Random | None) -> None:
    _check_count("the number of random blocks", count, 0, len(mask))
    generator = generator or random.Random(0)
    for row in range(len(mask) if count else 0):
        choices = row + 1 if only_earlier else len(mask)
        mask[row, generator.sample(range(choices), min(count, choices))] = True


def _finish(mask: Tensor, global_blocks: Iterable[int], global_rows: bool, causal: bool) -> Tensor:
    """Global blocks past the end are left out, so that one list serves every length."""
    places = [place for place in global_blocks if place < len(mask)]
    if min(places, default=0) < 0:
        raise ValueError(f"a global block is {min(places)}; expected 0 or more")
    mask[:, places] = True
    if global_rows:
        mask[places] = True
    return mask.tril() if causal else mask


def sliding_window(blocks: int, window: int = 3, *, causal: bool = False) -> Tensor:
    """A band that reaches window // 2 blocks to each side of the diagonal."""
    _check_count("the window", window, 1, blocks)
    return (
        torch.ones(blocks, blocks, dtype=torch.bool, device="cpu")
        .triu(-(window // 2))
        .tril(0 if causal else window // 2)
    )


def longformer(
    blocks: int, window: int = 3, *, global_blocks: Iterable[int] = (0,), causal: bool = False
) -> Tensor:
    """The band, and whole rows and columns at `global_blocks`."""
    return _finish(sliding_window(blocks, window), global_blocks, True, causal)


def bigbird(
    blocks: int,
    window: int = 3,
    *,
    global_count: int = 1,
    random_count: int = 1,
    causal: bool = False,
    generator: random.Random | None = None,
) -> Tensor:
    """The band, the first rows and columns, and random columns. With no `generator` they never change."""
    _check_count("the number of global blocks", global_count, 0, blocks)
    mask = sliding_window(blocks, window)
    _add_random(mask, random_count, causal, generator)
    return _finish(mask, range(global_count), True, causal)


def fixed(
    blocks: int,
    window: int = 4,
    *,
    global_count: int = 1,
    shift: int = 0,
    global_rows: bool = False,
    causal: bool = False,
) -> Tensor:
    """The Sparse Transformer's: square windows, whose last `global_count` columns every row sees.

    `shift` moves those columns earlier by that many times their number. `global_rows` adds their rows.
    """
    if global_count < 1 or window % global_count:
        raise ValueError(
            f"the window, {window}, is not a multiple of the number of global blocks, {global_count}"
        )
    _check_count("the number of global blocks", global_count, 1, blocks)
    mask = _windows(blocks, [window])
    if not 0 <= shift < window // global_count:
        raise ValueError(f"shift is {shift}; expected 0 to {window // global_count - 1}")
    starts = (
        min(start + window - (1 + shift) * global_count, blocks - global_count)
        for start in range(0, blocks, window)
    )
    return _finish(mask, (start + at for start in starts for at in range(global_count)), global_rows, causal)


def variable(
    blocks: int,
    windows: Sequence[int] = (4,),
    *,
    global_blocks: Iterable[int] = (0,),
    random_count: int = 0,
    global_rows: bool = False,
    causal: bool = False,
    generator: random.Random | None = None,
) -> Tensor:
    """Square windows of the listed sizes, the last repeating, with global columns and random ones."""
    mask = _windows(blocks, windows)
    _add_random(mask, random_count, False, generator)
    return _finish(mask, global_blocks, global_rows, causal)
