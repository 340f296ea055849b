"""sparse_input_linear, against fp64 on inputs that plain PyTorch has pruned."""

import pytest
import torch
import torch.nn.functional as F

import thinmat
from reference import ACTIVATIONS, assert_linear, assert_within_bound, randn
from thinmat import sparse_input_linear
from thinmat._reference import FP8_SUM_LOOSENESS, pruned_by_token

FP8 = torch.float8_e4m3fn


def operands(device, shape=(2, 70, 134), out=45, dtype=torch.bfloat16):
    """x, the weight, the bias and the importance."""
    tensors = (randn(*each, device=device, dtype=dtype) for each in (shape, (out, shape[-1]), (out,)))
    return *tensors, torch.rand(shape[-1], device=device)


def with_dense_ends(x, importance, first, last):
    places = torch.arange(x.shape[-2], device=x.device)[:, None]
    return torch.where((places < first) | (places >= len(places) - last), x, pruned_by_token(x, importance))


def skip_without_fp8(device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("fp8 products need Hopper")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("shape", "out"), [((2, 70, 134), 45), ((300, 256), 520), ((5,), 1), ((0, 8), 8)])
def test_results_match_fp64(device, dtype, shape, out):
    x, weight, bias, importance = operands(device, shape, out, dtype)
    if x.is_cuda and dtype == torch.float32:
        with pytest.raises(TypeError, match="no fp32 2:4 kernels"):
            sparse_input_linear(x, weight)
        return
    with thinmat.record_kernels() as kernels:
        assert_linear(sparse_input_linear(x, weight), pruned_by_token(x), weight)
    assert ["inputs" in name for name in kernels] == [x.numel() > 0]
    y = sparse_input_linear(x, weight, bias, importance)
    assert y.is_contiguous()
    assert_linear(y, pruned_by_token(x, importance), weight, bias)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("scale_shape", [(), (45,), (45, 1)])
