"""A BlockLayout's memory, and what it remembers."""

import io
import pickle
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

import thinmat
from block_reference import masked_softmax, random_mask
from thinmat import BlockLayout

SHOWN = (torch.arange(128) < 100)[None]


def largest_allocation(make):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        make()
    return max((event.self_cpu_memory_usage for event in profile.events()), default=0)


def test_memory_follows_the_blocks():
    assert (
        largest_allocation(lambda: BlockLayout.from_bsr(torch.arange(2049), torch.arange(2048), 2048, 64))
        < 100 * 2048
    )
    mask = torch.eye(512, dtype=torch.bool)
    assert largest_allocation(lambda: BlockLayout.from_mask(mask, 64)) <= 512 * 512


def test_the_limit_is_checked_before_anything_large_is_made():
    with pytest.raises(RuntimeError, match="at most 65536"):
        BlockLayout.from_mask(torch.ones(()).expand(1 << 20, 1 << 20), 16)
    with pytest.raises(RuntimeError, match="at most 65536"):
        BlockLayout.from_bsr(torch.arange(3), torch.arange(2), 1 << 40, 16)


def test_bsr_arrays_give_the_layout_of_their_mask(device):
    mask = random_mask(5, 7).to(device)
    mask = torch.stack([mask, mask.flip(0)])
    sparse = mask.float().to_sparse_csr()
    layout = BlockLayout.from_bsr(sparse.crow_indices(), sparse.col_indices(), 7, 16)
    a, b = torch.randn(1, 2, 80, 16, device=device), torch.randn(1, 2, 16, 112, device=device)
    for each in (layout, pickle.loads(pickle.dumps(layout)), layout.to("cpu").to(device)):
        assert torch.equal(each.mask[0], mask)
        assert torch.equal(
            *(thinmat.block_matmul(a, b, one, "sdd") for one in (each, BlockLayout.from_mask(mask, 16)))
        )


def causal_layout():
    mask = create_block_mask(lambda _, __, query, key: (query >= key) & (key < 100), 1, 1, 128, 128, "cpu")
    return BlockLayout.from_flex(mask, 64, causal=True, key_padding_mask=SHOWN)


def saved_and_loaded(layout):
    torch.save(layout, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize(
    "make",
    [
        causal_layout,
        lambda: saved_and_loaded(causal_layout()),
        lambda: torch.load(Path(__file__).parent / "data/layout_v2.pt"),
    ],
)
def test_a_layout_from_flex_keeps_its_rule(make):
    layout, (q, k, v) = make(), torch.randn(3, 1, 1, 128, 16)
    weights = masked_softmax(q.double() @ k.double().mT / 4, SHOWN.expand(128, -1).tril())
    for got in (
        thinmat.attention(q, k, v, layout),
        thinmat.attention(q, k, v, layout, causal=True, key_padding_mask=SHOWN),
    ):
        torch.testing.assert_close(got, (weights @ v.double()).float())
    scores = thinmat.block_matmul(q, k, layout, "sdd", trans_b=True)
    torch.testing.assert_close(
        layout.unpack(thinmat.block_softmax(scores, layout, scale=0.25)), weights.float()
    )
    with pytest.raises(ValueError, match="causal with 0"):
        thinmat.attention(q, k, v, layout, causal=True, diagonal=5)


@pytest.mark.parametrize("size", [16, 20, 64])
def test_values_may_have_another_size_than_keys(device, size):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    q, k, v = (torch.randn(1, 2, 40, each).to(device, dtype).requires_grad_() for each in (24, 24, size))
    got = thinmat.attention(q, k, v, BlockLayout.from_mask(torch.ones(3, 3, device=device), 16))
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    for ours, theirs in zip(
        (got, *torch.autograd.grad(got.sum(), (q, k, v))),
        (expected, *torch.autograd.grad(expected.sum(), (q, k, v))),
        strict=True,
    ):
        torch.testing.assert_close(ours.double(), theirs.double(), atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize(
    "pattern", [thinmat.patterns.bigbird, lambda blocks: thinmat.patterns.variable(blocks, random_count=2)]
)
def test_a_random_pattern_does_not_depend_on_the_process(pattern):
    first, state = pattern(30), random.getstate()
    assert torch.equal(pattern(30), first)
    assert random.getstate() == state
