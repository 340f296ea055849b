"""The gathered and thresholded products, against fp64."""

import pytest
import torch
import torch.nn.functional as F

import thinmat
from reference import ACTIVATIONS, assert_linear, randn
from thinmat.compat import dejavu

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
NEURONS, HIDDEN = 90, 72
MANY_TOKENS = 80  # enough for the dense product


def weights(device, dtype=torch.float32, count=3):
    return [randn(NEURONS, HIDDEN, device=device, dtype=dtype) / HIDDEN**0.5 for _ in range(count)]


def indices(length, device, dtype=torch.int64):
    """Unsorted, with repeats."""
    return torch.randint(NEURONS, (length,)).to(device, dtype)


def exact_mlp(x, gate, up, down_t, activation="silu", threshold=0.0):
    x, up, down_t = x.double(), up.double(), down_t.double()
    active = ACTIVATIONS[activation](x @ (up if gate is None else gate.double()).T)
    hidden = active * (active.abs() > threshold)
    return (hidden if gate is None else hidden * (x @ up.T)) @ down_t


def assert_near(y, expected):
    """The hidden values are rounded, which the C tests bound tightly."""
    tolerance = 4 * max(torch.finfo(y.dtype).eps, 1e-6)
    torch.testing.assert_close(y.double(), expected, rtol=tolerance, atol=tolerance)


def threshold_in_a_gap(values):
    """Near the median, and clear of every value, so that rounding cannot change the mask."""
    middle = values.abs().flatten().sort().values[values.numel() // 3 : 2 * values.numel() // 3]
    widest = middle.diff().argmax()
    return float(middle[widest : widest + 2].mean())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [1, 5, 64])
@pytest.mark.parametrize("length", [0, 1, 2, NEURONS])
def test_any_indices_and_batch_with_nan_in_the_other_rows(device, dtype, batch, length):
    idx = indices(length, device, torch.int32 if batch == 5 else torch.int64)
    gate, up, down_t = weights(device, dtype)
    unused = torch.ones(NEURONS, dtype=torch.bool, device=device).index_fill(0, idx.long(), False)
    gate[unused], up[unused], down_t[unused] = torch.nan, torch.inf, torch.nan
    x, h, bias, down_bias = (
        randn(*shape, device=device, dtype=dtype)
        for shape in ((batch, HIDDEN), (batch, length), (NEURONS,), (HIDDEN,))
    )
    with thinmat.record_kernels() as kernels:
        assert_linear(thinmat.gather_gemv(x, up, idx, bias, "silu"), x, up[idx], bias[idx], "silu")
        assert_linear(thinmat.gather_transposed_gemv(h, down_t, idx, down_bias), h, down_t[idx].T, down_bias)
        assert_near(
            thinmat.gated_mlp(x, gate, up, down_t, idx), exact_mlp(x, gate[idx], up[idx], down_t[idx])
        )
        assert_near(thinmat.gather_mlp(x, up, down_t, idx), exact_mlp(x, None, up[idx], down_t[idx], "relu"))
    goes_dense = (device.type, dtype, batch) == ("cuda", torch.float32, 64)  # no tensor cores serve it
    assert [name == "dense" for name in kernels] == [goes_dense] * 4


def test_views_of_any_rank_and_strides(device):
    up = randn(HIDDEN + 1, 2 * NEURONS, device=device).t()[::2, 1:]
    idx = indices(40, device)[::2]
    for x in (
        randn(HIDDEN, device=device),
        randn(2, HIDDEN, 3, device=device).mT,
        randn(1, HIDDEN + 1, device=device)[:, 1:],
    ):
        y = thinmat.gather_gemv(x, up, idx)
        assert y.is_contiguous()
        assert_linear(y, x, up[idx])
    assert thinmat.gather_gemv(randn(0, 3, HIDDEN, device=device), up, idx).shape == (0, 3, 20)
    assert_linear(thinmat.gather_gemv(torch._neg_view(x), up, idx), -x, up[idx])


def test_a_weight_that_starts_at_any_byte():
    """As one that is mapped from a safetensors file can."""
    x, up, idx = torch.randn(1, HIDDEN), weights("cpu")[0], indices(5, "cpu")
    mapped = torch.frombuffer(bytearray(b" " + up.numpy().tobytes()), dtype=up.dtype, offset=1).view_as(up)
    assert_linear(thinmat.gather_gemv(x, mapped, idx), x, up[idx])
    layer = torch.nn.Linear(NEURONS, HIDDEN)
    layer.weight.data = mapped.t()
    assert thinmat.ThresholdLinear(layer, 0.1).weight.data_ptr() % 16 == 0


