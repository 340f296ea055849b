"""select_blocks and auto_attention. tests/c checks their kernels element by element."""

import math

import pytest
import torch
import torch.nn.functional as F

import thinmat
from thinmat._ops.tiles import order_of_grid


def dtype_on(device):
    return torch.float16 if device.type == "cuda" else torch.float32


def local_operands(device, tokens=700, heads=2, key_heads=None, size=32, grid=None, batch=1):
    """Tokens attend to those near them, as random Fourier features of their places make them."""
    places = torch.arange(tokens)[:, None] / 60
    if grid:
        places = torch.cartesian_prod(*map(torch.arange, grid)) / 4
    angles = places @ torch.randn(places.shape[1], size // 2)
    features = 1.7 * torch.cat([angles.cos(), angles.sin()], 1)
    q, k, v = (torch.randn(batch, each, tokens, size) for each in (heads, *[key_heads or heads] * 2))
    return [each.to(device, dtype_on(device)) for each in (features + 0.2 * q, features + 0.2 * k, v)]


def exact(q, k, v, causal=False, real=None):
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    seen = seen.tril(k.shape[2] - q.shape[2]) if causal else seen
    seen = seen if real is None else seen & real[:, None, None]
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), seen, enable_gqa=True)


def errors(o, expected):
    return (o - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3))


@pytest.mark.parametrize("error", [0.02, 0.1])
@pytest.mark.parametrize(("causal", "fill"), [(False, True), (False, False), (True, True)])
def test_the_error_is_kept_and_estimated(device, error, causal, fill):
    q, k, v = local_operands(device, heads=4, key_heads=2, batch=2)
    o, stats = thinmat.auto_attention(q, k, v, error, causal, block=16, fill=fill, return_stats=True)
    true = errors(o, exact(q, k, v, causal))
    assert (true < 1.2 * error).all()
    assert true.mean() > 0.4 * error
    torch.testing.assert_close(stats.error.double(), true, rtol=0.35, atol=1e-3)
    assert stats.kept.shape == (2, 4)
    assert stats.kept.device == q.device
    assert (stats.kept < 0.9).all()
    assert torch.equal(o, thinmat.auto_attention(q, k, v, error, causal, block=16, fill=fill))


def test_each_head_gets_its_own_budget_and_noise_runs_densely(device):
    q, k, v = local_operands(device)
    q[:, 1].normal_(), k[:, 1].normal_()
    o, stats = thinmat.auto_attention(q, k, v, block=32, return_stats=True)
    assert stats.kept[0, 0] < 0.7
    assert stats.kept[0, 1] == 1
    torch.testing.assert_close(stats.mask.float().mean((2, 3)), stats.kept)
    assert stats.error[0, 1] == 0
    assert errors(o, exact(q, k, v))[0, 1] < 1e-3


def test_a_single_key_that_a_row_needs_is_found(device):
    q, k, _ = local_operands(device)
    q[:, :, 640:656] += 2 * (fact := torch.randn_like(q[0, 0, 0]))
    k[:, :, 200] = fact * 3
    layout = thinmat.select_blocks(q, k, 16, mass=0.5, causal=True)
    assert layout.mask[0, :, 40, 12].all()
    assert layout.mask[0, :, 40].sum(1).max() <= 5


@pytest.mark.parametrize(("queries", "diagonal"), [(700, None), (130, None), (700, -40), (300, 0), (50, 900)])
@pytest.mark.parametrize("keep", [0, 0.25, 1])
def test_a_layout_has_room_and_keeps_its_rule(device, queries, diagonal, keep):
    q, k, v = local_operands(device)
    q, real = q[:, :, :queries], torch.arange(700, device=device)[None] >= 20
    layout = thinmat.select_blocks(q, k, 16, causal=True, keep=keep, diagonal=diagonal, key_padding_mask=real)
    assert layout.mask.sum() <= layout.capacity <= 2 * layout.mask.shape[2] * max(keep * 44 + 2, 5)
    seen = layout.mask.repeat_interleave(16, 2).repeat_interleave(16, 3)[:, :, :queries, :700] & real
    seen = seen.tril(700 - queries if diagonal is None else diagonal)
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), seen)
    torch.testing.assert_close(thinmat.attention(q, k, v, layout).double(), expected, atol=4e-3, rtol=0)


def test_ties_cannot_overrun_a_share_and_global_ranges_are_kept(device):
    q = torch.zeros(1, 1, 640, 8, device=device, dtype=dtype_on(device))
    assert (thinmat.select_blocks(q, q, 16, keep=0.2).mask.sum(3) == 8).all()
    mask = thinmat.select_blocks(q, q, 16, keep=0, global_keys=[(-20, 640)], global_queries=[(100, 101)]).mask
    assert mask[0, 0, 20].nonzero()[:, 0].tolist() == [0, 19, 20, 21, 38, 39]
    assert mask[0, 0, 6].all()


def test_the_fill_is_exact_where_a_blocks_keys_are_equal(device):
    q, k, v = local_operands(device, tokens=200)
    k = k[:, :, ::16].repeat_interleave(16, 2)[:, :, :200]
    layout = thinmat.BlockLayout.from_mask(torch.eye(13, device=device), 16)
    assert errors(thinmat.attention(q, k, v, layout, fill=True), exact(q, k, v)).max() < 2e-3
    with pytest.raises(NotImplementedError, match="no gradient"):
        thinmat.attention(q.requires_grad_(), k, v, layout, fill=True)


