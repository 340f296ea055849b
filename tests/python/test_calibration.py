"""Pruning whole models on calibration data."""

import copy

import pytest
import torch
from torch import nn

import thinmat
from thinmat._compress.prune import calibration
from thinmat._nn.kinds import dense_weight_of
from thinmat._nn.stacks import stacks_in
from tiny_models import SETTINGS, tiny_model, tokens

BATCHES = tokens(12).split(4)


def distance(model, dense):
    ours, theirs = (each(tokens(8, seed=1).to(each.device)).logits.float().cpu() for each in (model, dense))
    return ((ours - theirs).norm() / theirs.norm()).item()


def input_of(model, name):
    seen = []
    hook = model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    for batch in BATCHES:
        model(batch)
        if stacks_in(model):  # a mixture of experts also gets some tokens as first ones
            model(batch[:, 8::16].reshape(-1, 1))
    hook.remove()
    return torch.cat([x.flatten(0, -2) for x in seen])


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_block_is_pruned_on_what_the_pruned_blocks_before_it_give(kind):
    dense = tiny_model(kind)
    model, mixed = copy.deepcopy(dense), copy.deepcopy(dense)
    report = thinmat.prune_model(model, method="sparsegpt", calibration=BATCHES)
    names = [layer.name for layer in report.layers if layer.pattern and layer.role != "experts"]
    assert len(names) >= 12
    last = [name for name in names if ".2." in name]
    earlier = {name: each for name, each in model.state_dict().items() if ".2." not in name}
    mixed.load_state_dict(earlier, strict=False)
    for name in last:
        weight = dense_weight_of(dense.get_submodule(name))
        expected = thinmat.prune(weight, method="sparsegpt", inputs=input_of(mixed, name))
        torch.testing.assert_close(dense_weight_of(model.get_submodule(name)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "mistral", "opt", "gpt2", "bloom"])
def test_the_refit_is_closest_to_the_dense_model(device, kind):
    dense, distances = tiny_model(kind).to(torch.float32 if device.type == "cpu" else torch.float16), []
    for method in ("sparsegpt", "refit"):
        model = copy.deepcopy(dense)
        pruned = thinmat.prune_model(model, method=method, calibration=BATCHES, device=device)
        assert {each.device.type for each in model.parameters()} == {"cpu"}
        packed = thinmat.sparsify(model)
        assert [each.pattern for each in packed.layers] == [each.pattern for each in pruned.layers]
        distances.append(distance(model.to(device), dense))
    assert distances[1] < 0.8 * distances[0]


def test_layers_with_one_input_share_a_hessian(monkeypatch):
    made, real = [], calibration.Solver
    monkeypatch.setattr(calibration, "Solver", lambda *arguments: made.append(1) or real(*arguments))
    thinmat.prune_model(tiny_model(), method="sparsegpt", calibration=BATCHES)
    assert len(made) == 3 * 4


@pytest.mark.gpu
def test_one_block_is_on_the_gpu_at_a_time():
    model, most = tiny_model().half(), []
    untouched = model.model.layers[0].input_layernorm.weight.data_ptr()
    for block in model.model.layers:
        block.mlp.register_forward_hook(
            lambda *_: most.append(sum(each.mlp.up_proj.weight.is_cuda for each in model.model.layers))
        )
    thinmat.prune_model(model, method="sparsegpt", calibration=BATCHES, device="cuda")
    assert set(most) == {1}
    assert model.model.layers[0].mlp.up_proj.weight.eq(0).float().mean() >= 0.5
    assert model.model.layers[0].input_layernorm.weight.data_ptr() == untouched


@pytest.mark.parametrize("method", ["wanda", "refit"])
def test_padding_is_not_calibrated_on(method):
    plain, padded = tiny_model(), tiny_model()
    thinmat.prune_model(plain, method=method, calibration=BATCHES)
    pad = nn.ConstantPad1d((0, 20), 0)
    batches = ({"input_ids": pad(ids), "attention_mask": pad(torch.ones_like(ids))} for ids in BATCHES)
    thinmat.prune_model(padded, method=method, calibration=batches)
    assert distance(padded, plain) < 0.01


def test_any_module_can_be_calibrated_and_keeps_its_mode():
    shared = nn.Linear(16, 16)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(), shared, nn.ReLU(), shared, nn.Linear(16, 4))
    x = torch.randn(100, 8)
    expected = thinmat.prune(model[0].weight, method="refit", inputs=x)
    report = thinmat.prune_model(model, method="refit", calibration=x)
    assert [layer.pattern for layer in report.layers] == ["2:4"] * 3
    torch.testing.assert_close(model[0].weight, expected)
    assert model[1].training
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "refit"])
def test_a_layer_without_input_is_not_erased(method):
    model = tiny_model()
    model.model.layers[1].mlp.spare = nn.Linear(32, 32)
    model.model.layers[1].mlp.act_fn = nn.Threshold(torch.inf, 0)
    before = copy.deepcopy(model.state_dict())
    report = thinmat.prune_model(model, method=method, calibration=BATCHES)
    idle = [layer.name for layer in report.layers if layer.reason == "it saw no input during calibration"]
    assert idle == ["model.layers.1.mlp.down_proj", "model.layers.1.mlp.spare"]
    assert all(torch.equal(model.get_submodule(name).weight, before[f"{name}.weight"]) for name in idle)


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "refit"])
def test_nan_activations_stop_at_a_named_layer(method):
    model = tiny_model()
    model.model.layers[1].post_attention_layernorm.weight[3] = torch.nan
    with pytest.raises(
        ValueError, match=r"cannot prune model\.layers\.1\.mlp\.gate_proj: its inputs hold NaN"
    ):
        thinmat.prune_model(model, method=method, calibration=BATCHES)
    assert all(layer.weight.isfinite().all() for layer in model.modules() if isinstance(layer, nn.Linear))


