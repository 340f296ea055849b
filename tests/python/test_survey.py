"""What the verbs leave alone, and that a model still runs after them."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import thinmat
from thinmat.compat import torchao

transformers = pytest.importorskip("transformers")
each = pytest.mark.parametrize

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2}
IDS = torch.arange(3, 19).view(2, 8)


def build(kind, auto=transformers.AutoModelForCausalLM, **settings):
    return auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **settings)).eval()


def by_magnitude(model, **settings):
    return thinmat.prune_model(model, method="magnitude", **settings)


def dense_roles(report):
    return {each.name: each.role for each in report.layers + report.others if not each.pattern}


@each("verb", [by_magnitude, thinmat.train_sparse])
def test_task_heads_are_left_alone_in_a_wrapped_model(verb):
    model = nn.ModuleList([build("bert", transformers.AutoModelForQuestionAnswering, intermediate_size=48)])
    model.append(nn.ModuleDict({"policy": build("llama", **GATED), "value_head": nn.Linear(32, 1)}))
    left = [layer.name for layer in verb(model).layers if not layer.pattern]
    assert left == ["0.qa_outputs", "1.policy.lm_head", "1.value_head"]


def test_every_matrix_has_a_role_and_the_share_counts_them_all():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = build("qwen2_moe", shared_expert_intermediate_size=16, **GATED, **experts)
    model.extra = nn.Conv1d(4, 4, 3)
    total, matrices = model.num_parameters(), sum(each.dim() > 1 for each in model.parameters())
    by_magnitude(model)
    report = thinmat.sparsify(model)
    assert len(report.layers + report.others) == matrices
    assert {
        name.removeprefix("model.layers.0.mlp."): role
        for name, role in dense_roles(report).items()
        if ".1." not in name
    } == {
        "gate.weight": "router",
        "shared_expert_gate": "router",
        "model.embed_tokens.weight": "embedding",
        "lm_head": "head",
        "extra.weight": "convolution",
    }
    share = 2 * (2 * 32 * 32 + 2 * 16 * 32 + (1 + 4) * 3 * 16 * 32) / total
    assert report.sparse_share == pytest.approx(share)
    assert f"{share:.1%} of the model's parameters" in str(report)


def test_protected_layers_are_packed_only_when_named():
    names = ["gate", "lora_A", "head", "zero", "experts"]
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})
    for name, layer in model.items():
        layer.weight.data = thinmat.prune(layer.weight.data) * (name != "zero")
    assert list(dense_roles(thinmat.sparsify(model))) == names[:4]
    assert list(dense_roles(thinmat.sparsify(model, include=["head", "z*"]))) == names[:2]
    with pytest.raises(ValueError, match="include has 'haed'"):
        thinmat.sparsify(model, include=["haed"])


def project(layer, x):
    return x @ layer.weight.T


class Reader(nn.Module):
    """Reads each layer in another way, and only calls the last three."""

    def __init__(self):
        super().__init__()
        for name in ("direct", "aliased", "handed", "named", "by_property", "in_training", "asked", "off"):
            self.add_module(name, nn.Linear(8, 8))
        self.stack = nn.ModuleList([nn.Linear(8, 8)])
        self.pair = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.slow = False

    @property
    def matrix(self):
        return self.by_property.weight

    def forward(self, x):
        alias = self.aliased
        x = project(self.handed, x @ self.direct.weight.T @ alias.weight) @ self.matrix
        for _, layer in enumerate(self.stack):
            x = x @ layer.weight @ getattr(self, "named").weight @ self.pair[0].weight  # noqa: B009
        if self.training:
            x = x @ self.in_training.weight
        x = self.asked(x.to(self.asked.weight.dtype))
        if self.slow and len(x):
            x = x @ self.off.weight
        return self.pair[1](self.off(x))


def test_a_weight_that_its_parent_reads_stays_dense():
    model, x = Reader().eval(), torch.randn(2, 8)
    torchao.apply_fake_sparsity(model)
    expected, report = model.train()(x), thinmat.sparsify(model.eval())
    assert [layer.name for layer in report.layers if layer.pattern] == ["asked", "off", "pair.1"]
    assert report.layers[0].reason == "Reader reads its weight directly"
    torch.testing.assert_close(model.train()(x), expected)


def test_a_parent_with_no_source_is_judged_by_the_names_that_it_uses():
    names = {}
    exec("def forward(self, x): return x @ self.inner.weight", names)
    model = type("Typed", (nn.Module,), {"forward": names["forward"]})()
    model.inner = nn.Linear(8, 8)
    assert "reads its weight" in by_magnitude(model).layers[0].reason


@each(
    ("kind", "settings"),
    [
        ("mamba", {"state_size": 8}),
        ("jamba", GATED | {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1}),
        ("rwkv", {"rescale_every": 1}),
        ("falcon", {}),
        ("bloom", {}),
        ("gpt2", {}),
    ],
)
@torch.no_grad()
def test_a_model_runs_after_each_verb_and_ends_in_its_own_classes(kind, settings):
    model = build(kind, **settings)
    classes = [type(each) for each in model.modules()]
    by_magnitude(model)
    expected, shapes = model(IDS).logits, {name: each.shape for name, each in model.state_dict().items()}
    report = thinmat.sparsify(model)
    assert report.sparse_share > (0.8 if kind in ("falcon", "bloom") else 0.2)
    for verb in (thinmat.sparsify, thinmat.train_sparse, thinmat.freeze, thinmat.densify):
        verb(model)
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert [type(each) for each in model.modules()] == classes
    assert {name: each.shape for name, each in model.state_dict().items()} == shapes


@each(
    ("forward", "is_linear"),
    [
        (lambda self, x: x @ self.weight.T + self.bias, True),
        (lambda self, x: x @ self.weight.T, False),
        (lambda self, x: F.linear(x, self.weight, self.bias).clamp(max=1e4), False),
        (lambda self, x: F.dropout(F.linear(x, self.weight, self.bias), 0.01, self.training), False),
        (lambda self, x, scale=1: F.linear(x, self.weight, self.bias), False),
    ],
)
def test_a_subclass_counts_as_linear_only_if_it_does_nothing_else(forward, is_linear):
    model = nn.Sequential(type("Own", (nn.Linear,), {"forward": forward})(8, 8)).eval()
    assert bool(by_magnitude(model).layers[0].pattern) == is_linear


@each("compute", [parametrizations.weight_norm, functools.partial(prune.identity, name="weight")])
@each(
    "use",
    [
        thinmat.SparseLinear.from_dense,
        thinmat.TrainingLinear.from_dense,
        functools.partial(thinmat.ThresholdLinear, threshold=0),
        torchao.apply_fake_sparsity,
    ],
)
def test_a_computed_weight_is_refused(compute, use):
    with pytest.raises(ValueError, match="its weight is computed"):
        use(compute(nn.Linear(8, 8)))


class MLP(nn.Module):
    def __init__(self, act_fn, limit=None):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(8, 8) for _ in range(3))
        self.act_fn, self.limit = act_fn, limit

    def forward(self, x):
        up = self.up_proj(x) if self.limit is None else self.up_proj(x).clamp(max=self.limit)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * up)


def test_an_mlp_with_a_clamp_is_not_thresholded():
    assert thinmat.ThresholdMLP(MLP(nn.SiLU()), 0).activation == "silu"
    for mlp in (MLP(nn.SiLU(), 1e6), MLP(nn.ReLU6()), MLP(lambda x: F.gelu(x).clamp(max=10))):
        with pytest.raises(TypeError, match="is not down_proj"):
            thinmat.ThresholdMLP(mlp, 0)


def test_thresholds_hold_in_pytorchs_encoder_and_in_a_file_with_a_byte_order_mark(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    reference, x, path = copy.deepcopy(model), torch.randn(2, 5, 16), tmp_path / "thresholds.json"
    reference.layers[0].linear1.register_forward_pre_hook(lambda _, given: F.hardshrink(given[0], 0.5))
    thinmat.Thresholds(method="teal", values={"layers.0.linear1": 0.5}).save(path)
    path.write_text(path.read_text(), encoding="utf-8-sig")
    thinmat.apply_thresholds(model, thinmat.Thresholds.load(path))
    with torch.no_grad():
        torch.testing.assert_close(model(x), reference(x))