@pytest.mark.parametrize("grid", [(30, 41), (7, 10, 18)])
def test_tiles_are_compact_and_save_blocks(device, grid):
    order, tokens = order_of_grid(grid, device), math.prod(grid)
    assert order.sort().values.tolist() == list(range(tokens))
    q, k, v = (F.pad(each, (0, 0, 3, 2)) for each in local_operands(device, tokens, grid=grid))
    o, tiled = thinmat.auto_attention(q, k, v, keep=0.4, block=32, grid=grid, grid_start=3, return_stats=True)
    raster = thinmat.auto_attention(q, k, v, keep=0.4, block=32)
    expected = exact(q, k, v)
    assert (errors(o, expected) < 0.9 * errors(raster, expected)).all()
    assert (tiled.kept < 0.45).all()
    outside = [0, 1, 2, -2, -1]
    assert errors(o[:, :, outside], expected[:, :, outside]).max() < 2e-3


def test_padding_does_not_hide_the_error_of_real_tokens(device):
    q, k, v = local_operands(device, batch=2)
    real = torch.arange(700, device=device) < torch.tensor([[700], [400]], device=device)
    v[:, :, 0], q[1, :, 400:] = 100, 3 * k[1, :, :1]  # padded queries get large and easy results
    o = thinmat.auto_attention(q, k, v, block=16, key_padding_mask=real, query_padding_mask=real)
    assert errors(o[:, :, :400], exact(q, k, v, real=real)[:, :, :400])[1].max() < 0.06


def test_values_that_cannot_be_measured_run_densely(device):
    q, k, v = local_operands(device, heads=3)
    v[0, 0, 300, 0], v[0, 1] = math.nan, 0
    o, stats = thinmat.auto_attention(q, k, v, block=16, return_stats=True)
    assert o[0, 0, :, 0].isnan().all()
    assert not o[0, 1].any()
    assert o[0, 2].isfinite().all()
    assert stats.kept[0, :2].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0), (1, 1, 1), (2, 1, 300)]
)
def test_small_and_empty_operands(device, batch, queries, keys):
    q, k, v = (
        torch.randn(batch, 2, *each, device=device, dtype=dtype_on(device))
        for each in ((queries, 16), (keys, 16), (keys, 8))
    )
    expected = exact(q, k, v) if keys else q.new_zeros(1, 2, 5, 8).double()
    torch.testing.assert_close(thinmat.auto_attention(q, k, v, 0).double(), expected, atol=2e-3, rtol=0)


def test_heads_that_outgrow_the_workspace_go_in_turns(device):
    """Room is made for every key, though the causal rule spares the work on most."""
    q, k, v = local_operands(device, 256, heads=4, key_heads=1, size=128)
    k, v = (F.pad(each, (0, 0, 0, 20000)) for each in (k, v))
    options = {"causal": True, "diagonal": 0, "keep": 0, "block": 16, "fill": False, "return_stats": True}
    stats, last = (thinmat.auto_attention(each, k, v, **options)[1] for each in (q, q[:, 3:]))
    assert stats.error[0, 3] == last.error[0, 0] != stats.error[0, 0]


def test_gradients_follow_the_chosen_blocks_unless_causal(device):
    operands = [each.requires_grad_() for each in local_operands(device, 300)]
    o = thinmat.auto_attention(*operands, keep=0.3, block=16)
    same = thinmat.attention(*operands, thinmat.select_blocks(*operands[:2], 16, keep=0.3))
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), operands) for each in (o, same)))
    with pytest.raises(NotImplementedError, match="for inference"):
        thinmat.auto_attention(*operands, causal=True)


def test_compiles_once_for_any_length(device):
    def attend(q, k, v):
        return thinmat.auto_attention(
            q, k, v, causal=True, block=16, global_keys=[(30, 40)], return_stats=True
        )

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (300, "default"), (421, "fail_on_recompile"):
        operands = local_operands(device, tokens)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*operands), attend(*operands), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_chooses_anew_at_each_replay():
    def attend(q, k, v):
        o, stats = thinmat.auto_attention(q, k, v, grid=(32, 64), global_keys=[(0, 5)], return_stats=True)
        return o, stats.kept, thinmat.attention(q, k, v, thinmat.select_blocks(q, k, keep=0.3), fill=True)

    local = local_operands(torch.device("cuda"), 2048, size=64, grid=(32, 64))
    held, graph = [torch.randn_like(each) for each in local], torch.cuda.CUDAGraph()
    assert (attend(*held)[1] > 0.99).all()
    with torch.cuda.graph(graph):
        results = attend(*held)
    for to, given in zip(held, local, strict=True):
        to.copy_(given)
    graph.replay()
    torch.testing.assert_close(results, attend(*local), rtol=0, atol=0)
    assert (results[1] < 0.9).all()


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"error": -1}, ValueError, "error is -1"),
        ({"error": math.nan}, ValueError, "error is nan"),
        ({"error": "5%"}, TypeError, "error is a str"),
        ({"error": 0.1, "keep": 0.1}, ValueError, "both"),
        ({"keep": 20}, ValueError, "keep is 20"),
        ({"block": 48}, ValueError, "16, 32, 64 or 128"),
        ({"grid": (9, 9)}, ValueError, "within the 64 tokens"),
        ({"grid": (8, 8), "causal": True}, ValueError, "not causal"),
        ({"global_keys": (0, 5)}, TypeError, "pairs"),
        ({"key_padding_mask": torch.ones(1, 63, dtype=torch.bool)}, ValueError, r"expected \[1, 64\]"),
        ({"query_padding_mask": torch.ones(1, 64)}, TypeError, "query_padding_mask is torch.float32"),
    ],
)
def test_bad_arguments(options, kind, words):
    with pytest.raises(kind, match=words):
        thinmat.auto_attention(*torch.randn(3, 1, 2, 64, 8), **options)
