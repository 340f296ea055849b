"""Block-sparse attention beside dense cuDNN, and on random layouts also beside autotuned FlexAttention."""

import contextlib
import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import thinmat
from thinmat._bench.case import Case, Contest
from thinmat._reference import attention_error
from thinmat._weights.masks import BLOCK_SIZES

HEADS = 16
LEAST_FLEX_BLOCK = 64

Attend = Callable[..., Tensor]


def make_mask(pattern: str, blocks: int, density: float, device: torch.device) -> Tensor:
    """As in thinmat-bench. BigBird spends half of a row on a window, and has two global rows and columns."""
    kept = round(density * blocks)
    if pattern == "window":
        return thinmat.patterns.sliding_window(blocks, kept).to(device).expand(1, HEADS, -1, -1)
    fixed = torch.zeros(blocks, blocks, dtype=torch.bool)
    if pattern == "bigbird":
        fixed = thinmat.patterns.bigbird(blocks, kept // 2, global_count=2, random_count=0)
    merits = torch.rand(1, HEADS, blocks, blocks, device=device) + (fixed := fixed.to(device))
    return torch.zeros_like(merits, dtype=torch.bool).scatter_(-1, merits.topk(kept).indices, True) | fixed


def _dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    has_cudnn = q.is_cuda and torch.cuda.get_device_capability(q.device)[0] >= 9
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if has_cudnn else contextlib.nullcontext():
        return F.scaled_dot_product_attention(q, k, v)


@functools.cache
def _compiled_flex() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")


def flex_for(mask: Tensor, block: int) -> Attend:
    """Every block is listed as full, which spares FlexAttention its mask function."""
    from torch.nn.attention.flex_attention import BlockMask

    counts, order = mask.sum(-1).int(), mask.int().argsort(dim=-1, descending=True, stable=True).int()
    none = torch.zeros_like(counts), torch.zeros_like(order)
    return partial(
        _compiled_flex(), block_mask=BlockMask.from_kv_blocks(*none, counts, order, BLOCK_SIZE=block)
    )


def call(attend: Attend, operands: list[Tensor], grad: Tensor | None) -> tuple[Tensor, ...]:
    if grad is None:
        return (attend(*operands),)
    leaves = [each.detach().requires_grad_() for each in operands]
    o = attend(*leaves)
    return o.detach(), *torch.autograd.grad(o, leaves, grad)


def prepare(block: int, pattern: str, with_backward: bool, case: Case) -> Contest:
    """The operands outgrow the cache, so they need no copies."""
    operands = [case.randn(1, HEADS, case.out, case.tokens) for _ in range(3)]
    grad = torch.randn_like(operands[0]) if with_backward else None
    mask = make_mask(pattern, case.out // block, case.density, case.device)
    layout = thinmat.BlockLayout.from_mask(mask, block)
    ours = partial(call, partial(thinmat.attention, layout=layout, kernel=case.kernel), operands, grad)
    with thinmat.record_kernels() as kernels:
        results = ours()
    contest = Contest(
        kernel=kernels[-1],
        error=attention_error(results, operands, grad, mask[0, -1]),
        bytes=(8 if with_backward else 4) * operands[0].nbytes,
        multiply_adds=(7 if with_backward else 2) * layout.capacity * block**2 * case.tokens,
        sparse=[ours],
        dense=[partial(call, _dense, operands, grad)],
    )
    if case.with_peers and case.device.type == "cuda" and pattern == "random" and block >= LEAST_FLEX_BLOCK:
        contest.peers["FlexAttention"] = [partial(call, flex_for(mask, block), operands, grad)]
    for rival in contest.dense, *contest.peers.values():
        rival[0]()  # compiles and tunes
    return contest


OPERATIONS: dict[str, Callable[[Case], Contest]] = {
    f"attention{block}_{pattern}_{name}": partial(prepare, block, pattern, name == "step")
    for block in BLOCK_SIZES
    for pattern in ("random", "window", "bigbird")
    for name in ("forward", "step")
}
