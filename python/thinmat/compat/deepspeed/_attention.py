"""DeepSpeed's attention modules."""

from typing import Any

import torch
from torch import distributed, nn

from thinmat._block_layout import BlockLayout, check_block
from thinmat._block_ops import block_matmul
from thinmat.compat.deepspeed._configs import FixedSparsityConfig, SparsityConfig
from thinmat.compat.deepspeed.softmax import check_mask_mode, masked_softmax

CACHED_LAYOUTS = 64


def check_heads(layout_heads: int, model_heads: int) -> None:
    if layout_heads not in (1, model_heads):
        raise ValueError(f"the sparsity config has {layout_heads} heads, and the model has {model_heads}")


def _as_matrix(mask: torch.Tensor | None, name: str) -> torch.Tensor | None:
    if mask is None or mask.dim() <= 2:
        return mask
    if sum(size > 1 for size in mask.shape[:-1]) > 1:
        raise ValueError(f"{name} is {list(mask.shape)}; expected a matrix, apart from axes of size 1")
    return mask.flatten(0, -2)


class SparseSelfAttention(nn.Module):
    """Attention on [batch, heads, length, size], over the config's layout cropped to the length.

    A "unidirectional" config is causal between blocks only. To be causal inside them, pass an `attn_mask`.
    """

    master_layout: torch.Tensor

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

    def get_layout(self, length: int) -> torch.Tensor:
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
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        rpe: torch.Tensor | None = None,
        key_padding_mask: torch.Tensor | None = None,
        attn_mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if query.dim() != 4:
            raise ValueError(f"query is {list(query.shape)}; expected [batch, heads, length, size]")
        if key.shape != query.shape and key.shape == query.mT.shape:
            key = key.mT
        if key.shape != query.shape or value.shape != query.shape:
            shapes = [list(each.shape) for each in (query, key, value)]
            raise ValueError(f"query, key and value are {shapes}; expected one shape")
        layout = self._layout_for(query.shape[2], query.device)
        scores = block_matmul(query, key, layout, "sdd", trans_b=True)
        key_padding = _as_matrix(key_padding_mask, "key_padding_mask"), self.key_padding_mask_mode
        attention = _as_matrix(attn_mask, "attn_mask"), self.attn_mask_mode
        weights = masked_softmax(scores, layout, query.shape[3] ** -0.5, rpe, key_padding, attention)
        return block_matmul(weights, value, layout, "dsd")


class BertSparseSelfAttention(nn.Module):
    """BERT's self-attention, without dropout. It takes the config's positions, and at least 2048."""

    def __init__(self, config: Any, sparsity_config: SparsityConfig | None = None) -> None:
        super().__init__()
        hidden, self.num_attention_heads = config.hidden_size, config.num_attention_heads
        if hidden % self.num_attention_heads:
            raise ValueError(
                f"the hidden size, {hidden}, is not a multiple of the {self.num_attention_heads} heads"
            )
        self.attention_head_size, self.all_head_size = hidden // self.num_attention_heads, hidden
        self.query, self.key, self.value = (nn.Linear(hidden, hidden) for _ in range(3))
        sparsity_config = sparsity_config or FixedSparsityConfig(num_heads=4)
        check_heads(sparsity_config.num_heads, self.num_attention_heads)
        length = max(2048, getattr(config, "max_position_embeddings", 0))
        self.sparse_self_attention = SparseSelfAttention(
            sparsity_config, max_seq_length=length + -length % sparsity_config.block
        )

    def transpose_for_scores(self, x: torch.Tensor) -> torch.Tensor:
        return x.reshape(*x.shape[:-1], self.num_attention_heads, self.attention_head_size).transpose(1, 2)

    def forward(self, hidden_states: torch.Tensor, attention_mask: torch.Tensor | None) -> torch.Tensor:
        """`attention_mask` is added to each key's scores."""
        operands = (
            self.transpose_for_scores(layer(hidden_states)) for layer in (self.query, self.key, self.value)
        )
        context: torch.Tensor = self.sparse_self_attention(*operands, key_padding_mask=attention_mask)
        return context.transpose(1, 2).flatten(2)
