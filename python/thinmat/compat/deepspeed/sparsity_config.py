"""DeepSpeed's sparsity configs, over thinmat.patterns. Sizes count blocks."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinmat import patterns

# DeepSpeed draws from the functions of `random`, so `random.seed` must give its layouts.
_GLOBAL_GENERATOR: Any = random


def _check_attention(attention: str, horizontal: bool = False) -> None:
    if attention not in ("unidirectional", "bidirectional"):
        raise ValueError(f"attention is {attention!r}; expected 'unidirectional' or 'bidirectional'")
    if horizontal and attention == "unidirectional":
        raise ValueError("horizontal global attention needs bidirectional attention")


def _global_blocks(starts: Sequence[int], ends: Sequence[int] | None, blocks: int = 0) -> list[int]:
    if ends is None:
        return list(starts)
    if len(starts) != len(ends) or any(start >= end for start, end in zip(starts, ends, strict=True)):
        raise ValueError(
            f"global blocks start at {list(starts)} and end at {list(ends)}; each start needs a later end"
        )
    return [
        place for start, end in zip(starts, ends, strict=True) for place in range(start, min(end, blocks))
    ]


class SparsityConfig:
    """The base class. A subclass defines `make_layout(seq_len)`, to give int64 [heads, blocks, blocks]."""

    def __init__(self, num_heads: int, block: int = 16, different_layout_per_head: bool = False) -> None:
        self.num_heads, self.block = num_heads, block
        self.different_layout_per_head = different_layout_per_head
        self.num_layout_heads = num_heads if different_layout_per_head else 1

    def setup_layout(self, seq_len: int) -> Tensor:
        """An all-zero layout."""
        if seq_len % self.block:
            raise ValueError(
                f"the sequence length, {seq_len}, is not a multiple of the block size, {self.block}"
            )
        blocks = seq_len // self.block
        return torch.zeros(self.num_heads, blocks, blocks, dtype=torch.int64, device="cpu")

    def check_and_propagate_first_head_layout(self, layout: Tensor) -> Tensor:
        """Copies head 0 to the others, unless heads differ."""
        if not self.different_layout_per_head:
            layout[1:] = layout[0]
        return layout

    def make_layout(self, seq_len: int) -> Tensor:
        layout = self.setup_layout(seq_len)
        for head in range(self.num_layout_heads):
            layout[head] = self._pattern(layout.shape[1], head)
        return self.check_and_propagate_first_head_layout(layout)

    def _pattern(self, blocks: int, head: int) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} does not define make_layout")


class DenseSparsityConfig(SparsityConfig):
    """Every block."""

    def make_layout(self, seq_len: int) -> Tensor:
        return self.setup_layout(seq_len).fill_(1)


class FixedSparsityConfig(SparsityConfig):
    """`thinmat.patterns.fixed`, with heads taking the global patterns in turn."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_local_blocks: int = 4,
        num_global_blocks: int = 1,
        attention: str = "bidirectional",
        horizontal_global_attention: bool = False,
        num_different_global_patterns: int = 1,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        _check_attention(attention, horizontal_global_attention)
        if num_global_blocks < 1 or num_local_blocks % num_global_blocks:
            raise ValueError(
                f"num_local_blocks, {num_local_blocks}, is not a multiple of "
                f"num_global_blocks, {num_global_blocks}"
            )
        if num_different_global_patterns > 1 and not different_layout_per_head:
            raise ValueError("several global patterns need different_layout_per_head")
        if not 1 <= num_different_global_patterns <= (most := num_local_blocks // num_global_blocks):
            raise ValueError(
                f"num_different_global_patterns is {num_different_global_patterns}; expected 1 to {most}"
            )
        self.num_local_blocks, self.num_global_blocks = num_local_blocks, num_global_blocks
        self.attention, self.horizontal_global_attention = attention, horizontal_global_attention
        self.num_different_global_patterns = num_different_global_patterns

    def _pattern(self, blocks: int, head: int) -> Tensor:
        return patterns.fixed(
            blocks,
            self.num_local_blocks,
            global_count=self.num_global_blocks,
            shift=head % self.num_different_global_patterns,
            global_rows=self.horizontal_global_attention,
            causal=self.attention == "unidirectional",
        )


class VariableSparsityConfig(SparsityConfig):
    """`thinmat.patterns.variable`."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_random_blocks: int = 0,
        local_window_blocks: Sequence[int] = (4,),
        global_block_indices: Sequence[int] = (0,),
        global_block_end_indices: Sequence[int] | None = None,
        attention: str = "bidirectional",
        horizontal_global_attention: bool = False,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        _check_attention(attention, horizontal_global_attention)
        _global_blocks(global_block_indices, global_block_end_indices)
        self.num_random_blocks, self.local_window_blocks = num_random_blocks, list(local_window_blocks)
        self.global_block_indices = list(global_block_indices)
        self.global_block_end_indices = global_block_end_indices
        self.attention, self.horizontal_global_attention = attention, horizontal_global_attention

    def _pattern(self, blocks: int, head: int) -> Tensor:
        return patterns.variable(
            blocks,
            self.local_window_blocks,
            global_blocks=_global_blocks(self.global_block_indices, self.global_block_end_indices, blocks),
            random_count=self.num_random_blocks,
            generator=_GLOBAL_GENERATOR,
            global_rows=self.horizontal_global_attention,
            causal=self.attention == "unidirectional",
        )


class BigBirdSparsityConfig(SparsityConfig):
    """`thinmat.patterns.bigbird`."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_random_blocks: int = 1,
        num_sliding_window_blocks: int = 3,
        num_global_blocks: int = 1,
        attention: str = "bidirectional",
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        _check_attention(attention)
        self.num_random_blocks, self.num_sliding_window_blocks = num_random_blocks, num_sliding_window_blocks
        self.num_global_blocks, self.attention = num_global_blocks, attention

    def _pattern(self, blocks: int, head: int) -> Tensor:
        return patterns.bigbird(
            blocks,
            self.num_sliding_window_blocks,
            global_count=self.num_global_blocks,
            random_count=self.num_random_blocks,
            generator=_GLOBAL_GENERATOR,
            causal=self.attention == "unidirectional",
        )


class BSLongformerSparsityConfig(SparsityConfig):
    """`thinmat.patterns.longformer`."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_sliding_window_blocks: int = 3,
        global_block_indices: Sequence[int] = (0,),
        global_block_end_indices: Sequence[int] | None = None,
        attention: str = "bidirectional",
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        _check_attention(attention)
        _global_blocks(global_block_indices, global_block_end_indices)
        self.num_sliding_window_blocks, self.attention = num_sliding_window_blocks, attention
        self.global_block_indices = list(global_block_indices)
        self.global_block_end_indices = global_block_end_indices

    def _pattern(self, blocks: int, head: int) -> Tensor:
        return patterns.longformer(
            blocks,
            self.num_sliding_window_blocks,
            global_blocks=_global_blocks(self.global_block_indices, self.global_block_end_indices, blocks),
            causal=self.attention == "unidirectional",
        )


class LocalSlidingWindowSparsityConfig(SparsityConfig):
    """`thinmat.patterns.sliding_window`."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        num_sliding_window_blocks: int = 3,
        attention: str = "unidirectional",
    ) -> None:
        super().__init__(num_heads, block)
        _check_attention(attention)
        self.num_sliding_window_blocks, self.attention = num_sliding_window_blocks, attention

    def _pattern(self, blocks: int, head: int) -> Tensor:
        return patterns.sliding_window(
            blocks, self.num_sliding_window_blocks, causal=self.attention == "unidirectional"
        )
