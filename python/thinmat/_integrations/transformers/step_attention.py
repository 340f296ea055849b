"""A decode step's attention: one query on the whole cache, under the model's own mask.

PyTorch's kernels that take a mask walk a head's keys in one thread block, and take up to twelve times as long
as two plain products. cuDNN's are fast, but it compiles for most of a second at each new length.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from thinmat._ops.attention import MAX_HEAD_SIZE
from thinmat._weights.layout import BlockLayout, LayoutDescriptor

BLOCK = 64  # a cache has a multiple of this many places
# On an H200, the kernel and compiled products both take 7 us for 192 places. The kernel does for 1,088 too.
# Packed layers gain from it at any length, since the next one fetches its weights meanwhile.
LEAST_DENSE_PLACES = 512


def layout_for(places: int, device: torch.device, is_packed: bool) -> BlockLayout | None:
    """One that keeps every block, where thinmat's attention kernel should serve."""
    if device.type != "cuda" or (places < LEAST_DENSE_PLACES and not is_packed):
        return None
    mask = torch.ones(1, places // BLOCK, dtype=torch.bool, device=device)
    try:
        return BlockLayout.from_mask(mask, BLOCK, capacity=mask.numel())
    except RuntimeError:  # a dense model may run on a GPU that is too old for them
        return None


def _blocks_of(layout: BlockLayout) -> int:
    """From a tensor's shape, since the compiler would take the layout's own number for a constant."""
    kept: Tensor = layout._source[0]
    return kept.shape[3]


def _fits_kernel(layout: BlockLayout, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> bool:
    has_types = q.dtype == k.dtype == v.dtype != torch.float32 and mask.dtype == torch.bool
    has_size = q.shape[3] == v.shape[3] <= MAX_HEAD_SIZE and q.shape[3] % 8 == 0
    return has_types and has_size and k.shape[2] == mask.shape[3] == _blocks_of(layout) * BLOCK


def _by_kernel(layout: BlockLayout, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    blocks, real = _blocks_of(layout), mask[:, 0, 0].expand(len(q), -1)
    descriptor = LayoutDescriptor(BLOCK, capacity=blocks, batch=1, heads=1, rows=1, columns=blocks)
    o: Tensor = torch.ops.thinmat.attention(q, k, v, real, layout._data, descriptor, scale, None, None)[0]
    return o


def _by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Heads that share keys become the rows of one product."""
    queries, keys = q.reshape(len(q) * k.shape[1], -1, q.shape[3]), k.flatten(0, 1).mT
    is_narrow = q.is_cuda and q.dtype != torch.float32
    scores = torch.bmm(queries, keys, torch.float32) if is_narrow else queries.float() @ keys.float()
    scores = scores.view(len(q), k.shape[1], -1, k.shape[2]) * scale
    scores = torch.where(mask, scores, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).to(v.dtype) @ v


def _attend(
    layout: BlockLayout | None,
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    is_plain = all(options.get(name) is None for name in ("position_bias", "softcap", "s_aux"))
    is_shared = attention_mask is not None and attention_mask.shape[1] == 1
    if q.shape[2] != 1 or not is_plain or not is_shared or options.get("dropout"):
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    scale = options.get("scaling") or q.shape[3] ** -0.5
    if layout is not None and _fits_kernel(layout, q, k, v, attention_mask):
        o = _by_kernel(layout, q, k, v, attention_mask, scale)
    else:
        o = _by_products(q, k, v, attention_mask, scale)
    return o.reshape(len(q), 1, q.shape[1], -1), None


@contextlib.contextmanager
def in_place_of_sdpa(layout: BlockLayout | None) -> Iterator[None]:
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:  # it is the user's own
        yield
        return
    ALL_ATTENTION_FUNCTIONS["sdpa"] = functools.partial(_attend, layout)
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
