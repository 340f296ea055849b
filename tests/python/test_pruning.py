"""Pruning one weight."""

from pathlib import Path

import pytest
import torch

import thinmat
from thinmat._compress.prune import solver

FP8 = torch.float8_e4m3fn
CALIBRATED = ["wanda", "sparsegpt", "refit"]


def layer(rows=24, columns=200, tokens=800, device="cpu"):
    """Correlated channels of unequal sizes, as in a real model."""
    mixing = torch.eye(columns) + 0.1 * torch.randn(columns, columns)
    inputs = torch.randn(tokens, columns) @ mixing * torch.randn(columns).exp()
    return torch.randn(rows, columns).to(device), inputs.to(device)


def error_of(pruned, weight, inputs):
    return ((pruned.double() - weight.double()) @ inputs.double().T).square().sum().item()


def kept_in_groups(weight, group):
    return (
        torch.nn.functional.pad(weight != 0, (0, -weight.shape[1] % group)).unflatten(1, (-1, group)).sum(2)
    )


@pytest.mark.parametrize("pattern", ["2:4", "4:8", 0.5])
def test_sparsegpt_agrees_with_its_authors(device, pattern):
    files = pytest.importorskip("safetensors.torch")
    data = files.load_file(Path(__file__).parent / "data/sparsegpt_layer.safetensors", str(device))
    weight, inputs, theirs = data["weight"].float(), data["inputs"], data[f"pruned.{pattern}"]
    ours = thinmat.prune(weight, pattern, method="sparsegpt", inputs=inputs)
    assert error_of(ours, weight, inputs) == pytest.approx(error_of(theirs, weight, inputs), rel=0.01)
    assert ((ours == 0) == (theirs == 0)).float().mean() >= 0.95


def test_wanda_scores_within_rows_and_groups(device):
    weight, inputs = layer(device=device)
    scores = weight.double().abs() * inputs.double().norm(dim=0)
    for pattern, group, kept in (("2:4", 4, 2), ("3:8", 8, 3), (0.7, 200, 60)):
        grouped = scores.unflatten(1, (-1, group))
        mask = (grouped >= grouped.topk(kept).values[..., -1:]).flatten(1)
        pruned = thinmat.prune(weight, pattern, method="wanda", inputs=inputs.view(8, 100, 200))
        assert torch.equal(pruned, weight * mask)


def test_unstructured_magnitude_ranks_the_whole_weight_and_has_a_gradient(device):
    weight = (torch.randn(50, 30, device=device) * torch.arange(1, 31, device=device)).T.requires_grad_()
    pruned = thinmat.prune(weight, 0.8)
    mask = weight.abs() >= weight.abs().flatten().topk(300).values[-1]
    assert torch.equal(pruned, weight * mask)
    assert torch.equal(torch.autograd.grad(pruned.sum(), weight)[0], mask.float())


@pytest.mark.parametrize(
    ("pattern", "kept", "group"), [("2:4", 2, 4), ("1:3", 1, 3), ("5:48", 5, 48), (0.5, 0, 0)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_method_keeps_the_pattern_and_beats_the_last(device, pattern, kept, group, dtype):
    weight, inputs = (each.to(dtype) for each in layer(columns=202, device=device))
    original, errors = weight.clone(), []
    for method in ["magnitude", *CALIBRATED]:
        pruned = thinmat.prune(
            weight, pattern, method=method, inputs=None if method == "magnitude" else inputs
        )
        assert (pruned.dtype, pruned.device) == (dtype, device)
        if group:
            assert (kept_in_groups(pruned, group)[:, :-1] == kept).all()
            assert kept_in_groups(pruned, group).max() == kept
        else:
            assert (pruned == 0).sum() == weight.numel() / 2
        errors.append(error_of(pruned, weight, inputs))
    assert errors == sorted(errors, reverse=True)
    assert torch.equal(weight, original)


def test_the_refit_is_near_the_best_for_its_mask():
    weight, inputs = layer(rows=4, columns=64, tokens=4000)
    pruned = thinmat.prune(weight, method="refit", inputs=inputs)
    best = torch.zeros_like(weight, dtype=torch.float64)
    for row, is_kept in enumerate(pruned != 0):
        wanted = inputs.double() @ weight[row].double()
        best[row, is_kept] = torch.linalg.lstsq(inputs[:, is_kept].double(), wanted[:, None]).solution[:, 0]
    assert error_of(pruned, weight, inputs) < 1.01 * error_of(best, weight, inputs)


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
@pytest.mark.parametrize("method", ["sparsegpt", "refit"])
def test_the_sweep_makes_up_for_rounding(device, dtype, method):
    weight, inputs = layer(rows=64, device=device)
    inputs = (inputs @ (torch.eye(200, device=device) + 0.3)).half()
    weight = thinmat.prune(weight * torch.logspace(-2, 0, 64, device=device)[:, None]).half()
    weight[3] = 0
    swept = thinmat.prune(weight, method=method, inputs=inputs, dtype=dtype)
    assert (swept.value_dtype, swept.dtype, swept.pattern) == (dtype, torch.float16, "2:4")
    assert (swept.unpack()[weight == 0] != 0).float().mean() < 0.01
    nearest = thinmat.pack(weight, dtype=dtype)
    assert error_of(swept.unpack(), weight, inputs) < 0.8 * error_of(nearest.unpack(), weight, inputs)


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float16])
def test_packing_keeps_the_values_that_the_sweep_chose(dtype, weight_dtype):
    weight, inputs = layer()
    weight = (0.02 * weight).to(weight_dtype)
    ours, exact = (
        thinmat.prune(each, method="sparsegpt", inputs=inputs, dtype=dtype)
        for each in (weight, weight.float())
    )
    assert torch.equal(ours.float().unpack(), exact.unpack())


