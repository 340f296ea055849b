"""thinmat.compare, against measures and roundings worked out here in fp64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinmat
from architectures import example
from thinmat._compress.quality import score
from tiny_models import tiny_model, tokens


def to_fp8(row):
    levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().nan_to_num()
    return nearest(row, levels * row.abs().max() / 448)


def to_int4(row):
    groups = row.split(64)
    return torch.cat([nearest(each, torch.linspace(each.min(), each.max(), 16).double()) for each in groups])


def nearest(values, levels):
    return levels[(values[:, None] - levels).abs().argmin(1)]


def rounded(model, names, to_levels):
    model = copy.deepcopy(model)
    for layer in map(model.get_submodule, names):
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
        weight.copy_(torch.stack([to_levels(row) for row in weight.double()]))
    return model


def with_sparse_copy(dense):
    report = thinmat.prune_model(sparse := copy.deepcopy(dense), method="magnitude")
    thinmat.sparsify(sparse)
    names = [each.name for each in report.layers if each.pattern]
    rivals = {"fp8": rounded(dense, names, to_fp8), "int4": rounded(dense, names, to_int4)}
    return {"model": sparse, "baseline": dense, **rivals}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_a_language_model_is_scored_on_its_real_tokens(kind, device):
    models = with_sparse_copy(tiny_model(kind, initializer_range=0.1))
    ids, mask = tokens(3), torch.arange(32) < torch.tensor([[32], [20], [7]])
    rows = [row[is_real][None] for row, is_real in zip(ids, mask, strict=True)]
    logits = {
        name: torch.cat([each(row).logits[0, :-1] for row in rows]).double() for name, each in models.items()
    }
    targets = torch.cat([row[0, 1:] for row in rows])
    pair = [
        models[name].to(device, torch.float32 if device.type == "cpu" else torch.float16)
        for name in ("model", "baseline")
    ]
    before = copy.deepcopy(pair[1].train().state_dict())

    found = thinmat.compare(*pair, [{"input_ids": ids, "attention_mask": mask.long()}])
    torch.testing.assert_close(pair[1].state_dict(), before, atol=0, rtol=0)
    assert pair[1].training
    tolerance = 1e-3 if device.type == "cpu" else 0.2
    for name, each in logits.items():
        got, (p, q) = getattr(found, name), (one.log_softmax(1) for one in (logits["baseline"], each))
        assert got.perplexity == pytest.approx(F.cross_entropy(each, targets).exp().item(), tolerance)
        if name != "baseline":
            assert got.kl_divergence == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), tolerance)
            assert got.top1_agreement == pytest.approx(
                (p.argmax(1) == q.argmax(1)).double().mean().item(), tolerance
            )
    assert found.speedup == found.baseline.milliseconds / found.model.milliseconds
    assert f"{found.int4.perplexity:.2f}" in str(found)


@torch.no_grad()
def test_any_module_is_scored_by_its_outputs():
    models = with_sparse_copy(
        nn.Sequential(nn.Linear(72, 128, bias=False), nn.Tanh(), nn.Linear(128, 64, bias=False))
    )
    x = torch.randn(10, 72)
    found, expected = (
        thinmat.compare(models["model"], models["baseline"], x.split(4)),
        models["baseline"](x).double(),
    )
    for name in ("model", "fp8", "int4"):
        y, got = models[name](x).double(), getattr(found, name)
        assert got.relative_error == pytest.approx(((y - expected).norm() / expected.norm()).item(), 1e-3)
        assert got.cosine_similarity == pytest.approx(F.cosine_similarity(y, expected).mean().item(), 1e-5)
        assert got.perplexity is got.kl_divergence is None
    weights = 128 * 72 + 64 * 128
    sizes = [each.bytes for each in (found.baseline, found.fp8, found.int4)]
    assert sizes == [4 * weights, weights + 4 * 192, weights // 2 + 4 * 2 * 192]
    assert found.fp8.bytes < found.model.bytes < 0.7 * found.baseline.bytes


def test_an_encoder_decoder_needs_only_its_encoders_input():
    model, batch = example("T5ForConditionalGeneration")
    found = thinmat.compare(model, model, [batch["input_ids"]])
    assert (found.model.kl_divergence, found.model.top1_agreement) == (0, 1)
    assert found.int4.kl_divergence > 0


def test_both_models_draw_the_same_random_numbers():
    model, batch = example("ViTMAEForPreTraining")
    before = torch.get_rng_state()
    assert score(model, model, [batch], None)["model"]["relative_error"] == 0
    assert torch.get_rng_state().equal(before)


def test_mistakes_are_named_and_leave_the_baseline_as_it_was():
    baseline, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(2, 8)
    with pytest.raises(ValueError, match=r"gives \[2, 4\], and the baseline \[2, 8\]"):
        thinmat.compare(nn.Linear(8, 4), baseline, [x])
    with pytest.raises(ValueError, match="not a finite number"):
        thinmat.compare(baseline, baseline, [x * torch.nan])
    before, calls = copy.deepcopy(baseline.state_dict()), iter([1, 0])
    baseline[1].register_forward_hook(lambda _, __, y: y * (1 / next(calls)))  # it fails while rounded
    with pytest.raises(ZeroDivisionError):
        thinmat.compare(nn.Linear(8, 8), baseline, [x])
    torch.testing.assert_close(baseline.state_dict(), before, atol=0, rtol=0)
