import copy
import weakref

import pytest
import torch
import torch.nn.utils.prune
from torch import nn

import thinmat

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 100}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0),
    "llama": lambda: transformers.LlamaConfig(**SMALL, intermediate_size=120),
}


def reasons(report):
    return {layer.name: layer.reason for layer in report.layers}


@pytest.mark.parametrize("name", CONFIGS)
def test_language_models_keep_their_answers(device, name):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).to(device, dtype).eval()
    untouched = [model.get_input_embeddings().weight.clone(), model.lm_head.weight.clone()]
    assert reasons(thinmat.prune_model(model, method="magnitude"))["lm_head"] == "it is the output head"
    exact = copy.deepcopy(model).double()
    report = thinmat.sparsify(model)

    assert [layer.name for layer in report.layers if not layer.pattern] == ["lm_head"]
    assert "dense: it is the output head" in str(report)
    assert report.bytes < 0.7 * report.dense_bytes
    assert torch.equal(model.get_input_embeddings().weight, untouched[0])
    assert torch.equal(model.lm_head.weight, untouched[1])
    ids = torch.randint(100, (2, 9), device=device)
    tolerance = 8 * torch.finfo(dtype).eps
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with torch.no_grad():
            logits = run(ids, use_cache=False).logits
        torch.testing.assert_close(logits.double(), exact(ids).logits, rtol=tolerance, atol=tolerance)
    assert model.generate(ids, min_new_tokens=3, max_new_tokens=3, pad_token_id=0).shape == (2, 12)
    assert thinmat.sparsify(model) == report


def test_each_dense_weight_is_freed_before_the_last_is_packed(monkeypatch):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    thinmat.prune_model(model, method="magnitude")
    weights, alive = [weakref.ref(layer.weight) for layer in model], []

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return thinmat.pack(*arguments)

    monkeypatch.setattr("thinmat._models.sparsify.pack", counting)
    thinmat.sparsify(model)
    assert alive == [4, 3, 2, 1]
    assert all(weight() is None for weight in weights)


def test_report_says_why_a_layer_stays_dense():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    names = ["plain", "hooked", "masked", "skipped", "twin", "other_twin"]
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in names})
    model.update(
        {"again": model["plain"], "scaled": Scaled(16, 16), "attention": nn.MultiheadAttention(16, 2)}
    )
    model.update(
        {"wide": nn.Linear(4, 4).double(), "meta": nn.Linear(4, 4, device="meta"), "lazy": nn.LazyLinear(4)}
    )
    model["hooked"].register_forward_hook(lambda *_: None)
    torch.nn.utils.prune.identity(model["masked"], "weight")
    model["twin"].weight = model["other_twin"].weight
    expected = {
        "hooked": "hooks",
        "masked": "computed",
        "skipped": "skipped",
        "twin": "tied to other_twin",
        "other_twin": "tied to twin",
        "scaled": "forward method",
        "attention.out_proj": "MultiheadAttention",
        "wide": "float64",
        "meta": "meta",
        "lazy": "ordinary",
    }
    for step in (thinmat.prune_model, thinmat.sparsify):
        found = reasons(step(model, skip=["skip*"]))
        assert found.pop("plain") is None
        assert found.keys() == expected.keys()
        assert all(expected[name] in found[name] for name in expected), found
    assert isinstance(model["again"], thinmat.SparseLinear)
    assert model["again"] is model["plain"]
    assert model["skipped"].weight.count_nonzero() == 256


def test_torch_transformer_layers_leave_their_fast_path():
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    thinmat.prune_model(model, method="magnitude")
    x = torch.randn(2, 5, 32)
    with torch.no_grad():
        expected = model(x)
        thinmat.sparsify(model)
        with thinmat.record_kernels() as kernels:
            torch.testing.assert_close(model(x), expected)
    assert len(kernels) == 2


def test_adapters_train_through_frozen_layers(device):
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 8)).to(device, torch.float16)
    thinmat.prune_model(model, skip="0")
    exact = copy.deepcopy(model).double()
    thinmat.sparsify(model)
    x = torch.randn(4, 16).to(device, torch.float16)
    model(x).sum().backward()
    exact(x.double()).sum().backward()
    torch.testing.assert_close(model[0].weight.grad.double(), exact[0].weight.grad, rtol=4e-3, atol=4e-3)


def test_mistakes_change_nothing():
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="'lm_haed', which matches"):
        thinmat.prune_model(model, skip=["lm_haed"])
    with pytest.raises(ValueError, match="pattern is"):
        thinmat.prune_model(model, "3:1")
    with pytest.raises(TypeError, match="from_dense"):
        thinmat.sparsify(model[0])
    with pytest.raises(TypeError, match="model is a str"):
        thinmat.sparsify("gpt2")
    assert model[0].weight.count_nonzero() == 64
