"""thinmat.attention against dense attention in fp64."""

import math
import random

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import thinmat
from thinmat import BlockLayout, patterns
from thinmat.compat import deepspeed

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def dtype_for(device):
    return torch.float16 if device.type == "cuda" else torch.float32


def randn(device, *shape, dtype=None):
    return torch.randn(shape, device=device, dtype=dtype or dtype_for(device), requires_grad=True)


def seen_by(layout, queries, keys, diagonal=None, key_padding_mask=None):
    seen = layout.mask.repeat_interleave(layout.block, 2).repeat_interleave(layout.block, 3)[
        ..., :queries, :keys
    ]
    seen = seen if diagonal is None else seen.tril(diagonal)
    return seen if key_padding_mask is None else seen & key_padding_mask[:, None, None]


def dense_attention(q, k, v, seen, scale=None):
    k, v = (each.double().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[3] ** -0.5)
    is_blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & ~is_blind, -math.inf)
    return scores.softmax(-1) * ~is_blind @ v, scores.logsumexp(-1).masked_fill(is_blind[..., 0], -math.inf)


def assert_close(got, expected, dtype=None):
    tolerance = TOLERANCES[dtype or got.dtype]
    torch.testing.assert_close(got.double(), expected.double(), atol=tolerance, rtol=tolerance)


def check_with_gradients(results, expected, leaves):
    slopes = [torch.randn_like(each) for each in results]
    gradients = (torch.autograd.grad(each, leaves, slopes) for each in (results, expected))
    for got, exact in zip(results, expected, strict=True):
        assert_close(got, exact, leaves[0].dtype)
    for got, exact in zip(*gradients, strict=True):
        size = exact.abs().max().clamp(min=1)
        assert_close(got / size, exact / size)


ARRANGEMENTS = [
    lambda x: x,
    lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    lambda x: x.mT.contiguous().mT,
    lambda x: x[:1].expand_as(x),
    lambda x: x[:, :1].expand_as(x),
    lambda x: torch.cat([x, x], 3)[..., 1 : x.shape[3] + 1],
]


