"""Block sparsity: linear layers beside F.linear and PyTorch's BSR, products beside the dense one of the same
sizes, and softmax beside a copy of as many bytes."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import thinmat
from thinmat._bench.case import Case, Contest, trying_a_peer
from thinmat._bench.linear import contest_of
from thinmat._reference import product_error, softmax_error
from thinmat._weights.masks import BLOCK_SIZES

SAMPLED_LINES = 4


def _prepare_linear(case: Case, block: int) -> Contest:
    x, pattern = case.randn(case.tokens, case.inputs), f"block{block}"
    weight = thinmat.prune(case.randn(case.out, case.inputs), pattern, sparsity=1 - case.density)
    contest = contest_of(case, x, weight, pattern)
    if case.with_peers:
        # It waits for the GPU, so no CUDA graph can hold it, and it is timed by the wall clock.
        with trying_a_peer("PyTorch's BSR product"):
            packed = thinmat.pack(weight, pattern)
            calls = [partial(F.linear, x, packed.to_bsr()) for _ in contest.sparse]
            calls[0]()
            contest.torch_sparse = calls
    return contest


def _random_layout(case: Case, block: int) -> thinmat.BlockLayout:
    rows, columns = case.out // block, case.inputs // block
    order = torch.randperm(rows * columns, device=case.device).view(rows, columns)
    return thinmat.BlockLayout.from_mask(order < round(case.density * rows * columns), block)


def _sampled_lines(layout: thinmat.BlockLayout) -> list[tuple[int, torch.Tensor]]:
    """Some block rows that are not empty, and the slots of each."""
    rows = layout.mask[0, 0].nonzero()[:, 0]
    return [(int(row), (rows == row).nonzero()[:, 0]) for row in rows[:: -(-len(rows) // SAMPLED_LINES)]]


def _side_by_side(blocks: torch.Tensor) -> torch.Tensor:
    return blocks.transpose(0, 1).flatten(1)


def _prepare_product(case: Case, block: int, mode: str) -> Contest:
    layout = _random_layout(case, block)
    packed = case.randn(1, layout.capacity, block, block)
    out, inputs, tokens = case.out, case.inputs, case.tokens
    a = packed if mode == "dsd" else case.randn(1, 1, *((out, tokens) if mode == "sdd" else (tokens, out)))
    b = (
        packed
        if mode == "dds"
        else case.randn(1, 1, *((tokens, inputs) if mode == "sdd" else (inputs, tokens)))
    )
    call = partial(thinmat.block_matmul, a, b, layout, mode, kernel=case.kernel)
    with thinmat.record_kernels() as kernels:
        c = call()
    left, right = (layout.unpack(each)[0, 0] if each is packed else each[0, 0] for each in (a, b))
    if mode == "sdd":
        kept = layout.mask[0, 0].repeat_interleave(block, 1)
        checks = [
            (_side_by_side(c[0, slots]), left[row * block : (row + 1) * block], right.T[kept[row]])
            for row, slots in _sampled_lines(layout)
        ]
    else:
        checks = [(c[0, 0], left, right.T)]
    return Contest(
        kernel=kernels[-1],
        error=torch.tensor([product_error(*check) for check in checks]).max().item(),
        bytes=a.nbytes + b.nbytes + c.nbytes,
        multiply_adds=tokens * packed.numel(),
        sparse=[call],
        dense=[partial(torch.mm, left, right)],
    )


def _prepare_softmax(case: Case, block: int, backward: bool) -> Contest:
    if case.kernel:
        raise ValueError("--kernel does not apply to softmax")
    layout = _random_layout(case, block)
    x, grad = case.randn(2, 1, layout.capacity, block, block)
    call = partial(thinmat.block_softmax, x, layout)
    if backward:
        x = call()
        call = partial(
            torch.ops.thinmat.block_softmax_backward, x, grad, layout._data, layout._descriptor, 1.0
        )
    with thinmat.record_kernels() as kernels:
        result = call()
    lines = [
        [_side_by_side(each[0, slots]) for each in (result, x, grad)] for _, slots in _sampled_lines(layout)
    ]
    errors = [softmax_error(got, given, own if backward else None) for got, given, own in lines]
    source, target = case.randn(2, x.numel() * (2 + backward) // 2)
    return Contest(
        kernel=kernels[-1],
        error=torch.stack(errors).max().item(),
        bytes=2 * source.nbytes,
        multiply_adds=0,
        sparse=[call],
        dense=(),
        peers={"copy": [partial(target.copy_, source)]},
    )


_KINDS: dict[str, Callable[..., Contest]] = {
    "linear": _prepare_linear,
    **{mode: partial(_prepare_product, mode=mode) for mode in ("sdd", "dsd", "dds")},
    "softmax": partial(_prepare_softmax, backward=False),
    "softmax_backward": partial(_prepare_softmax, backward=True),
}

OPERATIONS: dict[str, Callable[[Case], Contest]] = {
    f"block{block}_{kind}": partial(prepare, block=block)
    for block in BLOCK_SIZES
    for kind, prepare in _KINDS.items()
}
