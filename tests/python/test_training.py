"""TrainingLinear, against the formulas for its three products in fp64."""

import copy
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thinmat
from reference import assert_linear, assert_within_bound, randn
from thinmat import TrainingLinear
from thinmat._bench import training as bench
from thinmat._bench.case import Case
from thinmat._reference import greedy_mask, pruned_by_token

both_kinds = pytest.mark.parametrize("sparse", ["weight", "activations"])


def pruned(matrix):
    return matrix.detach() * greedy_mask(matrix)


def assert_step(layer, x, run=None, dtype=None):
    """Runs a forward and a backward pass, and checks y and all three gradients element by element."""
    layer.zero_grad()
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, dtype=dtype, enabled=dtype is not None):
        y = layer(x) if run is None else run(x)
    dtype = dtype or x.dtype
    assert (y.shape, y.dtype, y.is_contiguous()) == ((*x.shape[:-1], layer.out_features), dtype, True)
    grad = torch.randn_like(y)
    y.backward(grad)

    tokens = x.shape[:-1].numel()
    y, grad, inputs, grad_x = (each.detach().reshape(tokens, each.shape[-1]) for each in (y, grad, x, x.grad))
    inputs, weight, bias = (each.detach().to(dtype) for each in (inputs, layer.weight, layer.bias))
    if layer.sparse == "weight":
        weight = pruned(weight)
    elif layer.sparse == "activations":
        inputs = pruned_by_token(inputs)

    def assert_sum(got, a, b, extra):  # a product may be rounded before `extra` is added
        a, b, roundings = a.double(), b.double(), torch.finfo(dtype).eps * 2.0**19
        assert_within_bound(got.to(dtype), a @ b + extra, a.abs() @ b.abs() + roundings * (a @ b).abs())

    assert_sum(y, inputs, weight.t(), bias.double())
    assert_sum(grad_x, grad, weight, 0)
    assert_sum(layer.weight.grad, grad.t(), inputs, 0)
    assert_sum(layer.bias.grad, grad.new_ones(tokens), grad, 0)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("out", "shape"), [(72, (40, 128)), (33, (2, 3, 5, 70)), (1, (3,)), (8, (0, 16))])
def test_gradients_match_fp64(device, sparse, dtype, out, shape):
    layer = TrainingLinear(shape[-1], out, device=device, dtype=dtype, sparse=sparse)
    x = randn(*shape, device=device, dtype=dtype)
    if device.type == "cuda" and dtype == torch.float32 and sparse == "weight":
        with pytest.raises(TypeError, match="under torch.autocast.*or convert the model"):
            layer(x)
    else:
        assert_step(layer, x)