@pytest.mark.parametrize("seed", range(100))
def test_any_call_matches_fp64(device, seed):
    chooser = random.Random(seed)

    def pick(*choices):
        return chooser.choice(choices)

    block, size = pick(16, 32, 64, 128), pick(8, 24, 64, 96, 128, 136, 256)
    dtype = pick(torch.float16, torch.bfloat16, dtype_for(device))
    batch, key_heads, group = pick(1, 2), pick(1, 2), pick(1, 3)
    queries, keys = (pick(1, 2 * block, *chooser.sample(range(2, 2 * block + 90), 6)) for _ in range(2))
    leaves = [randn(device, batch, key_heads * group, queries, size, dtype=dtype)]
    leaves += [randn(device, batch, key_heads, keys, size, dtype=dtype) for _ in range(2)]
    arrangements = [pick(*ARRANGEMENTS) for _ in leaves]
    shape = pick(1, batch), pick(1, key_heads * group), -(-queries // block), -(-keys // block)
    layout = BlockLayout.from_mask(torch.rand(shape, device=device) < pick(0.3, 0.8), block)
    causal, scale = pick(False, True), pick(None, 0.05)
    diagonal = pick(None, 0, -3, 10**12) if causal else None
    padding = pick(None, torch.rand(batch, keys, device=device) < 0.7)

    def operands():
        return [arrange(leaf) for arrange, leaf in zip(arrangements, leaves, strict=True)]

    options = {"diagonal": diagonal, "key_padding_mask": padding, "scale": scale}
    results = thinmat.attention(*operands(), layout, causal, return_lse=True, **options)
    if causal:
        diagonal = keys - queries if diagonal is None else min(diagonal, keys)
    expected = dense_attention(*operands(), seen_by(layout, queries, keys, diagonal, padding), scale)
    check_with_gradients(results, expected, leaves)


@pytest.mark.parametrize("block", [16, 64, 128])
def test_empty_rows_and_wholly_hidden_first_blocks(device, block):
    q, k, v = (randn(device, 1, 1, 3 * block, 64) for _ in range(3))
    layout = BlockLayout.from_mask(torch.tensor([[0, 0, 0], [1, 1, 0], [1, 1, 1]], device=device), block)
    padding = torch.arange(3 * block, device=device)[None] >= 2 * block
    o, lse = thinmat.attention(q, k, v, layout, key_padding_mask=padding, return_lse=True)
    assert not o[:, :, : 2 * block].any()
    assert lse[:, :, : 2 * block].isneginf().all()
    check_with_gradients(
        (o, lse), dense_attention(q, k, v, seen_by(layout, None, None, None, padding)), (q, k, v)
    )


@pytest.mark.parametrize("block", [16, 64, 128])
def test_tails_and_absent_blocks_are_never_read(device, block):
    length = 2 * block + 5
    memory = torch.full((4, 1, 2, 3 * block, 64), math.nan, device=device, dtype=dtype_for(device))
    q, k, v, slope = (each.normal_() for each in memory[..., :length, :])
    layout = BlockLayout.from_mask(torch.tensor([[1, 0, 1]] * 3, device=device), block)
    leaves = [each.clone().requires_grad_() for each in (q, k, v)]
    expected = dense_attention(*leaves, seen_by(layout, length, length))[0]
    k[:, :, block : 2 * block] = v[:, :, block : 2 * block] = math.nan
    o = thinmat.attention(*(operands := [each.detach().requires_grad_() for each in (q, k, v)]), layout)
    got = o, *torch.autograd.grad(o, operands, slope)
    for each, exact in zip(got, (expected, *torch.autograd.grad(expected, leaves, slope)), strict=True):
        assert_close(each, exact)


@pytest.mark.parametrize("block", [32, 128])
def test_96000_tokens_at_offsets_past_2_to_the_31(device, block):
    length, size, apart = 96_000, 8, 2**31 + 64
    memory = torch.empty(apart + length * size, dtype=torch.float16, device=device)  # mostly never touched
    x = memory.as_strided((1, 2, length, size), (0, apart, size, 1)).normal_().requires_grad_()
    layout = BlockLayout.from_mask(torch.eye(length // block, dtype=torch.bool, device=device), block)
    o = thinmat.attention(x, x, x, layout, causal=True)
    (gradient,) = torch.autograd.grad(o, x, o.detach())
    last = x[:, :, -block:].detach().double().requires_grad_()
    expected = dense_attention(last, last, last, torch.ones(block, block, device=device).tril().bool())[0]
    assert_close(o[:, :, -block:], expected)
    assert_close(
        gradient[:, :, -block:], torch.autograd.grad(expected, last, expected.detach())[0], torch.bfloat16
    )


def peak_bytes_of_a_step(length):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    q, k, v = (randn(torch.device("cuda"), 1, 16, length, 128, dtype=torch.bfloat16) for _ in range(3))
    layout = BlockLayout.from_mask(patterns.sliding_window(length // 128, 13).cuda(), 128)
    o = thinmat.attention(q, k, v, layout)
    o.backward(o.detach())
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    per_token = [peak_bytes_of_a_step(length) / length for length in (16384, 65536, 163840)]
    print("peak bytes a token:", per_token)
    assert max(per_token) < 1.02 * min(per_token)
    assert max(per_token) < 1.05 * 7 * 16 * 128 * 2  # q, k, v, o and three gradients


@pytest.mark.gpu
@pytest.mark.parametrize("block", [32, 64, 128])
def test_a_cuda_graph_builds_a_new_layout_each_time(block):
    device = torch.device("cuda:0")
    q, k, v = (randn(device, 1, 2, 4 * block, 64).detach() for _ in range(3))
    mask = torch.ones(1, 2, 4, 4, dtype=torch.bool, device=device)

    def step():
        leaf = q.detach().requires_grad_()
        o = thinmat.attention(leaf, k, v, BlockLayout.from_mask(mask, block, capacity=32), causal=True)
        return o.detach(), *torch.autograd.grad(o, leaf, v)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        o, dq = step()
    for _ in range(3):
        mask.copy_(torch.rand(mask.shape) < 0.5)
        graph.replay()
        assert_close(
            o, dense_attention(q, k, v, seen_by(BlockLayout.from_mask(mask, block), None, None, 0))[0]
        )
        assert dq.equal(step()[1])


def small_call(device, length=40):
    return *(randn(device, 2, 2, length, 16) for _ in range(3)), BlockLayout.from_mask(
        torch.ones(-(-length // 16), -(-length // 16), device=device).tril(), 16
    )


def test_frozen_operands_and_the_gradient_of_a_sum(device):
    *operands, layout = small_call(device)
    expected = torch.autograd.grad(dense_attention(*operands, seen_by(layout, 40, 40))[0].sum(), operands)
    for at, leaf in enumerate(operands):
        o = thinmat.attention(*(each if each is leaf else each.detach() for each in operands), layout)
        assert_close(torch.autograd.grad(o.sum(), leaf)[0], expected[at])
    (first,) = torch.autograd.grad(thinmat.attention(*operands, layout).sum(), leaf, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.sum().backward()


def test_compiles_whole_while_the_length_changes(device):
    def attend(q, k, v, layout):
        return thinmat.attention(q.transpose(1, 2).contiguous().transpose(1, 2), k, v, layout, causal=True)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for length in 40, 70, 100:
        *operands, layout = small_call(device, length)
        o = compiled(*operands, layout)
        assert o.transpose(1, 2).is_contiguous()
        check_with_gradients(
            [o], dense_attention(*operands, seen_by(layout, length, length, 0))[:1], operands
        )


def test_autocast_and_an_empty_batch(device):
    *operands, layout = small_call(device)
    with torch.autocast(device.type, torch.bfloat16):
        o = thinmat.attention(*(each.float() for each in operands), layout)
    assert o.dtype == torch.bfloat16
    assert_close(o, dense_attention(*operands, seen_by(layout, 40, 40))[0])
    empty = thinmat.attention(*(each[:0] for each in operands), layout)
    assert empty.shape == (0, 2, 40, 16)
    assert not torch.autograd.grad(empty.sum(), operands[0])[0].any()


def test_bad_calls_name_their_cause(device):
    q, k, v, layout = small_call(device)
    for error, words, change in [
        (ValueError, "q has 20 tokens, and the layout is for 33 to 48", {"q": q[:, :, :20]}),
        (ValueError, r"k is \[2, 40, 16\]", {"k": k[0]}),
        (TypeError, "expected one type", {"v": v.bfloat16()}),
        (TypeError, "q is torch.float64", {"q": q.double()}),
        (TypeError, "expected a BlockLayout", {"layout": layout.mask}),
        (ValueError, "v is on meta", {"v": v.to("meta")}),
        (ValueError, "key_padding_mask is on meta", {"key_padding_mask": (q[:, 0, :, 0] > 0).to("meta")}),
        (TypeError, "expected a bool tensor", {"key_padding_mask": torch.zeros(2, 40)}),
        (ValueError, "key_padding_mask has 1 batch", {"key_padding_mask": q[0, :1, :, 0] > 0}),
        (ValueError, "not causal", {"diagonal": 0}),
        (ValueError, "the scale is -1", {"scale": -1}),
        (RuntimeError, "the head size is 12", {"q": q[..., :12], "k": k[..., :12], "v": v[..., :12]}),
    ]:
        with pytest.raises(error, match=words):
            thinmat.attention(**{"q": q, "k": k, "v": v, "layout": layout} | change)


# ---- FlexAttention's masks ----

LENGTHS = torch.tensor([150, 77])


@pytest.mark.parametrize(
    ("rule", "size", "options"),
    [
        (lambda b, h, i, j: (i // 64 + j // 64 + h + b) % 3 == 0, 64, {}),
        (
            lambda b, h, i, j: (i >= j) & (i // 32 - j // 32 < 3),
            128,
            {"block": 32, "causal": True, "diagonal": 0},
        ),
        (lambda b, h, i, j: i - 50 >= j, (128, 64), {"causal": True}),
        (lambda b, h, i, j: j < LENGTHS[b], 256, {"key_padding_mask": torch.arange(150) < LENGTHS[:, None]}),
    ],
)
def test_from_flex_sees_the_same_scores(rule, size, options):
    layout = BlockLayout.from_flex(create_block_mask(rule, 2, 3, 200, 150, "cpu", BLOCK_SIZE=size), **options)
    diagonal = options.get("diagonal", -50) if options.get("causal") else None
    seen = seen_by(layout, 200, 150, diagonal, options.get("key_padding_mask"))
    assert seen.equal(create_mask(rule, 2, 3, 200, 150, "cpu"))


def test_from_flex_takes_listed_blocks(device):
    counts, indices = torch.tensor([[[1, 0, 2]]]), torch.tensor([[[[2, 0, 1], [1, 1, 1], [1, 0, 2]]]])
    listed = BlockMask.from_kv_blocks(counts.int().to(device), indices.int().to(device), BLOCK_SIZE=64)
    layout = BlockLayout.from_flex(listed)
    assert (layout.block, layout.device) == (64, device)
    assert layout.mask.int().tolist() == [[[[0, 0, 1], [0, 0, 0], [1, 1, 0]]]]


@pytest.mark.parametrize(
    ("rule", "size", "options", "words"),
    [
        (lambda b, h, i, j: i >= j, 64, {}, "hides key 1 for query 0 .* causal=False"),
        (lambda b, h, i, j: (i >= j) & (i - j < 70), 64, {"causal": True}, "hides key 0 for query 70"),
        (lambda b, h, i, j: i >= 0, 64, {"causal": True}, "shows key 1 for query 0"),
        (lambda b, h, i, j: i >= 0, 24, {}, "blocks are 24 x 24"),
    ],
)
def test_from_flex_refuses_what_it_cannot_express(rule, size, options, words):
    with pytest.raises(ValueError, match=words):
        BlockLayout.from_flex(create_block_mask(rule, 1, 1, 128, 128, "cpu", BLOCK_SIZE=size), **options)


# ---- DeepSpeed ----


@pytest.mark.parametrize(
    ("hidden", "by_token", "is_fused"),
    [
        (None, None, True),
        (-math.inf, None, True),
        (-math.inf, "tril", True),
        (-2.0, None, False),
        (None, "triu", False),
    ],
)
def test_sparse_self_attention_is_fused_when_that_is_exact(device, hidden, by_token, is_fused):
    module = deepspeed.SparseSelfAttention(deepspeed.FixedSparsityConfig(2), max_seq_length=128).to(device)
    q, k, v = (randn(device, 2, 2, 96, 16) for _ in range(3))
    masks = {}
    if hidden:
        masks["key_padding_mask"] = q.new_zeros(2, 1, 1, 96).masked_fill(q[:, :1, None, :, 0] > 0.5, hidden)
    if by_token:
        masks["attn_mask"] = getattr(q.new_ones(96, 96), by_token)()
    with thinmat.record_kernels() as kernels:
        o = module(q, k, v, **masks)
    assert any("softmax" in name for name in kernels) != is_fused
    check_with_gradients([o], [module(q, k, v, rpe=q.new_zeros(96, 96), **masks)], (q, k, v))
