"""DeepSpeed's attention module."""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from thinmat._ops.attention import MAX_HEAD_SIZE, attention
from thinmat._ops.block import block_matmul
from thinmat._weights.layout import BlockLayout
from thinmat._weights.masks import check_block
from thinmat.compat.deepspeed.softmax import check_mask_mode, masked_softmax
from thinmat.compat.deepspeed.sparsity_config import SparsityConfig

CACHED_LAYOUTS = 64


def _as_matrix(mask: Tensor | None, name: str) -> Tensor | None:
    if mask is None or mask.dim() <= 2:
        return mask
    if sum(size > 1 for size in mask.shape[:-1]) > 1:
        raise ValueError(f"{name} is {list(mask.shape)}; expected a matrix, apart from axes of size 1")
    return mask.flatten(0, -2)


def _may_read(mask: Tensor) -> bool:
    """Looking at a mask's values waits for its device, which a trace or a CUDA graph cannot do."""
    return not torch.compiler.is_compiling() and not (
        mask.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def _shown_by(mask: Tensor, mode: str) -> Tensor | None:
    """A bool mask with the same effect, if there is one."""
    if mode == "mul":
        return mask != 0
    only_hides = mask.is_floating_point() and _may_read(mask) and ((mask == 0) | mask.isneginf()).all()
    return mask == 0 if only_hides else None


def _fused_options(
    query: Tensor, key_padding: tuple[Tensor | None, str], by_token: tuple[Tensor | None, str]
) -> dict[str, Any] | None:
    """The options with which the fused kernels compute the same thing, or None if they cannot."""
    batch, _, length, size = query.shape
    stays_wide = query.is_cuda and query.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
    if size % 8 or not 0 < size <= MAX_HEAD_SIZE or stays_wide:
        return None
    options: dict[str, Any] = {}
    if (mask := key_padding[0]) is not None:
        fits = mask.shape in ((batch, length), (1, length), (length,))
        if not fits or (shown := _shown_by(mask, key_padding[1])) is None:
            return None
        options["key_padding_mask"] = shown.expand(batch, length)
    if (mask := by_token[0]) is not None:
        if mask.shape != (length, length) or not _may_read(mask):
            return None
        if (shown := _shown_by(mask, by_token[1])) is None or not shown.equal(torch.ones_like(shown).tril()):
            return None
        options["causal"] = True
    return options


class SparseSelfAttention(nn.Module):
    """Attention on [batch, heads, length, size], over the config's layout cropped to the length.

    A "unidirectional" config is causal token by token. The fused kernels run unless there is an `rpe`, a mask
    that adds finite values, or an `attn_mask` that is not causal.
    """

    master_layout: Tensor

    def __init__(
        self,
        sparsity_config: SparsityConfig,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "mul",
        max_seq_length: int = 2048,
    ) -> None:
        super().__init__()
        self.sparsity_config = sparsity_config
        check_block(self.sparsity_config.block)
        check_mask_mode(key_padding_mask_mode)
        check_mask_mode(attn_mask_mode)
        self.key_padding_mask_mode, self.attn_mask_mode = key_padding_mask_mode, attn_mask_mode
        self.register_buffer("master_layout", self.sparsity_config.make_layout(max_seq_length))
        self._need_layout_synchronization = True
        self._layouts: dict[tuple[int, torch.device], BlockLayout] = {}

    def get_layout(self, length: int) -> Tensor:
        """The first call gives every rank the layout of rank 0, since random patterns would differ."""
        if self._need_layout_synchronization and distributed.is_available() and distributed.is_initialized():
            distributed.broadcast(self.master_layout, src=0)
            self._need_layout_synchronization = False
        block = self.sparsity_config.block
        if length % block:
            raise ValueError(f"the sequence length, {length}, is not a multiple of the block size, {block}")
        if length > (most := self.master_layout.shape[-1] * block):
            raise ValueError(f"the sequence length, {length}, is above max_seq_length, {most}")
        return self.master_layout[..., : length // block, : length // block].cpu()

    def _layout_for(self, length: int, device: torch.device) -> BlockLayout:
        if (length, device) not in self._layouts:
            if len(self._layouts) == CACHED_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
            self._layouts[length, device] = BlockLayout.from_mask(
                self.get_layout(length).to(device), self.sparsity_config.block
            )
        return self._layouts[length, device]

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        self._layouts.clear()
        super()._load_from_state_dict(*arguments, **keywords)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        if query.dim() != 4:
            raise ValueError(f"query is {list(query.shape)}; expected [batch, heads, length, size]")
        if key.shape != query.shape and key.shape == query.mT.shape:
            key = key.mT
        if key.shape != query.shape or value.shape != query.shape:
            shapes = [list(each.shape) for each in (query, key, value)]
            raise ValueError(f"query, key and value are {shapes}; expected one shape")
        layout = self._layout_for(query.shape[2], query.device)
        key_padding = _as_matrix(key_padding_mask, "key_padding_mask"), self.key_padding_mask_mode
        by_token = _as_matrix(attn_mask, "attn_mask"), self.attn_mask_mode
        causal = getattr(self.sparsity_config, "attention", None) == "unidirectional"
        if rpe is None and (options := _fused_options(query, key_padding, by_token)) is not None:
            options.setdefault("causal", causal)
            output: Tensor = attention(query, key, value, layout, **options)
            return output.contiguous()
        scores = block_matmul(query, key, layout, "sdd", trans_b=True)
        weights = masked_softmax(scores, layout, query.shape[3] ** -0.5, rpe, key_padding, by_token, causal)
        return block_matmul(weights, value, layout, "dsd")
