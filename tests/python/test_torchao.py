"""thinmat.compat.torchao, used as torchao's and PyTorch's documentation uses the originals."""

import contextlib
import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinmat
from reference import assert_linear, randn, two_four
from thinmat._reference import greedy_mask
from thinmat.compat.torchao import (
    SemiSparseActivationLinear,
    SemiSparseLinear,
    SparseSemiStructuredTensor,
    apply_fake_sparsity,
    semi_sparse_weight,
    semi_structured_sparsify,
    sparsify_,
    swap_linear_with_semi_sparse_linear,
    swap_semi_sparse_linear_with_linear,
    to_sparse_semi_structured,
)


def test_a_masked_layer_matches_dense(device):
    out, inputs, tokens = (3072, 10240, 3072) if device.type == "cuda" else (96, 320, 24)
    mask = torch.tensor([[0, 0, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0], [1, 1, 0, 0]], device=device)
    linear = nn.Linear(inputs, out, device=device).half()
    linear.weight = nn.Parameter(mask.tile(out // 4, inputs // 4).bool() * linear.weight)
    x = torch.rand(tokens, inputs, device=device).half()
    with torch.inference_mode(), thinmat.record_kernels() as kernels:
        dense = linear(x)
        sparse = SemiSparseLinear.from_dense(linear)(x)
    assert torch.allclose(sparse, dense, atol=1e-3)
    assert len(kernels) == 2
    assert "dense" not in kernels


def test_swapping_in_and_out_shares_the_parameters():
    model = nn.Sequential(nn.Linear(8, 12), nn.Sequential(nn.Linear(12, 8, bias=False), nn.Linear(8, 4)))
    parameters, x = list(model.parameters()), torch.randn(8, 8)
    dense = model(x)
    with pytest.warns(UserWarning, match=r"stay dense.*\['typo'\]"):
        swap_linear_with_semi_sparse_linear(
            model, {"0": SemiSparseLinear, "1.0": SemiSparseActivationLinear, "typo": SemiSparseLinear}
        )
    assert [type(layer) for layer in (model[0], *model[1])] == [
        SemiSparseLinear,
        SemiSparseActivationLinear,
        nn.Linear,
    ]
    hidden = model[0](x)
    assert_linear(hidden, x, model[0].weight * greedy_mask(model[0].weight), model[0].bias)
    assert_linear(model[1][0](hidden), thinmat.prune(hidden.detach()), model[1][0].weight)

    swap_semi_sparse_linear_with_linear(model)
    assert {type(layer) for layer in (model[0], *model[1])} == {nn.Linear}
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert torch.equal(model(x), dense)


# Each takes a sparse [12, 20] matrix, a dense [7, 20] one and a vector of 12. Only the first six suit a
# weight whose transpose is not 2:4.
PRODUCTS = [
    lambda s, a, b: F.linear(a.expand(2, 7, 20), s, b),
    lambda s, a, b: s @ a.t(),
    lambda s, a, b: a @ s.t(),
    lambda s, a, b: torch.addmm(b, a, s.T),
    lambda s, a, b: torch.addmm(b[:, None], s, a.t(), beta=2, alpha=-1),
    lambda s, a, b: torch.mm(s, a.t()).sum(1) + torch.matmul(s, a[0]) + F.linear(s, a, b[:7]).sum(1),
    lambda s, a, b: a[:, :12] @ s,
    lambda s, a, b: s.t() @ b,
    lambda s, a, b: s.to_dense() * 2,
]


def small_integers(*shape, device):
    """Their products are exact in every type."""
    return torch.randint(-3, 4, shape).to(device, torch.float16).requires_grad_()


def assert_same_with_gradients(multiply, sparse, source, dense):
    a, b = small_integers(7, 20, device=source.device), small_integers(12, device=source.device)
    got, expected = multiply(sparse, a, b), multiply(dense.requires_grad_(), a, b)
    assert torch.equal(got, expected)
    assert got.is_contiguous()
    grad = small_integers(*got.shape, device=source.device).detach()
    gradients = [
        torch.autograd.grad(y, (s, a, b), grad, materialize_grads=True)
        for y, s in ((got, source), (expected, dense))
    ]
    assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("multiply", PRODUCTS)
def test_sparsify_has_the_identity_as_its_gradient(device, multiply):
    source = small_integers(12, 20, device=device)
    sparse = semi_structured_sparsify(source, backend="cutlass")
    assert_same_with_gradients(multiply, sparse, source, source.detach() * greedy_mask(source))


@pytest.mark.parametrize("multiply", PRODUCTS[:6])
def test_products_of_a_packed_parameter(device, multiply):
    dense = thinmat.prune(small_integers(12, 20, device=device).detach())
    sparse = nn.Parameter(to_sparse_semi_structured(dense))
    a, b = small_integers(7, 20, device=device), small_integers(12, device=device)
    with torch.inference_mode(), thinmat.record_kernels() as kernels:
        assert torch.equal(multiply(sparse, a, b), multiply(dense, a, b))
    assert kernels
    assert "dense" not in kernels
    assert_same_with_gradients(multiply, sparse, sparse, dense)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_packed_tensor_survives_copying(device, mode):
    dense, file = two_four(12, 20, device), io.BytesIO()
    with mode():
        sparse = to_sparse_semi_structured(dense, alg_id=3)
        torch.save(sparse, file)
        file.seek(0)
        for other in (
            sparse.detach(),
            sparse.clone(),
            copy.deepcopy(sparse),
            torch.load(file),
            sparse.t().t(),
        ):
            assert type(other) is SparseSemiStructuredTensor
            assert torch.equal(other.to_dense(), dense)


def test_fake_sparsity_then_sparsify(device):
    model = nn.Sequential(nn.Linear(30, 16), nn.Linear(16, 8)).to(device, torch.float16)
    x, before = randn(2, 5, 30, device=device), copy.deepcopy(model)
    apply_fake_sparsity(model, lambda module, name: name == "0")
    assert torch.equal(model[0].weight, thinmat.prune(before[0].weight))
    with pytest.raises(ValueError, match="1: weight is not 2:4: row 0"):
        sparsify_(model, semi_sparse_weight())
    assert type(model[0].weight) is nn.Parameter

    apply_fake_sparsity(model)
    dense = copy.deepcopy(model).bfloat16()
    sparsify_(model, semi_sparse_weight(alg_id=1), lambda module, name: name == "0")
    sparsify_(model, semi_sparse_weight())
    model.bfloat16().load_state_dict(copy.deepcopy(model.state_dict()))
    assert all(isinstance(layer.weight, SparseSemiStructuredTensor) for layer in model)
    assert_linear(model[0](x.bfloat16()), x.bfloat16(), dense[0].weight, dense[0].bias)


@pytest.mark.parametrize("learns", [False, True])
def test_both_kinds_of_matrix_compile_whole(learns):
    torch.compiler.reset()
    layer, weight = nn.Linear(16, 8), torch.randn(16, 12, requires_grad=True)
    layer.weight = nn.Parameter(to_sparse_semi_structured(thinmat.prune(layer.weight)), learns)

    def model(x):
        return layer(F.linear(x, semi_structured_sparsify(weight)))

    x = torch.randn(5, 12)
    results = [run(x) for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager"))]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(y.sum(), weight)[0] for y in results))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda s: torch.ones(3, 8) @ s, NotImplementedError, "transpose of the weight, which is not 2:4"),
        (lambda s: s @ s.t(), NotImplementedError, "exactly one side"),
        (lambda s: s @ torch.ones(7, 3).half(), ValueError, r"expected \[..., 8\]"),
        (lambda s: torch.exp(s.t()), NotImplementedError, "does not support exp"),
        (lambda s: to_sparse_semi_structured(torch.ones(4, 8)), ValueError, "not 2:4: row 0"),
        (lambda s: semi_structured_sparsify(torch.ones(2, 4, 4)), ValueError, "expected a matrix"),
        (lambda s: semi_structured_sparsify(torch.ones(4, 4), "causal1122"), ValueError, "algo is"),
        (lambda s: sparsify_(nn.Linear(4, 4), "2:4"), TypeError, "expected semi_sparse_weight"),
        (lambda s: apply_fake_sparsity(nn.ReLU(), lambda *_: True), TypeError, "not an nn.Linear"),
    ],
)
def test_errors_name_the_cause(call, error, words):
    with pytest.raises(error, match=words):
        call(to_sparse_semi_structured(two_four(8, 8)))
