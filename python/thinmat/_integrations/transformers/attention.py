"""An implementation for the attention interface of transformers."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinmat._backend.private import constant_when_compiled
from thinmat._backend.runtime import note_kernel
from thinmat._ops.attention import attention
from thinmat._weights.layout import BlockLayout
from thinmat._weights.masks import check_block

CACHED_LAYOUTS = 64
LEAST_CAUSAL_BLOCKS = 64

# What some models ask of their attention, and the fused kernels cannot do.
UNSUPPORTED = ("dropout", "softcap", "s_aux", "position_bias", "head_mask")


def register_attention(name: str, pattern: Callable[[int], torch.Tensor], block: int = 64) -> None:
    """Lets a transformers model take `attn_implementation=name`, and attend by a block pattern.

    `pattern(blocks)` gives a mask [[heads,] blocks, blocks], as those of `thinmat.patterns` do. Blocks count
    from each sequence's first real token, and the model's causal rule and padding apply on top. In a causal
    model a token sees the same keys however long the sequence is, so decoding matches the forward pass.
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
    rule, padding = request.get("mask_function"), request.get("attention_mask")
    if rule is masking_utils.bidirectional_mask_function and queries > 1:
        return padding
    is_plain = rule is masking_utils.causal_mask_function and not request.get("kv_offset")
    if queries == 1 or not is_plain:
        request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        mask: Any = masking_utils.sdpa_mask(**request)
        return mask[:, 0, 0] if is_plain else mask  # type: ignore[no-any-return]
    keys = queries + int(request["q_offset"] if "q_offset" in request else request["cache_position"][0])
    if padding is not None:
        return None if keys == request["kv_length"] and padding.all() else padding[:, :keys]
    if keys == request["kv_length"]:
        return None
    return torch.ones(request["batch_size"], keys, dtype=torch.bool, device=request.get("device"))


class PatternAttention:
    def __init__(self, pattern: Callable[[int], Tensor], block: int) -> None:
        self.pattern, self.block = functools.lru_cache(CACHED_LAYOUTS)(pattern), block
        self.cached_mask = functools.lru_cache(4)(self._make_causal_mask)
        self.layout_for = torch.compiler.disable(functools.lru_cache(CACHED_LAYOUTS)(self._make_layout))
        self.spans_of = torch.compiler.disable(self._find_spans)
        self.spans: tuple[Any, ...] = (None,)

    def _ask(self, blocks: int, needed: int) -> Tensor:
        mask = self.pattern(blocks)
        if (
            not isinstance(mask, Tensor)
            or mask.dim() not in (2, 3)
            or not mask.shape[-1] == mask.shape[-2] >= needed
        ):
            given = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
            raise ValueError(f"pattern({blocks}) gave {given}; expected a mask [[heads,] {blocks}, {blocks}]")
        return mask[(None,) * (3 - mask.dim())][:, :needed, :needed] != 0

    def _make_causal_mask(self, blocks: int, device: torch.device) -> Tensor:
        """A row must not depend on the length, which decoding does not know. So the first 64 rows are those
        of pattern(64), the next 64 those of pattern(128), and so on by doubling."""
        bands, first, end = [], 0, LEAST_CAUSAL_BLOCKS
        while first < blocks:
            band = self._ask(end, min(end, blocks))[:, first:]
            bands.append(F.pad(band, (0, blocks - band.shape[2])))
            first, end = end, 2 * end
        return torch.cat(bands, 1).to(device)

    @constant_when_compiled
    def causal_mask(self, blocks: int, device: torch.device) -> Tensor:
        return self.cached_mask(blocks, device)

    def _make_layout(self, first_row: int, blocks: int, causal: bool, device: torch.device) -> BlockLayout:
        mask = self.cached_mask(blocks, device) if causal else self._ask(blocks, blocks).to(device)
        return BlockLayout.from_mask(mask[:, first_row:], self.block)

    def _find_spans(self, real: Tensor, causal: bool) -> dict[tuple[int, int], list[int]]:
        """The sequences, by the keys that their blocks cover. This waits for a GPU, but all layers share
        it."""
        if self.spans[0] is not real or self.spans[1] != causal:
            spans, keys = defaultdict(list), real.shape[1]
            edges = torch.stack([real.int().argmax(1), keys - real.flip(1).int().argmax(1)], 1)
            for sequence, (start, end) in enumerate(edges.tolist()):
                spans[start, keys if causal else min(end + (start - end) % self.block, keys)].append(sequence)
            self.spans = real, causal, spans
        return self.spans[2]  # type: ignore[no-any-return]

    def _seen_by_new_token(self, real: Tensor) -> Tensor:
        """[batch, heads, 1, keys], with no wait, so that a decoding step can be compiled and captured."""
        places = torch.arange(real.shape[1], device=real.device)
        blocks = (places - real.int().argmax(1, keepdim=True)).clamp(min=0) // self.block
        mask = self.causal_mask(-(-int(real.shape[1]) // self.block), real.device)
        seen = mask[:, (blocks * real).amax(1, keepdim=True), blocks] & real
        return seen.transpose(0, 1)[:, :, None]

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, real: Tensor | None, causal: bool, scale: float | None
    ) -> Tensor:
        # A later chunk of a prompt may start inside a block row.
        first_row, lead = divmod(k.shape[2] - q.shape[2], self.block)
        layout = self.layout_for(first_row, -(-k.shape[2] // self.block), causal, q.device)
        q = F.pad(q, (0, 0, lead, 0)) if lead else q
        return attention(q, k, v, layout, causal, key_padding_mask=real, scale=scale)[:, :, lead:]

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
        if attention_mask is not None and attention_mask.dim() == 4:
            return _attend_densely(module, query, key, value, attention_mask, **options)
        if query.shape[2] == 1:
            real = (
                torch.ones_like(key[:, 0, :, 0], dtype=torch.bool)
                if attention_mask is None
                else attention_mask
            )
            return _attend_densely(module, query, key, value, self._seen_by_new_token(real), **options)

        keys = key.shape[2] if attention_mask is None else attention_mask.shape[1]
        causal = (
            getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        )
        if keys < query.shape[2] or (not causal and keys != query.shape[2]):
            raise NotImplementedError(
                f"a pattern is for self-attention, not {query.shape[2]} queries on {keys} keys"
            )
        causal, scale, past = bool(causal), options.get("scaling"), keys - query.shape[2]
        spans = {} if attention_mask is None else self.spans_of(attention_mask, causal)
        if attention_mask is None or list(spans) == [(0, keys)]:
            output = self._attend(query, key[:, :, :keys], value[:, :, :keys], attention_mask, causal, scale)
        else:
            output = query.new_zeros(*query.shape[:3], value.shape[3])
            for (start, end), members in spans.items():
                own, seen = slice(max(start - past, 0), end - past), slice(start, end)
                operands = query[members, :, own], key[members, :, seen], value[members, :, seen]
                output[members, :, own] = self._attend(
                    *operands, attention_mask[members, seen], causal, scale
                ).to(output.dtype)
        return output.transpose(1, 2).contiguous(), None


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