@both_kinds
def test_strided_operands_and_a_broadcast_gradient(device, sparse):
    layer = TrainingLinear(36, 20, device=device, dtype=torch.bfloat16, sparse=sparse)
    layer.weight.data = layer.weight.data.t().contiguous().t()
    x = randn(3, 37, 10, device=device, dtype=torch.bfloat16)[:, 1:].mT
    assert_step(layer, x)
    y = layer(x).relu_()
    expected = torch.autograd.grad(y, layer.weight, torch.ones_like(y), retain_graph=True)
    assert torch.equal(torch.autograd.grad(y.sum(), layer.weight)[0], expected[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@both_kinds
def test_autocast_over_fp32_weights(device, sparse, dtype):
    layer = TrainingLinear(72, 40, device=device, sparse=sparse)
    assert_step(layer, randn(2, 9, 72, device=device, dtype=torch.float32), dtype=dtype)
    assert layer.weight.grad.dtype == torch.float32


def test_decay_is_exactly_the_pruned_weights(device):
    layer = TrainingLinear(30, 18, device=device, decay=0.25)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        y = layer(torch.ones(2, 30, device=device))
    y.backward(torch.zeros_like(y))
    torch.optim.SGD(layer.parameters(), 0).step()
    assert torch.equal(layer.weight.grad, 0.25 * layer.weight * ~greedy_mask(layer.weight.bfloat16()))


def test_only_the_needed_products_run(device):
    layer = TrainingLinear(64, 64, device=device, dtype=torch.float16)
    for x_learns, weight_learns in [(True, True), (True, False), (False, True)]:
        x = randn(8, 64, device=device).requires_grad_(x_learns)
        with thinmat.record_kernels() as kernels:
            layer.requires_grad_(weight_learns)(x).sum().backward()
        assert kernels[0].endswith("prune_and_pack")
        assert len(kernels) == 2 + x_learns + weight_learns
        assert kernels.count("dense") == weight_learns


def test_a_weight_with_the_pattern_is_left_as_it_is(device):
    seven = torch.tensor([[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1], [0, 1, 0, 1]])  # within no full mask
    eight = torch.tensor([[0, 0, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0], [1, 1, 0, 0]])
    layer = TrainingLinear(64, 32, bias=False, device=device, dtype=torch.float16)
    layer.weight.data *= torch.cat([seven, eight]).tile(4, 16).to(device)
    assert torch.equal(layer(torch.eye(64, device=device, dtype=torch.float16)), layer.weight.t())
    assert torch.equal(layer.freeze().weight.unpack(), layer.weight)


def test_the_mask_keeps_the_greedy_share(device):
    weight = randn(256, 256, device=device)
    layer = TrainingLinear(256, 256, device=device, dtype=torch.float16)
    layer.weight.data = weight
    kept = layer.freeze().weight.unpack()
    assert 0.815 < kept.double().square().sum() / weight.double().square().sum() < 0.825
    assert torch.equal(thinmat.pack(kept.t()).unpack(), kept.t())
    assert torch.equal(layer.cpu().freeze().weight.unpack(), kept.cpu())


def test_every_call_sees_the_current_weight(device):
    layer = TrainingLinear(64, 32, device=device)
    x, optimizer = (
        randn(8, 64, device=device, dtype=torch.float32),
        torch.optim.Adam(layer.parameters(), 1, fused=True),
    )
    with torch.autocast(device.type, dtype=torch.bfloat16):  # whose own cache of weights would go stale
        for change in (lambda: None, layer.weight.data.normal_, optimizer.step):
            change()
            y = layer(x)
            assert_linear(y, x.bfloat16(), pruned(layer.weight.bfloat16()), layer.bias.bfloat16())
            y.sum().backward()


@both_kinds
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, sparse, reentrant):
    layer = TrainingLinear(40, 24, device=device, sparse=sparse)
    x = randn(12, 40, device=device, dtype=torch.float32)
    assert_step(layer, x, lambda x: checkpoint(layer, x, use_reentrant=reentrant), torch.bfloat16)


@both_kinds
def test_compiles_whole_as_the_tokens_change(device, sparse):
    torch.compiler.reset()
    layer = TrainingLinear(72, 40, device=device, sparse=sparse)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 70, 131):
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert_step(
                layer, randn(2, tokens, 72, device=device, dtype=torch.float32), compiled, torch.bfloat16
            )


def test_compiled_checkpointed_model_follows_the_switch_to_dense():
    torch.compiler.reset()
    layer = TrainingLinear(40, 24, decay=4.0)
    compiled = torch.compile(
        lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    x = randn(12, 40, dtype=torch.float32)
    assert_step(layer, x, compiled)
    with torch.no_grad():
        assert torch.equal(compiled(x), layer(x))
        thinmat.train_dense(layer)
        assert torch.equal(compiled(x), F.linear(x, layer.weight, layer.bias))


@pytest.mark.gpu
def test_a_whole_step_in_a_cuda_graph():
    layer = TrainingLinear(512, 256, device="cuda", dtype=torch.bfloat16, decay=1.0)
    x, graph = randn(300, 512, device="cuda", dtype=torch.bfloat16).requires_grad_(), torch.cuda.CUDAGraph()

    def step():
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, (x, layer.weight), y.detach())

    step()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(2):
        layer.weight.data.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step()))


def small_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))