@pytest.mark.parametrize("tokens", [2, MANY_TOKENS])
def test_a_count_ignores_the_later_indices(device, tokens):
    gate, up, down_t = weights(device)
    gate[0] = up[0] = down_t[0] = torch.nan  # where a clamped -1 would land
    used = torch.arange(1, 8, device=device)
    idx, count = F.pad(used, (0, 5), value=-1), torch.tensor(7, device=device)
    x, h = torch.randn(tokens, HIDDEN, device=device), torch.randn(tokens, 12, device=device)
    h[:, 7:] = torch.nan
    with thinmat.record_kernels() as kernels:
        y = thinmat.gather_gemv(x, up, idx, count=count)
    assert (kernels == ["dense"]) == (tokens == MANY_TOKENS)
    assert_linear(y[:, :7], x, up[used])
    assert not y[:, 7:].any()
    assert_linear(thinmat.gather_transposed_gemv(h, down_t, idx, count=count[None]), h[:, :7], down_t[used].T)
    y = thinmat.gated_mlp(x, gate, up, down_t, idx, count=count.int())
    assert_near(y, exact_mlp(x, gate[used], up[used], down_t[used]))


@pytest.mark.parametrize("tokens", [1, MANY_TOKENS])
@pytest.mark.parametrize("bad", [-1, NEURONS])
def test_a_bad_index_is_an_error_on_the_cpu_and_nan_on_a_gpu(device, tokens, bad):
    x, idx, (gate, up, down_t) = (
        torch.randn(tokens, HIDDEN, device=device),
        indices(4, device),
        weights(device),
    )
    idx[2] = bad
    if device.type == "cpu":
        with pytest.raises(ValueError, match=rf"indices\[2\] is {bad}, and there are {NEURONS} neurons"):
            thinmat.gated_mlp(x, gate, up, down_t, idx)
    else:
        assert thinmat.gated_mlp(x, gate, up, down_t, idx).isnan().all()
        assert thinmat.gather_gemv(x, up, idx).isnan().tolist() == [[False, False, True, False]] * tokens


@pytest.mark.parametrize("tokens", [1, MANY_TOKENS])
@pytest.mark.parametrize("which", range(3))
def test_a_transposed_mlp_weight_is_refused(device, tokens, which):
    x, given = torch.randn(tokens, HIDDEN, device=device), weights(device)
    given[which] = given[which].t().contiguous()
    with pytest.raises(ValueError, match=r"is \[72, 90\]; expected \[neurons, hidden\]"):
        thinmat.gated_mlp(x, *given, indices(3, device))
    with pytest.raises(ValueError, match=r"expected \[neurons, hidden\]"):
        thinmat.threshold_mlp(x, *given, 0.1)


def test_errors_name_their_cause():
    x, up, idx = torch.randn(1, HIDDEN), weights("cpu")[0], indices(3, "cpu")
    for error, words, call in [
        (TypeError, "x is torch.float64", lambda: thinmat.gather_gemv(x.double(), up.double(), idx)),
        (TypeError, "and weight is torch.float16", lambda: thinmat.gather_gemv(x, up.half(), idx)),
        (TypeError, "idx is torch.bool; expected int32", lambda: thinmat.gather_gemv(x, up, idx.bool())),
        (TypeError, "idx is a list", lambda: thinmat.gather_gemv(x, up, [1])),
        (TypeError, "count is a int", lambda: thinmat.gather_gemv(x, up, idx, count=2)),
        (TypeError, "idx is a NoneType", lambda: thinmat.gather_mlp(x, up, up, None)),
        (TypeError, "weight is a NoneType", lambda: thinmat.threshold_linear(x, None, 0.1)),
        (TypeError, "gate is None", lambda: thinmat.gated_mlp(x, None, up, up, idx)),
        (ValueError, "and weight is on meta", lambda: thinmat.gather_gemv(x, up.to("meta"), idx)),
        (ValueError, "indices has rank 2", lambda: thinmat.gather_gemv(x, up, idx[None])),
        (ValueError, "weight has rank 3", lambda: thinmat.threshold_linear(x, up[None], 0.1)),
        (ValueError, r"x is \[\]", lambda: thinmat.gather_gemv(x[0, 0], up, idx)),
        (
            ValueError,
            "count is 4; expected 0 to 3",
            lambda: thinmat.gather_gemv(x, up, idx, count=torch.tensor(4)),
        ),
        (ValueError, "activation is 'tanh'", lambda: thinmat.gather_gemv(x, up, idx, activation="tanh")),
        (ValueError, "threshold is -1", lambda: thinmat.threshold_mlp(x, up, up, up, -1)),
        (ValueError, "top_k is 73", lambda: thinmat.select_neurons(x, top_k=73)),
        (ValueError, "a threshold, top_k or both", lambda: thinmat.select_neurons(x)),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 7, MANY_TOKENS])