@pytest.mark.parametrize("method", ["sparsegpt", "refit"])
def test_few_tokens_get_more_damping_and_a_warning(device, method):
    weight, inputs = layer(tokens=20, device=device)
    with pytest.warns(UserWarning, match="20 tokens for 200 columns, so damping was raised to 10%"):
        pruned = thinmat.prune(weight, method=method, inputs=inputs)
    assert error_of(pruned, weight, inputs) < 0.5 * error_of(thinmat.prune(weight), weight, inputs)


@pytest.mark.parametrize("method", CALIBRATED)
def test_duplicate_huge_and_idle_channels(device, method):
    weight, inputs = layer(device=device)
    inputs[:, 8:100] = inputs[:, 7:8]
    inputs[:, 101] *= 1e6
    inputs[:, 104] = 0
    pruned = thinmat.prune(weight, method=method, inputs=inputs)
    assert pruned.isfinite().all()
    assert (kept_in_groups(pruned, 4) == 2).all()
    assert pruned[:, 101].all()
    assert not pruned[:, 104].any()


def test_a_singular_hessian_is_retried_with_more_damping(monkeypatch):
    monkeypatch.setattr(solver, "DAMPINGS", (1e-12, 1e-11, 0.1))
    weight, inputs = layer()
    inputs[:, 1:] = inputs[:, :1]
    with pytest.warns(UserWarning, match="singular Hessian, so damping was raised to 10%"):
        assert thinmat.prune(weight, method="sparsegpt", inputs=inputs).isfinite().all()
    monkeypatch.setattr(solver, "DAMPINGS", (1e-12,))
    with pytest.raises(ValueError, match="singular even with"):
        thinmat.prune(weight, method="sparsegpt", inputs=inputs)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda w, x: thinmat.prune(w, "5:4"), "n <= m <= 64"),
        (lambda w, x: thinmat.prune(w, "1:65"), "n <= m <= 64"),
        (lambda w, x: thinmat.prune(w, 50), "from 0 to 1"),
        (lambda w, x: thinmat.prune(w, float("nan")), "from 0 to 1"),
        (lambda w, x: thinmat.prune(w, 0.5, sparsity=0.5), "only for block patterns"),
        (lambda w, x: thinmat.prune(w, inputs=x), "takes no inputs"),
        (lambda w, x: thinmat.prune(w, method="wanda"), "needs inputs"),
        (lambda w, x: thinmat.prune(w, method="wanda", inputs=x.T), r"expected \[\.\.\., 200\]"),
        (lambda w, x: thinmat.prune(w, method="sparsegpt", inputs=x[:0]), "no tokens"),
        (lambda w, x: thinmat.prune(w, method="sparsegpt", inputs=0 * x), "only zeros"),
        (lambda w, x: thinmat.prune(w, method="refit", inputs=x / 0), "inputs hold NaN or Inf"),
        (lambda w, x: thinmat.prune(w, method="wanda", inputs=x * 1e30), "too large"),
        (lambda w, x: thinmat.prune(w / 0, method="refit", inputs=x), "weight holds NaN or Inf"),
        (
            lambda w, x: thinmat.prune(w, "block16", sparsity=0.5, method="wanda", inputs=x),
            "only by magnitude",
        ),
        (lambda w, x: thinmat.prune(w, "4:8", dtype=FP8), "must be 2:4"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ValueError, match=words):
        call(*layer())