def test_train_switch_and_freeze(device):
    model, x = small_model().to(device), randn(6, 16, device=device, dtype=torch.float32)
    parameters, keys, calls = list(model.parameters()), list(model.state_dict()), []
    hook = model[0].register_forward_hook(lambda *_: calls.append(1))
    with torch.autocast(device.type, dtype=torch.bfloat16), torch.no_grad():
        dense = model(x)
        report = thinmat.train_sparse(model, decay=1e-4, skip=["4"])
        assert [(layer.pattern, layer.reason) for layer in report.layers[1:]] == [
            ("2:4", None),
            (None, "it was skipped"),
        ]
        assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
        assert list(model.state_dict()) == keys
        sparse = model(x)
        assert len(calls) == 2
        assert not torch.equal(sparse, dense)

        thinmat.train_dense(model)
        assert torch.equal(model(x), dense)
        assert [layer.pattern for layer in thinmat.freeze(model).layers] == [None] * 3

        thinmat.train_sparse(model, skip=["4"])
        assert "it has hooks" in thinmat.freeze(model, torch.bfloat16).layers[0].reason
        assert torch.equal(model(x), sparse)
        assert len(calls) == 4
        hook.remove()
        assert [layer.pattern for layer in thinmat.freeze(model, torch.bfloat16).layers] == [
            "2:4",
            "2:4",
            None,
        ]
        assert isinstance(model[2], thinmat.SparseLinear)
        assert torch.equal(model(x), sparse)


def test_pytorchs_encoder_stays_sparse_in_evaluation():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), 1)
    assert "reads its weight" in thinmat.train_sparse(model).layers[0].reason
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=padding), expected)


def test_copies_keep_their_settings():
    layer = TrainingLinear.from_dense(nn.Linear(8, 8).eval(), decay=0.5)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert (other.sparse, other.decay, other.training) == ("weight", 0.5, False)
        assert_step(other, torch.randn(3, 8))
    assert layer.to("meta")(torch.empty(5, 8, device="meta")).shape == (5, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda layer: layer(torch.ones(3, 7)), ValueError, r"x is \[3, 7\]; expected \[..., 8\]"),
        (
            lambda layer: layer(torch.ones(3, 8).half()),
            TypeError,
            "x is torch.float16, and the weight is torch.float32",
        ),
        (lambda layer: layer.double()(torch.ones(3, 8).double()), TypeError, "float64"),
        (lambda layer: layer(torch.ones(3, 8, device="meta")), ValueError, "x is on meta"),
        (lambda layer: layer.freeze(torch.int8), TypeError, "cannot freeze as torch.int8"),
        (lambda layer: thinmat.freeze(layer), TypeError, "use its freeze method"),
        (lambda layer: thinmat.train_sparse(layer, sparse="weights"), ValueError, "expected one of"),
        (lambda layer: thinmat.train_sparse(layer, decay=-1), ValueError, "decay is -1"),
        (lambda layer: thinmat.train_sparse(layer, sparse="activations", decay=1), ValueError, "prunes none"),
        (lambda layer: thinmat.train_sparse(layer, skip=["mlp"]), ValueError, "matches the full name of no"),
        (lambda _: thinmat.train_dense(small_model()), ValueError, "call train_sparse first"),
        (lambda _: TrainingLinear(8, 4, sparse=None).freeze(), ValueError, "not pruned"),
        (lambda _: TrainingLinear.from_dense(nn.ReLU()), TypeError, "expected an nn.Linear"),
        (
            lambda layer: torch.autograd.grad(layer(torch.ones(8)).sum(), layer.weight, create_graph=True),
            NotImplementedError,
            "second derivatives",
        ),
    ],
)
def test_errors_name_the_cause(call, error, words):
    with pytest.raises(error, match=words):
        call(TrainingLinear(8, 4))


@pytest.mark.parametrize(
    "prepare",
    [bench.prepare_pruning, bench.prepare_forward, bench.prepare_step, bench.prepare_activation_step],
)
def test_the_benchmark_checks_what_it_times(device, prepare, monkeypatch):
    case = Case(64, 128, 16, 0.5, torch.bfloat16, device, 1, None, False)
    assert prepare(case).error <= 1
    monkeypatch.setattr(bench, "greedy_mask", lambda matrix: greedy_mask(matrix.clamp(min=0)))
    monkeypatch.setattr(bench, "pruned_by_token", pruned)
    assert prepare(case).error > 1


def test_example_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_sparse.py", "--width=64", "--context=16", "--steps=40"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_sparse.py"), run_name="__main__")
    losses = {words[0]: float(words[6]) for words in map(str.split, capsys.readouterr().out.splitlines()[1:])}
    assert losses["dense"] != losses["sparse"]
    assert max(losses.values()) < 3.5  # guessing gives 5.5
