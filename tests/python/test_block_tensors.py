"""BlockLayout, block_matmul and block_softmax, against dense fp64."""

import copy
import io
import itertools

import pytest
import torch

import thinmat
from block_reference import Product, masked_softmax, packed_from, random_mask, spread
from reference import assert_within_bound, randn
from thinmat import BlockLayout, block_matmul, block_softmax

FORMS = list(itertools.product(["sdd", "dsd", "dds"], [False, True], [False, True]))
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def multiply(case, a=None, b=None, operation=block_matmul):
    layout = BlockLayout.from_mask(case.mask.to(case.a.device), case.block)
    a, b = case.a if a is None else a, case.b if b is None else b
    return operation(a, b, layout, case.mode, trans_a=case.flips[0], trans_b=case.flips[1])


def check_product(case, **options):
    inputs = case.a.requires_grad_(), case.b.requires_grad_()
    c = multiply(case, **options)
    results = [c.detach(), *torch.autograd.grad(c, inputs, case.grad)]
    for got, expected, magnitude in zip(results, case.expected(), case.expected(torch.abs), strict=True):
        assert_within_bound(got, expected, magnitude)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_with_its_gradients(device, form):
    turn = FORMS.index(form)
    for depth in 16, 48:
        check_product(Product(*form, 16, (2, 2, 32, 80, depth), device, DTYPES[turn % 3]))
    for block in (32, 64, 128) if device.type == "cuda" else (32 << turn % 3,):
        sizes = (1, 2, 2 * block, 3 * block, block)
        check_product(Product(*form, block, sizes, device, DTYPES[(turn + block // 64) % 3], kept=0.7))


@pytest.mark.parametrize("form", FORMS[::5])
@pytest.mark.parametrize("trained", [0, 1])
def test_one_operand_frozen(device, form, trained):
    case = Product(*form, 16, (1, 2, 32, 48, 64), device, torch.float16)
    operands = case.a, case.b
    operands[trained].requires_grad_()
    multiply(case).backward(case.grad)
    assert operands[1 - trained].grad is None
    assert_within_bound(
        operands[trained].grad, case.expected()[1 + trained], case.expected(torch.abs)[1 + trained]
    )


@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
def test_an_empty_layout_gives_zeros_and_zero_gradients(device, mode):
    check_product(Product(mode, False, False, 16, (2, 2, 32, 48, 16), device, torch.float16, kept=0))


def test_an_empty_row_and_head_in_attention(device):
    mask = torch.ones(3, 3, 3, dtype=torch.bool, device=device)
    mask[1] = mask[:, 2] = False
    layout = BlockLayout.from_mask(mask, 16)
    q, k, v = (randn(2, 3, 48, 24, device=device).requires_grad_() for _ in range(3))
    weights = block_softmax(block_matmul(q, k, layout, "sdd", trans_b=True), layout)
    out = block_matmul(weights, v, layout, "dsd")
    out.sum().backward()  # this gradient has strides of zero
    for zeros in out[:, 1], out[:, :, 32:], q.grad[:, 1], q.grad[:, :, 32:], k.grad[:, 1], v.grad[:, 1]:
        assert not zeros.any()
    assert all(each[:, ::2, :32].abs().sum(-1).gt(0).all() for each in (out, q.grad, k.grad, v.grad))


def test_absent_blocks_do_not_spread_nan(device):
    for block in 16, 32, 64:
        layout = BlockLayout.from_mask(torch.eye(2, device=device), block)
        a, b = randn(2, block, block, device=device), randn(2 * block, 300, device=device)
        b[block:] = torch.nan
        for kernel in [None, "sm80_mma"] if device.type == "cuda" else [None]:
            c = block_matmul(a, b, layout, "dsd", kernel=kernel)
            assert c.isnan().all(2).flatten().tolist() == [False] * block + [True] * block


def test_strides_ranks_and_broadcasting(device):
    case = Product("dsd", False, False, 16, (1, 1, 32, 21, 48), device, torch.float16, kept=0.7)
    bounds = case.expected()[0], case.expected(torch.abs)[0]
    odd = torch.cat([case.b[..., :1], case.b], -1)[..., 1:]
    assert_within_bound(multiply(case, case.a.mT.contiguous().mT, odd), *bounds)
    assert_within_bound(multiply(case, case.a[0], case.b[0, 0]), *(each[0] for each in bounds))
    assert_within_bound(multiply(case, b=case.b.expand(3, -1, -1, -1))[2:], *bounds)


def test_autocast(device):
    case = Product("sdd", False, True, 16, (1, 1, 32, 32, 8), device, torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(multiply(case, case.a.float()), multiply(case))


def test_compiled_with_a_changing_size(device):
    layout = BlockLayout.from_mask(torch.ones(2, 2, 2, device=device).tril(), 16)

    def attend(q, k):
        weights = block_softmax(block_matmul(q, k, layout, "sdd", trans_b=True), layout, causal=True)
        return block_matmul(weights, k, layout, "dsd")

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for size in 8, 24:
        inputs = [randn(1, 2, 32, size, device=device).requires_grad_() for _ in range(2)]
        got, expected = (
            [out, *torch.autograd.grad(out, inputs, inputs[0])]
            for out in (compiled(*inputs), attend(*inputs))
        )
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [16, 64])
def test_softmax_with_every_option(device, dtype, block):
    mask, m, n = random_mask(2, 3, 5, kept=0.7), 3 * block, 5 * block
    layout = BlockLayout.from_mask(mask.to(device), block)
    dense, dense_grad, bias = (randn(2, 2, m, n, device=device, dtype=dtype) for _ in range(3))
    padding, seen = randn(2, n, device=device, dtype=torch.float32), random_mask(m, n, kept=0.8).to(device)
    padding[1, :block], seen[7] = -torch.inf, False
    x = packed_from(dense, mask, block).requires_grad_()
    before = x.detach().clone()
    y = block_softmax(
        x, layout, scale=0.4, bias=bias[0], key_padding_mask=padding, attention_mask=seen, causal=True
    )
    y.backward(packed_from(dense_grad, mask, block))

    logits = dense.double().requires_grad_()
    expected = masked_softmax(
        0.4 * logits + bias[0] + padding[:, None, None], (spread(mask, block).to(device) & seen).tril()
    )
    expected.backward(dense_grad.double())
    probabilities = packed_from(expected.detach(), mask, block)
    assert torch.equal(x, before)
    assert_within_bound(y.detach(), probabilities, 2 * probabilities)
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        x.grad.double(), packed_from(logits.grad, mask, block), rtol=tolerance, atol=tolerance / 4
    )


def test_softmax_has_no_limit_on_a_rows_length(device):
    layout = BlockLayout.from_mask(torch.ones(1, 5000, device=device), 16)
    x = 3 * randn(5000, 16, 16, device=device, dtype=torch.float32)
    expected = x.double().transpose(0, 1).flatten(1).softmax(1).view(16, 5000, 16).transpose(0, 1)
    torch.testing.assert_close(block_softmax(x, layout).double(), expected, rtol=2e-5, atol=0)


def test_layouts_that_differ_by_batch_entry(device):
    mask = random_mask(3, 2, 2, 4).to(device)
    layout = BlockLayout.from_mask(mask, 16, capacity=17)
    a, b = randn(3, 2, 32, 8, device=device).double(), randn(3, 2, 8, 64, device=device).double()
    c = block_matmul(a.half(), b.half(), layout, "sdd")
    assert_within_bound(layout.unpack(c), a @ b * spread(mask, 16), a.abs() @ b.abs())
    assert torch.equal(layout.pack(layout.unpack(c)), c)


def test_layout_from_bsr(device):
    dense = randn(48, 64, device=device, dtype=torch.float32) * spread(random_mask(3, 4), 16).to(device)
    bsr = dense.to_sparse_bsr(16)
    layout = BlockLayout.from_bsr(bsr.crow_indices(), bsr.col_indices(), 4, 16)
    assert torch.equal(layout.unpack(bsr.values()[None])[0, 0], dense)
    for starts, columns in [([0, 3], [0, 1]), ([0, 2], [1, 1]), ([0, 2], [0, 4]), ([0, 2, 1, 2], [0, 1])]:
        with pytest.raises(ValueError, match="must rise"):
            BlockLayout.from_bsr(torch.tensor(starts), torch.tensor(columns), 4, 16)


def test_layouts_are_saved_as_their_masks(request):
    mask, file = torch.tensor([[1, 0, 1], [0, 1, 0]]), io.BytesIO()
    layout = BlockLayout.from_mask(mask, 32, capacity=4)
    torch.save(layout, file)
    file.seek(0)
    for again in (
        copy.deepcopy(layout),
        torch.load(file),
        torch.load(request.path.parent / "data/layout_v1.pt"),
    ):
        assert (again.block, again.capacity, again.mask.tolist()) == (32, 4, [[mask.tolist()]])


def test_refusals():
    with pytest.raises(ValueError, match="block size is 12; expected 16, 32, 64 or 128"):
        BlockLayout.from_mask(torch.ones(2, 2), 12)
    with pytest.raises(ValueError, match="has 4 blocks, and the capacity is 3"):
        BlockLayout.from_mask(torch.ones(2, 2), 16, capacity=3)
    with pytest.raises(ValueError, match=r"mask is \[4\]"):
        BlockLayout.from_mask(torch.ones(4), 16)
    layout, packed = BlockLayout.from_mask(torch.ones(2, 2), 16), randn(1, 4, 16, 16)
    for error, words, call in [
        (ValueError, "mode is 'ssd'", lambda: block_matmul(packed, packed, layout, "ssd")),
        (ValueError, r"expected \[1, 1, 32, 8\]", lambda: block_matmul(packed, randn(48, 8), layout, "dsd")),
        (TypeError, "b is torch.float32", lambda: block_matmul(packed, torch.ones(32, 8), layout, "dsd")),
        (TypeError, "float64", lambda: block_softmax(packed.double(), layout)),
        (TypeError, "expected a BlockLayout", lambda: block_softmax(packed, torch.ones(2, 2))),
        (ValueError, r"x is \[1, 3, 16, 16\]", lambda: block_softmax(packed[:, :3], layout)),
        (ValueError, "broadcasts to", lambda: block_softmax(packed, layout, key_padding_mask=randn(1, 31))),
        (
            ValueError,
            "bias is on meta",
            lambda: block_softmax(packed.requires_grad_(), layout, bias=randn(32).to("meta")),
        ),
        (
            NotImplementedError,
            "no gradient",
            lambda: block_softmax(packed, layout, bias=randn(32).requires_grad_()),
        ),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_patterns():
    def rows(mask):
        return ["".join(map(str, row)) for row in mask.int().tolist()]

    assert rows(thinmat.patterns.sliding_window(4, causal=True)) == ["1000", "1100", "0110", "0011"]
    assert rows(thinmat.patterns.longformer(4, 1, global_blocks=[2, 9])) == ["1010", "0110", "1111", "0011"]
    assert rows(thinmat.patterns.fixed(4, 2)) == ["1101", "1101", "0111", "0111"]
    assert rows(thinmat.patterns.variable(4, [1, 2], global_blocks=[])) == ["1000", "0110", "0110", "0001"]
    assert rows(thinmat.patterns.bigbird(3, 1, random_count=3, causal=True)) == ["100", "110", "111"]


@pytest.mark.gpu
def test_a_new_mask_inside_a_cuda_graph():
    mask, graph = random_mask(2, 4, 4).cuda(), torch.cuda.CUDAGraph()
    a, b = randn(1, 2, 256, 64, device="cuda"), randn(1, 2, 64, 256, device="cuda")
    BlockLayout.from_mask(mask, 64)
    with torch.cuda.graph(graph):
        c = block_matmul(a, b, BlockLayout.from_mask(mask, 64, capacity=32), "sdd")
    for _ in range(3):
        mask.copy_(random_mask(2, 4, 4))
        graph.replay()
        sums = a.double() @ b.double(), a.double().abs() @ b.double().abs()
        assert_within_bound(c[:, : mask.sum()], *(packed_from(each, mask, 64) for each in sums))


@pytest.mark.gpu
@pytest.mark.parametrize("block", [16, 32, 64, 128])
def test_sizes_that_fill_a_card(block):
    for form in FORMS[2], FORMS[4], FORMS[9]:
        check_product(Product(*form, block, (1, 2, 1280, 1792, 1024), "cuda", torch.bfloat16, kept=0.3))