def test_threshold_linear_masks_each_token_alike_in_kernels_and_dense(device, dtype, tokens):
    x, bias = randn(tokens, NEURONS, device=device, dtype=dtype), randn(HIDDEN, device=device, dtype=dtype)
    weight = weights(device, dtype)[0].t()
    threshold = 0.75 - 2**-20  # which 16-bit types would round up to 0.75
    x[:, 0], x[:, 1] = 0.75, -0.5
    with thinmat.record_kernels() as kernels:
        y = thinmat.threshold_linear(x, weight, threshold, bias)
    assert (kernels == ["dense"]) == (tokens == MANY_TOKENS)
    exact = F.linear(x.double() * (x.double().abs() > threshold), weight.double(), bias.double())
    assert_near(y, exact)


def test_a_row_major_weight_runs_densely_and_says_so(device):
    x, weight = torch.randn(1, HIDDEN, device=device), weights(device)[0]
    with pytest.warns(UserWarning, match="row-major"), thinmat.record_kernels() as kernels:
        assert_linear(thinmat.threshold_linear(x, weight, 0.5), x * (x.abs() > 0.5), weight)
    assert kernels == ["dense"]


@pytest.mark.parametrize("tokens", [1, 7, MANY_TOKENS])
@pytest.mark.parametrize("gated", [True, False])
def test_threshold_mlp(device, tokens, gated):
    x, (gate, up, down_t) = torch.randn(tokens, HIDDEN, device=device), weights(device)
    threshold = threshold_in_a_gap(F.gelu(x @ (gate if gated else up).T))
    given = x, gate if gated else None, up, down_t
    assert_near(thinmat.threshold_mlp(*given, threshold, "gelu"), exact_mlp(*given, "gelu", threshold))


@pytest.mark.parametrize("dtype", DTYPES)
def test_select_neurons(device, dtype):
    scores = randn(2, 3, 500, device=device, dtype=dtype)
    for signed in (False, True):
        best = (scores if signed else scores.abs()).flatten(0, 1).amax(0)
        idx, count = thinmat.select_neurons(scores, top_k=40, signed=signed)
        assert idx.tolist() == sorted(best.sort(descending=True, stable=True).indices[:40].tolist())
        assert count.tolist() == [40]
        idx, count = thinmat.select_neurons(scores, threshold=1.5, signed=signed)
        passing = (best > 1.5).nonzero()[:, 0].tolist()
        assert idx.tolist() == passing + [-1] * (500 - len(passing))
        assert count.item() == len(passing)


def test_gradients(device):
    idx = indices(30, device)
    leaves = [each.requires_grad_() for each in (torch.randn(3, HIDDEN, device=device), *weights(device))]
    x, gate, up, down_t = leaves
    threshold = threshold_in_a_gap(F.silu(x @ gate.T).detach())
    for y, exact in [
        (thinmat.gated_mlp(*leaves, idx), exact_mlp(x, gate[idx], up[idx], down_t[idx])),
        (thinmat.threshold_mlp(*leaves, threshold), exact_mlp(*leaves, threshold=threshold)),
        (thinmat.gather_gemv(x, up, idx, activation="gelu"), F.gelu(x @ up[idx].T)),
        (thinmat.gather_transposed_gemv(x[:, :30], up, idx), x[:, :30] @ up[idx]),
        (thinmat.threshold_linear(x, up.t().contiguous().t(), 0.5), (x * (x.abs() > 0.5)) @ up.T),
    ]:
        direction = torch.randn_like(y)
        got, expected = (
            torch.autograd.grad((each * direction).sum(), leaves, allow_unused=True) for each in (y, exact)
        )
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_compiles_whole_with_a_changing_token_count(device):
    gate, up, down_t = weights(device)

    def block(x):
        idx, count = thinmat.select_neurons(x @ gate.T, threshold=1.0, top_k=50)
        y = thinmat.gated_mlp(x, gate, up, down_t, idx, count=count)
        return thinmat.threshold_linear(thinmat.gather_gemv(y, up, idx, count=count), down_t[:50].t(), 0.01)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (2, MANY_TOKENS):
        x = torch.randn(tokens, HIDDEN, device=device, requires_grad=True)
        got, expected = compiled(x), block(x)
        assert torch.equal(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (got, expected)))


