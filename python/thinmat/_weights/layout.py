"""Which blocks of a block-sparse tensor exist."""

import operator
from typing import Any, NamedTuple, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.checks import check_float_tensor, holding_its_values
from thinmat._backend.private import tree_map_only
from thinmat._backend.runtime import run
from thinmat._weights.masks import check_block, mask_of_bsr, places_of_bsr


class LayoutDescriptor(NamedTuple):
    """The fields of thin_layout. The last four are the mask's shape."""

    block: int
    capacity: int
    batch: int
    heads: int
    rows: int
    columns: int

    def slots_for(self, heads: int) -> int:
        return self.capacity * (heads if self.heads == 1 else 1)

    def heads_in(self, slots: int) -> int:
        return slots // self.capacity if self.heads == 1 and self.capacity else self.heads


class Rule(NamedTuple):
    """What a FlexAttention mask hid inside its blocks, as `attention` takes it."""

    causal: bool = False
    diagonal: int | None = None
    key_padding_mask: Tensor | None = None


class BlockLayout:
    """The blocks of a [batch, heads, M, N] tensor that exist. Make one with `from_mask` or `from_bsr`.

    Such a tensor is packed as [batch, slots, block, block], with its blocks in rising (head, row, column)
    order. `slots` is `capacity`, times the number of heads if they share a layout of one head.
    """

    _source: tuple[Any, Any, Any]  # a bool mask and two Nones, or None and two BSR arrays
    _rule: Rule
    _data: Tensor
    _descriptor: LayoutDescriptor

    def __init__(self) -> None:
        raise TypeError("make a BlockLayout with BlockLayout.from_mask or BlockLayout.from_bsr")

    @classmethod
    def from_mask(cls, mask: Tensor, block: int, *, capacity: int | None = None) -> "BlockLayout":
        """Builds a layout on the device of `mask`, [[[batch,] heads,] block rows, block columns].

        Non-zero keeps a block. `capacity` is at least the number of blocks in any batch entry. Finding it
        waits for a GPU, so pass it inside a CUDA graph. If it is too small, the CPU raises a ValueError, and
        a GPU computes NaN.
        """
        check_block(block)
        if not isinstance(mask, Tensor):
            raise TypeError(f"mask is a {type(mask).__name__}; expected a tensor")
        if not 2 <= mask.dim() <= 4 or mask.numel() == 0:
            raise ValueError(
                f"mask is {list(mask.shape)}; expected [[[batch,] heads,] block rows, block columns], none 0"
            )
        mask = holding_its_values(mask, "mask")[(None,) * (4 - mask.dim())]
        blank = torch.empty((), dtype=torch.bool, device=mask.device).expand(mask.shape)
        # This call only checks the limits.
        run(_native.build_layout, mask.device, (None, (block, 0, *mask.shape)), blank, None, None)
        with torch.inference_mode(False):  # a cached layout may later be saved for a backward pass
            kept = mask.to(torch.bool, copy=True)
        if capacity is None:
            capacity = int(torch.stack([each.count_nonzero() for each in kept]).max())
        return cls._build(
            LayoutDescriptor(int(block), operator.index(capacity), *kept.shape), (kept, None, None), Rule()
        )

    @classmethod
    def _build(cls, descriptor: LayoutDescriptor, source: tuple[Any, Any, Any], rule: Rule) -> "BlockLayout":
        layout, device = object.__new__(cls), next(each.device for each in source if each is not None)
        layout._descriptor, layout._source, layout._rule = descriptor, source, rule
        size = run(_native.build_layout, device, (None, descriptor), *source)
        with torch.inference_mode(False):
            layout._data = torch.empty(size, dtype=torch.uint8, device=device)
        run(_native.build_layout, device, (layout._data, descriptor), *source)
        return layout

    @classmethod
    def from_bsr(
        cls, crow_indices: Tensor, col_indices: Tensor, block_columns: int, block: int
    ) -> "BlockLayout":
        """From a BSR tensor's indices, so that its values are packed. A leading axis is the heads."""
        check_block(block)
        heads = (
            [(crow_indices, col_indices)]
            if crow_indices.dim() == 1
            else list(zip(crow_indices, col_indices, strict=True))
        )
        for offsets, indices in heads:
            places_of_bsr(offsets, indices, block_columns)
        starts = F.pad(crow_indices.diff().flatten().cumsum(0), (1, 0))
        shape = 1, len(heads), crow_indices.shape[-1] - 1, operator.index(block_columns)
        columns = holding_its_values(col_indices, "col_indices").flatten().clone()
        return cls._build(LayoutDescriptor(int(block), len(columns), *shape), (None, starts, columns), Rule())

    @classmethod
    def from_flex(
        cls,
        block_mask: Any,
        block: int | None = None,
        *,
        causal: bool = False,
        diagonal: int | None = None,
        key_padding_mask: Tensor | None = None,
    ) -> "BlockLayout":
        """From FlexAttention's BlockMask, which keeps these keyword arguments for `attention`.

        Raises a ValueError unless the two would see the very same scores. `block` divides the BlockMask's
        own, and by default is the largest that does. It waits for a GPU.
        """
        from thinmat._weights.flex import mask_of_flex

        layout = cls.from_mask(*mask_of_flex(block_mask, block, causal, diagonal, key_padding_mask))
        with torch.inference_mode(False):
            layout._rule = Rule(
                bool(causal), diagonal, None if key_padding_mask is None else key_padding_mask.clone()
            )
        return layout

    @property
    def block(self) -> int:
        return self._descriptor.block

    @property
    def capacity(self) -> int:
        return self._descriptor.capacity

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def mask(self) -> Tensor:
        """A copy of the bool mask, [batch, heads, block rows, block columns]."""
        mask, starts, columns = self._source
        if mask is None:
            return mask_of_bsr(starts, columns, self._descriptor.columns).view(self._descriptor[2:])
        return torch.clone(mask)

    def to(self, device: torch.device | str | int) -> "BlockLayout":
        if torch.empty(0, device=device).device == self.device:
            return self
        with torch.inference_mode(False):
            return self._build(
                self._descriptor,
                *tree_map_only(Tensor, lambda each: each.to(device), (self._source, self._rule)),
            )

    def pack(self, dense: Tensor) -> Tensor:
        """The kept blocks of a [batch, heads, M, N] tensor. Like `unpack`, it waits for a GPU."""
        block, _, _, _, rows, columns = self._descriptor
        if dense.dim() != 4 or dense.shape[2:] != (rows * block, columns * block):
            raise ValueError(
                f"dense is {list(dense.shape)}; expected [batch, heads, {rows * block}, {columns * block}]"
            )
        kept, places, slots = self._places(*dense.shape[:2])
        blocks = dense.unflatten(3, (columns, block)).unflatten(2, (rows, block)).transpose(3, 4)
        return dense.new_zeros(len(dense), slots, block, block).index_put(places, blocks[kept])

    def unpack(self, packed: Tensor) -> Tensor:
        """The [batch, heads, M, N] tensor, with zeros for absent blocks."""
        block, _, _, _, rows, columns = self._descriptor
        heads = self._descriptor.heads_in(packed.shape[1] if packed.dim() == 4 else 0)
        kept, places, slots = self._places(len(packed), heads)
        if packed.shape[1:] != (slots, block, block):
            raise ValueError(f"packed is {list(packed.shape)}; expected [batch, {slots}, {block}, {block}]")
        blocks = packed.new_zeros(*kept.shape, block, block).index_put((kept,), packed[places])
        return blocks.transpose(3, 4).reshape(len(packed), heads, rows * block, columns * block)

    def _places(self, batch: int, heads: int) -> tuple[Tensor, tuple[Tensor, Tensor], int]:
        """The broadcast mask, the batch entry and slot of each of its blocks, and the number of slots."""
        mask = self.mask
        if mask.shape[0] not in (1, batch) or mask.shape[1] not in (1, heads):
            raise ValueError(
                f"the batch and heads are {[batch, heads]}; the layout is for {list(mask.shape[:2])}"
            )
        numbers = mask.flatten(1).cumsum(1).view(mask.shape) - 1
        if numbers.max() >= self.capacity:
            raise ValueError(f"the mask has more blocks than the capacity, {self.capacity}")
        if mask.shape[1] == 1:
            numbers = numbers + self.capacity * torch.arange(heads, device=self.device)[:, None, None]
        kept = mask.expand(batch, heads, -1, -1)
        return kept, (kept.nonzero()[:, 0], numbers.expand_as(kept)[kept]), self._descriptor.slots_for(heads)

    def __repr__(self) -> str:
        shape = list(self._descriptor[2:])
        return f"BlockLayout({shape}, block={self.block}, capacity={self.capacity}, device={self.device})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return restore_layout, (2, tuple(self._descriptor), self._source, tuple(self._rule))


def check_on_device_of(layout: BlockLayout, tensor: Tensor, name: str) -> None:
    if tensor.device != layout.device:
        raise ValueError(f"{name} is on {tensor.device}, and the layout is on {layout.device}")


def check_operand(tensor: Tensor, name: str, layout: BlockLayout) -> None:
    if not isinstance(layout, BlockLayout):
        raise TypeError(f"layout is a {type(layout).__name__}; expected a BlockLayout")
    check_float_tensor(tensor, name)
    check_on_device_of(layout, tensor, name)


def restore_layout(version: int, *fields: Any) -> BlockLayout:
    """Users' pickles name this function, so its arguments can never change."""
    if version == 1:
        mask, block, capacity = fields
        return BlockLayout.from_mask(mask, block, capacity=capacity)
    if version != 2:
        raise ValueError(f"the layout has version {version}, and this release reads 1 and 2; upgrade thinmat")
    descriptor, source, rule = fields
    if source[0] is not None and source[0].shape != descriptor[2:]:
        raise ValueError(f"the layout's mask is {list(source[0].shape)}; expected {list(descriptor[2:])}")
    return BlockLayout._build(LayoutDescriptor(*descriptor), source, Rule(*rule))
