"""Block-sparse attention beside dense attention, autotuned FlexAttention and FlashAttention-4."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import thinmat
from thinmat._bench.case import Case, Contest, trying_a_peer
from thinmat._reference import attention_error
from thinmat._weights.masks import BLOCK_SIZES

LEAST_PEER_BLOCK = 64
ENTRY_BYTES = 8  # a layout lists each block by row and by column

Attend = Callable[..., Tensor]


class Operation(NamedTuple):
    """As in thinmat-bench. The heads that share a key head also share a mask."""

    block: int
    pattern: str
    heads: int = 16
    key_heads: int = 16
    with_backward: bool = False


def make_mask(operation: Operation, case: Case) -> Tensor:
    """BigBird spends half of a row on a window, and has two global rows and columns."""
    rows, columns = (-(-tokens // operation.block) for tokens in (case.out, case.inputs))
    kept = round(case.density * columns)
    if operation.pattern == "window":
        return thinmat.patterns.sliding_window(rows, kept).to(case.device).expand(1, operation.heads, -1, -1)
    fixed = torch.zeros(rows, columns, dtype=torch.bool)
    if operation.pattern == "bigbird":
        fixed = thinmat.patterns.bigbird(rows, kept // 2, global_count=2, random_count=0)
    merits, counts = torch.rand(1, operation.key_heads, rows, columns), torch.tensor(kept)
    if operation.pattern == "causal":
        merits, fixed = merits.tril(), torch.eye(rows, dtype=torch.bool)
        counts = (case.density * torch.arange(1, rows + 1)[:, None]).round()
    ranks = (merits + fixed).argsort(descending=True).argsort()
    mask: Tensor = ((ranks < counts) | fixed).to(case.device)
    return mask.repeat_interleave(operation.heads // operation.key_heads, 1)


def _dense(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """Of PyTorch's kernels, cuDNN's is the fastest on Hopper, but FlashAttention's splits a long cache."""
    is_hopper = q.is_cuda and torch.cuda.get_device_capability(q.device)[0] >= 9
    backend = SDPBackend.FLASH_ATTENTION if q.shape[2] == 1 else SDPBackend.CUDNN_ATTENTION
    with sdpa_kernel(backend) if is_hopper else contextlib.nullcontext():
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def _listed(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's number of blocks, and their columns."""
    return mask.sum(-1).int(), mask.int().argsort(dim=-1, descending=True, stable=True).int()


@functools.cache
def _compiled_flex() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")


def flex_for(mask: Tensor, block: int) -> Attend:
    """Every block is listed as full, which spares FlexAttention its mask function."""
    from torch.nn.attention.flex_attention import BlockMask

    lists = *_listed(torch.zeros_like(mask)), *_listed(mask)
    return partial(_compiled_flex(), block_mask=BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=block))


