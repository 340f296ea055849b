"""Block-sparse weights through prune, pack, linear, sparsify and the stored form."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinmat
from block_reference import block_weight, spread
from reference import assert_linear, assert_within_bound, randn
from thinmat import PackedWeight, SparseLinear
from thinmat.compat import torchao

BLOCKS = [16, 32, 64, 128]


def layer_of(weight):
    layer = nn.Linear(*weight.shape[::-1], device=weight.device, dtype=weight.dtype)
    layer.weight = nn.Parameter(weight)
    return layer


@pytest.mark.parametrize("block", BLOCKS)
def test_prune_zeroes_the_blocks_of_lowest_norm(device, block):
    weight = randn(3 * block + 5, 5 * block - 3, device=device)
    norms = F.avg_pool2d(F.pad(weight.double(), (0, 3, 0, block - 5))[None] ** 2, block)[0]
    kept = norms > norms.flatten().kthvalue(12).values
    expected = weight * spread(kept, block)[: len(weight), : weight.shape[1]]
    assert torch.equal(thinmat.prune(weight, f"block{block}", sparsity=0.6), expected)
    assert torch.equal(thinmat.prune(weight, f"block{block}", sparsity=0), weight)
    assert not thinmat.prune(weight, f"block{block}", sparsity=1).any()


@pytest.mark.parametrize("sparsity", [None, -0.1, 80, float("nan")])
def test_prune_needs_a_share(sparsity):
    with pytest.raises(ValueError, match="from 0 to 1"):
        thinmat.prune(randn(32, 32), "block16", sparsity=sparsity)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("block", BLOCKS)
def test_linear_at_sizes_that_do_not_divide(device, dtype, block):
    for rows, columns in (3 * block + 8, 2 * block + 24), (2 * block + 1, 3 * block - 2), (1, 30):
        weight, bias = (
            block_weight(rows, columns, block, device, dtype, 0.6),
            randn(rows, device=device, dtype=dtype),
        )
        packed = thinmat.pack(weight, f"block{block}")
        assert torch.equal(packed.unpack(), weight)
        for tokens in 0, 1, 7, 33, 300:
            x, activation = (
                randn(tokens, columns, device=device, dtype=dtype),
                "gelu" if tokens == 33 else None,
            )
            assert_linear(thinmat.linear(x, packed, bias, activation=activation), x, weight, bias, activation)


def test_an_all_zero_weight_gives_the_bias(device):
    packed, bias = (
        thinmat.pack(torch.zeros(40, 64, dtype=torch.float16, device=device), "block32"),
        randn(40, device=device),
    )
    for tokens in 1, 200:
        assert torch.equal(F.linear(randn(tokens, 64, device=device), packed, bias), bias.expand(tokens, -1))


def test_the_inputs_gradient_and_compilation(device):
    weight = block_weight(48, 80, 16, device)
    layer = SparseLinear.from_dense(layer_of(weight), "block16")
    for run in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        x, grad = randn(2, 5, 80, device=device).requires_grad_(), randn(2, 5, 48, device=device)
        y = run(x)
        y.backward(grad)
        assert_linear(y, x, weight, layer.bias)
        assert_within_bound(
            x.grad, grad.double() @ weight.double(), 2**10 * grad.double().abs() @ weight.double().abs()
        )


def test_only_kept_blocks_take_memory():
    weight = thinmat.prune(randn(512, 512), "block64", sparsity=0.75)
    assert 0.25 < thinmat.pack(weight, "block64").nbytes / weight.nbytes < 0.26


@pytest.mark.filterwarnings("ignore:Sparse BSR")
def test_to_and_from_bsr(device):
    weight = block_weight(96, 128, 32, device, torch.float32)
    ours, theirs = thinmat.pack(weight, "block32").to_bsr(), weight.to_sparse_bsr(32)
    for part in "crow_indices", "col_indices", "values":
        assert torch.equal(getattr(ours, part)(), getattr(theirs, part)())
    assert torch.equal(PackedWeight.from_bsr(theirs).unpack(), weight)
    with pytest.raises(ValueError, match="whole blocks"):
        thinmat.pack(weight[:90], "block32").to_bsr()
    with pytest.raises(ValueError, match="expected squares of 16"):
        PackedWeight.from_bsr(weight.to_sparse_bsr((16, 32)))


def test_copies_and_files_keep_the_values(device):
    weight = block_weight(70, 100, 32, device)
    layer, file = SparseLinear.from_dense(layer_of(weight), "block32"), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    loaded = SparseLinear(100, 70, device=device, dtype=torch.float16)
    loaded.load_state_dict(torch.load(file))
    for again in loaded, copy.deepcopy(layer), copy.deepcopy(layer).cpu().float().to(device).half():
        assert again.weight.pattern == "block32"
        assert torch.equal(again.weight.unpack(), weight)
    assert torch.equal(layer.weight[32:, 10:].unpack(), weight[32:, 10:])
    assert torch.equal(layer.weight.copy_(2 * weight).unpack(), 2 * weight)
    with pytest.raises(ValueError, match="same pattern and number of blocks"):
        layer.weight.copy_(torch.ones_like(weight))


def test_version_1_of_the_stored_form(request):
    expected = torch.zeros(20, 40)
    expected[:16, 16:32], expected[16:, 32:] = torch.arange(256.0).view(16, 16), -1
    stored = torch.load(request.path.parent / "data/block_weight_v1.pt")
    assert stored["mask"].tolist() == [[0, 1, 0], [0, 0, 1]]
    assert torch.equal(PackedWeight.from_stored(stored).unpack(), expected)
    torch.testing.assert_close(thinmat.pack(expected, "block16").stored(), stored, rtol=0, atol=0)
    for change, words in [
        ({"mask": torch.ones_like(stored["mask"])}, "the mask keeps 6 blocks, and the values hold 2"),
        ({"mask": stored["mask"][:1]}, r"needs values \[2, 16, 16\] and a uint8 mask \[2, 3\]"),
        ({"version": torch.tensor([99])}, "upgrade thinmat"),
    ]:
        with pytest.raises(ValueError, match=words):
            PackedWeight.from_stored(stored | change)


def test_sparsify_finds_the_block_size_and_knows_the_break_even(device):
    def model():
        torch.manual_seed(1)
        weights = (
            thinmat.prune(randn(256, 256, device=device), "block64", sparsity=share)
            for share in (0.875, 0.0625, 0)
        )
        return nn.Sequential(*map(layer_of, weights))

    sparse, barely, dense = thinmat.sparsify(model()).layers
    assert (sparse.pattern, sparse.warning) == ("block64", None)
    assert barely.pattern is None
    assert "6% of its blocks of 64 are empty, which is below the break-even" in barely.reason
    assert "not 2:4" in dense.reason

    report = thinmat.sparsify(forced := model(), pattern="block64")
    assert all(isinstance(layer, SparseLinear) for layer in forced)
    assert [layer.warning is None for layer in report.layers] == [True, False, False]
    assert "below the break-even" in str(report)


@pytest.mark.gpu
def test_sparsify_leaves_a_layer_whose_few_rows_would_lose():
    shapes = (1024, 8192), (16384, 4096)
    weights = (thinmat.prune(randn(*shape, device="cuda"), "block128", sparsity=0.6) for shape in shapes)
    few, many = thinmat.sparsify(nn.Sequential(*map(layer_of, weights))).layers
    assert "below the break-even" in few.reason
    assert many.pattern == "block128"


def test_prune_model_by_blocks(device):
    model = nn.Sequential(layer_of(randn(64, 128, device=device)))
    thinmat.prune_model(model, "block32", sparsity=0.75)
    assert model[0].weight.count_nonzero() == 2 * 32 * 32


def test_torchaos_block_sparse_weight(device):
    weights = [block_weight(128, 192, 64, device), block_weight(70, 128, 64, device)]
    model = nn.Sequential(*map(layer_of, weights))
    with pytest.raises(ValueError, match="expected 16, 32, 64 or 128"):
        torchao.block_sparse_weight(blocksize=8)
    torchao.sparsify_(model, torchao.block_sparse_weight(), lambda _, name: name == "0")
    assert [type(layer.weight) for layer in model] == [PackedWeight, nn.Parameter]
    assert model[0].weight.pattern == "block64"
    x = randn(3, 192, device=device)
    assert_linear(model[0](x), x, weights[0], model[0].bias)


@pytest.mark.gpu
@pytest.mark.parametrize("block", BLOCKS)
def test_real_sizes_straight_after_packing(block):
    weight = torch.randn(7392, 4104, dtype=torch.bfloat16, device="cuda")
    for tokens in 1, 8, 33, 1000, 4096:
        pruned = thinmat.prune(weight.normal_(), f"block{block}", sparsity=0.8)
        x = torch.randn(tokens, 4104, dtype=torch.bfloat16, device="cuda")
        y = thinmat.linear(x, packed := thinmat.pack(pruned, f"block{block}"))
        assert_linear(y, x, pruned)
        assert torch.equal(thinmat.linear(x, packed), y)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 700])
def test_layers_feed_each_other_in_a_cuda_graph(tokens):
    weights = [block_weight(1020, 1024, 32, "cuda"), block_weight(512, 1020, 64, "cuda")]
    first, second = thinmat.pack(weights[0], "block32"), thinmat.pack(weights[1], "block64")
    x, graph = randn(tokens, 1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hidden = thinmat.linear(x, first)
        y = thinmat.linear(hidden, second)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_linear(hidden, x, weights[0])
        assert_linear(y, hidden, weights[1])


@pytest.mark.gpu
@pytest.mark.parametrize("block", [16, 128])
def test_offsets_past_two_to_the_31(block):
    x = torch.randn(2**16 + 64, 2**15, dtype=torch.float16, device="cuda")
    wide, tall = block_weight(128, 2**15, block, "cuda"), block_weight(2**15, 128, block, "cuda")
    hidden = thinmat.linear(x, thinmat.pack(wide, f"block{block}"))
    assert_linear(hidden[-99:], x[-99:], wide)
    assert_linear(thinmat.linear(hidden, thinmat.pack(tall, f"block{block}"))[-99:], hidden[-99:], tall)


@pytest.mark.gpu
def test_clusters_of_short_lived_blocks_do_not_fault():
    """With a full queue of small loads, a block's last signal to its peer can arrive late."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs Hopper")
    x = torch.randn(4096, 8192, dtype=torch.float16, device="cuda")
    weight = thinmat.prune(
        torch.randn(8192, 8192, dtype=torch.float16, device="cuda"), "block16", sparsity=0.8
    )
    packed = thinmat.pack(weight, "block16")
    for _ in range(200):
        y = thinmat.linear(x, packed, kernel="sm90_lines_256_pair")
    assert_linear(y[-64:], x[-64:], weight)
