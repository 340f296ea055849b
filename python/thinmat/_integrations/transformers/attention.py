"""An implementation for the attention interface of transformers."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from thinmat._backend.runtime import note_kernel
from thinmat._ops.attention import attention
from thinmat._weights.layout import BlockLayout
from thinmat._weights.masks import check_block

CACHED_LAYOUTS = 64

# What some models ask of their attention, and the fused kernels cannot do.
UNSUPPORTED = ("dropout", "softcap", "s_aux", "position_bias", "head_mask")


def register_attention(name: str, pattern: Callable[[int], torch.Tensor], block: int = 64) -> None:
    """Lets a transformers model take `attn_implementation=name`, and attend by a block pattern.

    `pattern(blocks)` gives a mask [[heads,] blocks, blocks], as those of `thinmat.patterns` do, and is called
    once for each length. The model's causal rule and padding apply on top of it. A step of one token, as in
    decoding, attends densely to the whole cache.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    check_block(block)
    if not callable(pattern):
        raise TypeError(f"pattern is a {type(pattern).__name__}; expected a function of the number of blocks")
    taken = AttentionInterface().get(name)
    if name == "eager" or not name.isidentifier() or not isinstance(taken, PatternAttention | None):
        raise ValueError(
            f"the name {name!r} is not free; expected an identifier that transformers does not use"
        )
    AttentionInterface.register(name, PatternAttention(pattern, block))
    AttentionMaskInterface.register(name, describe_mask)


def describe_mask(**request: Any) -> torch.Tensor | None:
    """For the fused kernels: which of the keys so far are real, [batch, keys], or None if all keys are.

    Anything else gets the token-by-token mask of dense attention, which has four axes.
    """
    from transformers import masking_utils

    queries = request["q_length"] if "q_length" in request else len(request["cache_position"])
    if queries == 1:
        return masking_utils.sdpa_mask(**request)
    rule, padding = request.get("mask_function"), request.get("attention_mask")
    if rule is masking_utils.bidirectional_mask_function:
        return padding
    if rule is not masking_utils.causal_mask_function or request.get("kv_offset"):
        request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return masking_utils.sdpa_mask(**request)
    keys = queries + int(request["q_offset"] if "q_offset" in request else request["cache_position"][0])
    if padding is not None:
        return None if keys == request["kv_length"] and padding.all() else padding[:, :keys]
    if keys == request["kv_length"]:
        return None
    return torch.ones(request["batch_size"], keys, dtype=torch.bool, device=request.get("device"))


class PatternAttention:
    def __init__(self, pattern: Callable[[int], torch.Tensor], block: int) -> None:
        self.pattern, self.block = pattern, block
        self.layout_for = torch.compiler.disable(functools.lru_cache(CACHED_LAYOUTS)(self._make_layout))

    def _make_layout(self, first_row: int, blocks: int, device: torch.device) -> BlockLayout:
        mask = self.pattern(blocks)
        if not isinstance(mask, torch.Tensor) or mask.shape[-2:] != (blocks, blocks):
            given = list(mask.shape) if isinstance(mask, torch.Tensor) else f"a {type(mask).__name__}"
            raise ValueError(f"pattern({blocks}) gave {given}; expected a mask [[heads,] {blocks}, {blocks}]")
        return BlockLayout.from_mask(mask[..., first_row:, :].to(device), self.block)

    def __call__(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        for option in UNSUPPORTED:
            if isinstance(given := options.get(option), torch.Tensor) or given:
                raise NotImplementedError(f"this model's attention uses {option}, which thinmat's lacks")
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            raise NotImplementedError("a pattern is for self-attention, and this model has cross-attention")
        if query.shape[2] == 1 or (attention_mask is not None and attention_mask.dim() == 4):
            return _attend_densely(module, query, key, value, attention_mask, **options)

        keys = key.shape[2] if attention_mask is None else attention_mask.shape[1]
        causal = (
            getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        )
        if keys < query.shape[2] or (not causal and keys != query.shape[2]):
            raise NotImplementedError(
                f"a pattern is for self-attention, not {query.shape[2]} queries on {keys} keys"
            )
        # A later chunk of a prompt may start inside a block row.
        first_row, lead = divmod(keys - query.shape[2], self.block)
        output = attention(
            F.pad(query, (0, 0, lead, 0)) if lead else query,
            key[:, :, :keys],
            value[:, :, :keys],
            self.layout_for(first_row, -(-keys // self.block), query.device),
            causal,
            key_padding_mask=attention_mask,
            scale=options.get("scaling"),
        )
        return output[:, :, lead:].transpose(1, 2).contiguous(), None


def _attend_densely(
    module: torch.nn.Module, query: torch.Tensor, *operands: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    note_kernel("dense")
    if not torch.compiler.is_compiling() and query.shape[2] > 1:
        warnings.warn(
            "a layer has its own token-by-token mask, such as a sliding window or packed sequences, "
            "so it attends densely and ignores the pattern",
            stacklevel=1,
        )
    return sdpa_attention_forward(module, query, *operands, **options)