def test_few_tokens_are_a_line_in_the_report():
    report = thinmat.prune_model(tiny_model(), method="sparsegpt", calibration=tokens(1, 40))
    assert [layer.name for layer in report.layers if layer.warning] == [
        f"model.layers.{index}.mlp.down_proj" for index in range(3)
    ]
    assert "2:4, but it saw 40 tokens for 48 columns, so damping was raised to 10%" in str(report)


def test_the_default_is_the_best_method_that_the_data_allows():
    given, expected = tiny_model(), tiny_model()
    report = thinmat.prune_model(given, calibration=BATCHES)
    thinmat.prune_model(expected, method="refit", calibration=BATCHES)
    assert distance(given, expected) == 0
    assert str(report).endswith("Pruned by refit on calibration data")
    assert (
        thinmat.prune_model(tiny_model(), "block16", sparsity=0.5, calibration=BATCHES).method == "magnitude"
    )
    assert "Pruned by magnitude for want of data" in str(thinmat.prune_model(tiny_model().model))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: nn.ModuleDict({"policy": model})])
def test_a_language_model_writes_its_own_text(wrap, device):
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    dense, model, crude = (tiny_model().to(dtype) for _ in range(3))
    state = torch.get_rng_state()
    report = thinmat.prune_model(wrap(model), device=device)
    assert torch.get_rng_state().equal(state)
    assert (report.method, report.calibration.endswith("tokens that the model wrote")) == ("refit", True)
    assert {each.device.type for each in model.state_dict().values()} == {"cpu"}
    thinmat.prune_model(crude, method="magnitude")
    assert distance(model, dense) < 0.9 * distance(crude, dense)


def test_a_head_is_pruned_if_it_is_named():
    report = thinmat.prune_model(tiny_model("qwen2"), calibration=BATCHES, include=["lm_head"])
    assert all(layer.pattern for layer in report.layers)


def test_named_and_sensitive_layers_stay_dense():
    model = tiny_model()
    model.model.layers[1].mlp.down_proj.weight *= 1000
    report = thinmat.prune_model(model, method="wanda", calibration=BATCHES, skip=["*.0.*"], keep_dense=0.2)
    spared = [layer for layer in report.layers if layer.reason == "it is among the most sensitive"]
    assert {layer.name.rpartition(".")[0] for layer in spared} == {"model.layers.1.mlp"}
    assert (
        0.1 < sum(layer.bytes for layer in spared) / sum(layer.bytes for layer in report.layers[7:-1]) <= 0.2
    )
    assert all(
        bool(model.get_submodule(each.name).weight.all()) == bool(each.reason) for each in report.layers[:-1]
    )


def test_the_report_names_what_will_not_be_faster():
    text = str(thinmat.prune_model(tiny_model("mixtral"), 0.5, method="magnitude"))
    assert "50% unstructured, but no kernel takes this pattern, so it will not be faster" in text


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("method", ["magnitude", "sparsegpt", "refit"])
def test_eight_bit_layers_are_packed_at_once(dtype, method):
    dense, wide, narrow = (tiny_model("gpt2") for _ in range(3))
    batches = None if method == "magnitude" else BATCHES
    thinmat.prune_model(wide, method=method, calibration=batches)
    thinmat.prune_model(narrow, method=method, calibration=batches, dtype=dtype)
    assert [
        each.weight.value_dtype for each in narrow.modules() if isinstance(each, thinmat.SparseLinear)
    ] == [dtype] * 12
    assert distance(narrow, dense) < 1.15 * distance(wide, dense)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"method": "wanda"}, ValueError, "needs calibration"),
        ({"method": "wanda", "calibration": []}, ValueError, "no batches"),
        ({"method": "wanda", "calibration": ["some text"]}, TypeError, "is a str"),
        ({"method": "magnitude", "calibration": BATCHES}, ValueError, "takes no calibration"),
        ({"keep_dense": 0.1}, ValueError, "calibration data"),
        ({"method": "wanda", "calibration": BATCHES, "keep_dense": 10}, ValueError, "from 0 to 1"),
        ({"dtype": torch.int32}, TypeError, "dtype is torch.int32"),
    ],
)
def test_refusals(arguments, error, words):
    with pytest.raises(error, match=words):
        thinmat.prune_model(tiny_model().model, **arguments)