@pytest.mark.parametrize(
    ("own", "autocast", "size"), [(torch.bfloat16, torch.float16, 1), (torch.float16, torch.bfloat16, 1e9)]
)
def test_autocast_gives_its_type_and_its_range(device, own, autocast, size):
    x, up, idx = size * torch.randn(2, HIDDEN, device=device), weights(device, own)[0], indices(9, device)
    with torch.autocast(device.type, autocast):
        y = thinmat.gather_gemv(x, up, idx)
    expected = x.double() @ up[idx].double().T
    assert y.dtype == autocast
    assert (y - expected).norm() < 0.01 * expected.norm()


@pytest.mark.gpu
def test_one_graph_serves_a_changing_selection():
    gate, up, down_t = weights("cuda", torch.float16)
    x, scores, graph = (
        randn(1, HIDDEN, device="cuda"),
        torch.zeros(NEURONS, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        idx, count = thinmat.select_neurons(scores, threshold=0.0, signed=True)
        y = thinmat.gated_mlp(x, gate, up, down_t, idx, count=count)
    for shift in (0, -9, 1, 9, -1):
        kept = scores.normal_(shift) > 0
        graph.replay()
        assert_near(y, exact_mlp(x, gate[kept], up[kept], down_t[kept]))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16])
def test_overlapping_launches_see_what_earlier_ones_wrote(tokens):
    """Each call's input and down projection are results of the call before, with no wait between them."""
    size = 2048
    gate, up, down_t = (randn(size, size, device="cuda") / size**0.5 for _ in range(3))
    first, idx = randn(tokens, size, device="cuda"), torch.randperm(size, device="cuda")

    def chain(settle):
        x, down = first, down_t.clone()
        for _ in range(8):
            rolled = idx.roll(1)[:1000]
            for step in (
                lambda x, down=down, rolled=rolled: thinmat.gated_mlp(x, gate, up, down, rolled, "gelu"),
                lambda x, down=down: thinmat.threshold_linear(x, down.t(), 0.05),
                lambda x, down=down: thinmat.threshold_mlp(x, gate, up, down, 0.01),
            ):
                x = step(x)
                settle()
            x = F.rms_norm(x, (size,))
            down.copy_(down.roll(1, 0))
        return x

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    assert expected.any()
    for _ in range(5):
        graph.replay()
        assert torch.equal(got, expected)


def test_dejavu(device):
    x, (w1, w2t, _), idx = torch.randn(6, HIDDEN, device=device), weights(device), indices(20, device)
    bias1, bias2 = torch.randn(NEURONS, device=device), torch.randn(HIDDEN, device=device)
    names = {
        "id": None,
        "gelu": "gelu",
        "gelu_approx": "gelu_tanh",
        "squared_relu": "squared_relu",
        "relu": "relu",
    }
    for theirs, ours in names.items():
        hidden = dejavu.gather_gemv(x, w1, idx, bias=bias1, activation=theirs)
        assert_linear(hidden, x, w1[idx], bias1[idx], ours)
    assert_linear(dejavu.gather_transposed_gemv(hidden, w2t, idx, bias=bias2), hidden, w2t[idx].T, bias2)
    assert_linear(dejavu.mlp_sparse(x, w1, w2t, idx, bias1=bias1, bias2=bias2), hidden, w2t[idx].T, bias2)
    with pytest.raises(ValueError, match="gelu_approx"):
        dejavu.gather_gemv(x, w1, idx, activation="tanh")