def test_an_fp8_weight_meets_rounded_tokens(device, scale_shape, fast):
    skip_without_fp8(device)
    x, weight, _, importance = operands(device)
    weight, scale = weight.to(FP8), torch.rand(scale_shape, device=device)
    y = sparse_input_linear(x, weight, None, importance, weight_scale=scale, fast_accumulation=fast)
    values, x_scale = thinmat.quantize(pruned_by_token(x, importance), FP8)
    x, weight = values.double() * x_scale[..., None], weight.double() * scale.view(-1, 1)
    looseness = FP8_SUM_LOOSENESS if x.is_cuda else 1
    assert_within_bound(y, x @ weight.T, looseness * x.abs() @ weight.abs().T)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_no_token_depends_on_another(device, is_fp8):
    x, weight, bias, importance = operands(device, (150, 200))
    settings = {"input_activation": "silu"}
    if is_fp8:
        skip_without_fp8(device)
        weight, settings["weight_scale"] = weight.to(FP8), torch.ones((), device=device)

    def run(x):
        return sparse_input_linear(x, weight, bias, importance, gate=x.flip(-1), **settings)

    y, order = run(x), torch.randperm(len(x))
    assert run(x[order]).equal(y[order])
    for token in (0, 7, 8, 64, 149):
        others = 100 * torch.randn_like(x)
        others[::2, 3], others[1::2, 5], others[token] = torch.nan, torch.inf, x[token]
        assert run(others)[token].equal(y[token])
        assert run(x[token]).equal(y[token])


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_pass_applies_the_activation(device, activation, is_gated):
    x, gate = randn(2, 40, 64, device=device)
    eye = torch.eye(64).to(x)
    y = sparse_input_linear(x, eye, gate=gate if is_gated else None, input_activation=activation)
    exact = ACTIVATIONS[activation](gate.double()) * x if is_gated else ACTIVATIONS[activation](x.double())
    assert_within_bound(y, exact * (y != 0), x.abs() * (gate.abs() if is_gated else 1))
    # Values that round differently may swap places, but then they are nearly the same size.
    sizes = (each.abs().view(-1, 4).sort().values for each in (y.double(), pruned_by_token(exact)))
    torch.testing.assert_close(*sizes, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("ends", [(4, 0), (0, 9), (3, 5), (60, 60), (100, 1)])
def test_each_sequence_keeps_its_ends_dense(device, ends):
    x, weight, bias, importance = operands(device)
    gate = torch.randn_like(x)
    y = sparse_input_linear(
        x, weight, bias, importance, gate=gate, input_activation="relu", dense_tokens=ends
    )
    assert_linear(y, with_dense_ends(gate.relu() * x, importance, *ends), weight, bias)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_pass_straight_through_the_pruning(device, compiled):
    x, weight, bias, importance = operands(device, dtype=torch.float16)
    gate = torch.randn_like(x)

    def run(x, gate, weight, bias):
        settings = {"gate": gate, "input_activation": "relu", "dense_tokens": (2, 3)}
        return sparse_input_linear(x, weight, bias, importance, **settings)

    def reference(x, gate, weight, bias):
        inputs = gate.relu() * x
        kept = with_dense_ends(inputs.detach().half(), importance, 2, 3)
        return F.linear(inputs + (kept - inputs).detach(), weight, bias)

    ours = [each.requires_grad_() for each in (x, gate, weight, bias)]
    exact = [each.detach().double().requires_grad_() for each in ours]
    y = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(*ours)
    grad = torch.randn_like(y)
    expected = torch.autograd.grad(reference(*exact), exact, grad.double())
    for got, wanted in zip(torch.autograd.grad(y, ours, grad), expected, strict=True):
        assert (got - wanted).abs().max() < 2e-3 * wanted.abs().max()


def test_the_gradient_passes_an_fp8_weight_by(device):
    skip_without_fp8(device)
    x, weight, *_ = operands(device, (3, 16), 8)
    weight, scale = weight.to(FP8), 2.0 ** torch.arange(8, device=device)
    y = sparse_input_linear(x.requires_grad_(), weight, weight_scale=scale)
    y.backward(grad := torch.randn_like(y))
    assert_linear(x.grad, grad, (weight.double() * scale[:, None]).T)


def test_one_graph_serves_every_length(device):
    _, weight, bias, importance = operands(device)
    graphs = []

    def run(x):
        return sparse_input_linear(x, weight, bias, importance, gate=x, dense_tokens=(2, 3))

    compiled = torch.compile(
        run, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for tokens in (40, 4, 99):
        x = randn(tokens, 134, device=device, dtype=weight.dtype)
        assert compiled(x).equal(run(x))
    assert len(graphs) == 1


def test_it_follows_autocast(device):
    x, weight, bias, importance = operands(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        y = sparse_input_linear(x, weight, bias, importance)
    assert y.equal(sparse_input_linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16(), importance))


@pytest.mark.gpu
def test_a_cuda_graph_captures_it():
    x, *rest = operands(torch.device("cuda"), (300, 256))
    sparse_input_linear(x, *rest, dense_tokens=(4, 4))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = sparse_input_linear(x, *rest, dense_tokens=(4, 4))
    x.normal_()
    graph.replay()
    assert_linear(y, with_dense_ends(x, rest[2], 4, 4), *rest[:2])


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": torch.ones(2, 7)}, ValueError, r"x is \[2, 7\]; expected \[..., 8\]"),
        ({"x": torch.ones(2, 8).half()}, TypeError, "x is torch.float16, and the weight is torch.float32"),
        ({"weight": torch.ones(8)}, ValueError, r"expected \[out, in\]"),
        ({"weight": torch.ones(4, 8).to(FP8)}, ValueError, "weight_scale goes with an fp8 weight"),
        ({"weight_scale": torch.ones(3)}, ValueError, r"weight_scale is \[3\]; expected \[4\]"),
        ({"bias": [0.0]}, TypeError, "bias is a list"),
        ({"importance": torch.ones(4)}, ValueError, r"importance is \[4\]; expected \[8\]"),
        ({"gate": torch.ones(8)}, ValueError, r"gate is \[8\]; expected \[2, 8\]"),
        ({"input_activation": "tanh"}, ValueError, "activation is 'tanh'"),
        ({"dense_tokens": 4}, ValueError, "expected two counts"),
        ({"dense_tokens": (-1, 0)}, ValueError, "expected two counts"),
    ],
)
def test_bad_operands_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        sparse_input_linear(**{"x": torch.ones(2, 8), "weight": torch.ones(4, 8)} | changes)
