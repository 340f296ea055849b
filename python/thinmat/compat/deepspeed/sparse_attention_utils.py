"""DeepSpeed's helpers for converting a BERT or RoBERTa of transformers."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinmat._weights.masks import check_block
from thinmat.compat.deepspeed.bert_sparse_self_attention import BertSparseSelfAttention, check_heads
from thinmat.compat.deepspeed.sparsity_config import SparsityConfig


def _base_of(model: Any) -> tuple[Any, int]:
    """The BertModel or RobertaModel, and how many rows of its position table precede position 0."""
    for name, reserved in ("bert", 0), ("roberta", 2):
        if hasattr(model, name):
            return getattr(model, name), reserved
        if getattr(getattr(model, "config", None), "model_type", None) == name:
            return model, reserved
    raise ValueError(f"model is a {type(model).__name__}; expected a BERT or a RoBERTa")


class TransformersSelfAttention(BertSparseSelfAttention):
    """The same layer, with the arguments and results that transformers' BertAttention expects."""

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, *_: object, **__: object
    ) -> Any:
        mask = attention_mask
        if mask is not None and not isinstance(mask, Tensor):
            raise TypeError(
                "sparse attention needs a model loaded with attn_implementation 'sdpa' or 'eager'"
            )
        if mask is not None and mask.dim() == 4:
            if (
                mask.shape[2] > 1
                and mask.stride(2)
                and not torch.equal(mask, mask[:, :1, :1].expand_as(mask))
            ):
                raise ValueError(
                    "the attention mask differs from query to query, and this layer takes only key padding"
                )
            mask = mask[:, 0, 0]
        if mask is not None and not mask.is_floating_point():
            mask = torch.where(mask.bool(), 0.0, -torch.inf)
        return super().forward(hidden_states, mask), None


class SparseAttentionUtils:
    """Models are changed in place, and returned."""

    @staticmethod
    def extend_position_embedding(model: Any, max_position: int) -> Any:
        """Repeats the learned positions until there are `max_position`."""
        base, reserved = _base_of(model)
        embeddings, table = base.embeddings, base.embeddings.position_embeddings
        old = table.weight.detach()
        if max_position <= (known := len(old) - reserved):
            raise ValueError(f"max_position is {max_position}, and the model already has {known} positions")
        new = torch.cat(
            [old[:reserved], old[reserved + torch.arange(max_position, device=old.device) % known]]
        )
        table.weight = nn.Parameter(new, table.weight.requires_grad)
        table.num_embeddings = model.config.max_position_embeddings = len(new)
        if hasattr(embeddings, "position_ids"):
            embeddings.position_ids = torch.arange(len(new), device=old.device)[None]
        if hasattr(embeddings, "token_type_ids"):
            embeddings.token_type_ids = embeddings.token_type_ids.new_zeros(1, len(new))
        return model

    @staticmethod
    def update_tokenizer_model_max_length(tokenizer: Any, max_position: int) -> Any:
        tokenizer.model_max_length = tokenizer.init_kwargs["model_max_length"] = max_position
        return tokenizer

    @staticmethod
    def replace_model_self_attention_with_sparse_self_attention(
        model: Any, max_position: int, sparsity_config: SparsityConfig | None = None
    ) -> Any:
        """Extends the position table too, if it is shorter than `max_position`."""
        base, reserved = _base_of(model)
        _check_convertible(model.config, sparsity_config)
        if max_position + reserved > len(base.embeddings.position_embeddings.weight):
            SparseAttentionUtils.extend_position_embedding(model, max_position)
        SparseAttentionUtils.replace_self_attention_layer_with_sparse_self_attention_layer(
            model.config, base.encoder.layer, sparsity_config
        )
        return model

    @staticmethod
    def replace_self_attention_layer_with_sparse_self_attention_layer(
        config: Any, layers: Iterable[Any], sparsity_config: SparsityConfig | None = None
    ) -> Iterable[Any]:
        """The new layers share the old ones' projections."""
        _check_convertible(config, sparsity_config)
        for layer in layers:
            old = layer.attention.self
            is_stock = type(layer.attention).__module__.startswith("transformers.")
            new = (TransformersSelfAttention if is_stock else BertSparseSelfAttention)(
                config, sparsity_config
            )
            new.query, new.key, new.value = old.query, old.key, old.value
            new.sparse_self_attention.to(old.query.weight.device)
            layer.attention.self = new.train(old.training)
        return layers

    @staticmethod
    def pad_to_block_size(
        block_size: int,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        pad_token_id: int,
        model_embeddings: Any,
    ) -> tuple[Any, ...]:
        """Pads on the right. Returns the number of tokens added, and then the five tensors."""
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None:
            raise ValueError("input_ids and inputs_embeds are both None")
        pad_len = -tokens.shape[1] % block_size

        def padded(tensor: Tensor | None, value: int) -> Tensor | None:
            return tensor if tensor is None or not pad_len else F.pad(tensor, (0, pad_len), value=value)

        if inputs_embeds is not None and pad_len:
            padding = torch.full((len(tokens), pad_len), pad_token_id, device=tokens.device)
            inputs_embeds = torch.cat([inputs_embeds, model_embeddings(padding)], dim=-2)
        return (
            pad_len,
            padded(input_ids, pad_token_id),
            padded(attention_mask, 0),
            padded(token_type_ids, 0),
            padded(position_ids, pad_token_id),
            inputs_embeds,
        )

    @staticmethod
    def unpad_sequence_output(pad_len: int, sequence_output: Tensor) -> Tensor:
        return sequence_output[:, :-pad_len] if pad_len > 0 else sequence_output


def _check_convertible(config: Any, sparsity_config: SparsityConfig | None) -> None:
    """Comes before any change, so that a refused model is left as it was."""
    if getattr(config, "is_decoder", False) or getattr(config, "position_embedding_type", None) not in (
        None,
        "absolute",
    ):
        raise ValueError("only an encoder with absolute positions can be converted")
    if sparsity_config is not None:
        check_block(sparsity_config.block)
    check_heads(4 if sparsity_config is None else sparsity_config.num_heads, config.num_attention_heads)