def flash_for(mask: Tensor, block: int, causal: bool, size: int) -> Attend:
    """FlashAttention-4's block-sparse kernel. Only the causal diagonal is listed as needing a mask."""
    flash = importlib.import_module("flash_attn.cute")
    cut = mask & torch.eye(*mask.shape[2:], dtype=torch.bool, device=mask.device) & causal
    width = block if size <= 128 else 64  # its tiles for large heads do not divide 128 keys
    cut, whole = (each.repeat_interleave(block // width, -1) for each in (cut, mask & ~cut))
    lists = flash.block_sparsity.BlockSparseTensorsTorch(
        *_listed(cut), *_listed(whole), block_size=(block, width)
    )

    def attend(*operands: Tensor) -> Tensor:
        by_token = (each.transpose(1, 2) for each in operands)
        o: Tensor = flash.flash_attn_func(*by_token, causal=causal, block_sparse_tensors=lists)[0]
        return o.transpose(1, 2)

    return attend


def call(attend: Attend, operands: list[Tensor], grad: Tensor | None) -> tuple[Tensor, ...]:
    if grad is None:
        return (attend(*operands),)
    leaves = [each.detach().requires_grad_() for each in operands]
    o = attend(*leaves)
    return o.detach(), *torch.autograd.grad(o, leaves, grad)


def _add_peers(
    contest: Contest, operation: Operation, mask: Tensor, operands: list[Tensor], grad: Tensor | None
) -> None:
    if operation.pattern == "random":
        contest.peers["FlexAttention"] = [partial(call, flex_for(mask, operation.block), operands, grad)]
        contest.peers["FlexAttention"][0]()  # compiles and tunes
    if grad is None and all(map(importlib.util.find_spec, ("flash_attn", "flash_attn.cute"))):
        with trying_a_peer("FlashAttention-4"):
            block, causal = operation.block, operation.pattern == "causal"
            flash = flash_for(mask, block, causal, operands[0].shape[3])
            if not attention_error((flash(*operands),), operands, None, mask[0, -1], block, causal) <= 2:
                raise ValueError("its result is wrong")
            contest.peers["FlashAttention-4"] = [partial(flash, *operands)]


def prepare(operation: Operation, case: Case) -> Contest:
    """The operands outgrow the cache. But one query reads only the kept keys, so there layouts take turns."""
    block, causal, is_decoding = operation.block, operation.pattern == "causal", case.out == 1
    q = case.randn(1, operation.heads, case.out, case.tokens)
    k, v = (case.randn(1, operation.key_heads, case.inputs, case.tokens) for _ in range(2))
    operands, grad = [q, k, v], torch.randn_like(q) if operation.with_backward else None
    size = (2 if grad is None else 4) * (q.nbytes + k.nbytes * (case.density if is_decoding else 1))
    masks = [make_mask(operation, case) for _ in (case.cold_copies(int(size)) if is_decoding else range(1))]
    layouts = [thinmat.BlockLayout.from_mask(mask, block) for mask in masks]
    attend = partial(thinmat.attention, causal=causal, kernel=case.kernel)
    ours = [partial(call, partial(attend, layout=layout), operands, grad) for layout in layouts]
    with thinmat.record_kernels() as kernels:
        results = ours[0]()
    contest = Contest(
        kernel=kernels[-1],
        error=attention_error(results, operands, grad, masks[0][0, -1], block, causal),
        bytes=size,
        multiply_adds=(2 if grad is None else 7)
        * layouts[0].capacity
        * block
        * min(block, case.out)
        * case.tokens,
        sparse=ours,
        dense=[partial(call, partial(_dense, causal=causal), operands, grad)],
    )
    contest.dense[0]()  # tunes
    if case.with_peers and case.device.type == "cuda" and block >= LEAST_PEER_BLOCK and not is_decoding:
        _add_peers(contest, operation, masks[0], operands, grad)
    return contest


def prepare_layout(operation: Operation, case: Case) -> Contest:
    """A model has just made its mask, so that is left in the cache."""
    mask = make_mask(operation, case)
    build = partial(thinmat.BlockLayout.from_mask, mask, operation.block, capacity=int(mask.sum()))
    with thinmat.record_kernels() as kernels:
        layout = build()
    q, k, v = (case.randn(1, operation.heads, case.out, case.tokens) for _ in range(3))
    return Contest(
        kernel=kernels[-1],
        error=attention_error(
            (thinmat.attention(q, k, v, layout),), [q, k, v], None, mask[0, -1], operation.block, False
        ),
        bytes=mask.nbytes + 2 * ENTRY_BYTES * layout.capacity,
        multiply_adds=0,
        sparse=[build],
        dense=[],
    )


_ATTENTION = {
    f"attention{block}_{pattern}_{name}": Operation(block, pattern, with_backward=name == "step")
    for block in BLOCK_SIZES
    for pattern in ("random", "window", "bigbird")
    for name in ("forward", "step")
} | {
    "attention128_video_forward": Operation(128, "video", 12, 12),
    "attention64_video_forward": Operation(64, "video", 12, 12),
    "attention128_causal_forward": Operation(128, "causal"),
    "attention64_decode_forward": Operation(64, "decode", 32, 8),
}

OPERATIONS: dict[str, Callable[[Case], Contest]] = {
    **{name: partial(prepare, operation) for name, operation in _ATTENTION.items()},
    "attention64_video_layout": partial(prepare_layout, _ATTENTION["attention64_video_forward"]),
}
