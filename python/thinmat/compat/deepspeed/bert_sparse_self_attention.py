"""DeepSpeed's sparse self-attention for BERT."""

from typing import Any

from torch import Tensor, nn

from thinmat.compat.deepspeed.sparse_self_attention import SparseSelfAttention
from thinmat.compat.deepspeed.sparsity_config import FixedSparsityConfig, SparsityConfig


def check_heads(layout_heads: int, model_heads: int) -> None:
    if layout_heads not in (1, model_heads):
        raise ValueError(f"the sparsity config has {layout_heads} heads, and the model has {model_heads}")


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

    def transpose_for_scores(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], self.num_attention_heads, self.attention_head_size).transpose(1, 2)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
        """`attention_mask` is added to each key's scores."""
        operands = (
            self.transpose_for_scores(layer(hidden_states)) for layer in (self.query, self.key, self.value)
        )
        context: Tensor = self.sparse_self_attention(*operands, key_padding_mask=attention_mask)
        return context.transpose(1, 2).flatten(2)
