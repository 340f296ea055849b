"""Choosing the layers that prune their inputs, against twins in fp64 that prune with hooks."""

import copy
import json
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinmat
from architectures import example
from thinmat._compress.inputs.choice import _most_within
from thinmat._integrations.source import Source
from thinmat._nn.kinds import dense_weight_of
from tiny_models import tiny_model, tokens, transformers

each = pytest.mark.parametrize
LENGTH, LEAST, ENDS = 64, 32, (4, 4)
DATA = tokens(4, LENGTH).split(2)


def language_model(kind="llama"):
    return tiny_model(kind, num_hidden_layers=2, initializer_range=0.1)


def hooked_twin(dense, names, ends=(0, 0)):
    def prune(layer, args):
        x = args[0].clone()
        groups = x[..., ends[0] : x.shape[-2] - ends[1], :].unflatten(-1, (-1, 4))
        scores = groups.abs() * dense_weight_of(layer).norm(dim=0).view(-1, 4)
        groups.scatter_(-1, scores.topk(2, largest=False).indices, 0)
        return x

    twin = copy.deepcopy(dense).double()
    for name in names:
        twin.get_submodule(name).register_forward_pre_hook(prune)
    return twin


def chosen_in(model):
    return {name for name, layer in model.named_modules() if isinstance(layer, thinmat.SparseInputLinear)}


def distance(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm())


@each("kind", ["llama", "gpt2"])
def test_a_long_prompt_is_pruned_between_its_ends_and_all_else_is_exact(kind, device):
    dense = language_model(kind).to(device, torch.float16 if device.type == "cuda" else torch.float32)
    report = thinmat.sparsify_inputs(model := copy.deepcopy(dense), DATA, share=0.5, min_tokens=LEAST)
    assert chosen_in(model) == set(report.layers)
    assert 0.5 <= report.share < 0.7
    ids = tokens(2, LENGTH, seed=1).to(device)
    expected = hooked_twin(dense, report.layers, ENDS)(ids).logits
    allowed = 0.3 if device.type == "cuda" else 1e-3  # rounding decides near ties
    assert distance(model(ids).logits, expected) < allowed * distance(dense(ids).logits, expected)
    for short in (ids[:, : LEAST - 1], ids.view(-1, 1)):
        with thinmat.record_kernels() as kernels:
            assert distance(model(short).logits, dense(short).logits) < 1e-2 * allowed
        assert set(kernels) == {"dense"}
    torch.testing.assert_close(model.state_dict(), dense.state_dict(), atol=0, rtol=0)


@torch.no_grad()
def test_a_gated_mlp_is_gated_by_the_pass_that_prunes_unless_a_hook_would_miss_it():
    thinmat.sparsify_inputs(model := language_model(), DATA, share=1, min_tokens=LEAST)
    mlp, seen = model.model.layers[0].mlp, []
    x = torch.randn(2, LENGTH, mlp.down_proj.out_features)
    expected = mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))

    def gates_apart(function):
        graphs = []
        torch.compiler.reset()
        compiled = torch.compile(
            function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )
        assert max(distance(each(x), expected) for each in (function, compiled)) < 1e-5
        return any(node.target is operator.mul for node in graphs[0].graph.nodes)

    assert not gates_apart(mlp)
    assert not gates_apart(pickle.loads(pickle.dumps(mlp)))
    for child in (mlp.down_proj, mlp.act_fn):
        with child.register_forward_pre_hook(lambda *_: seen.append(1)):
            assert gates_apart(mlp)
    assert len(seen) == 4
    mlp.act_fn = nn.ReLU()
    assert mlp(x).equal(mlp.down_proj(mlp.gate_proj(x).relu() * mlp.up_proj(x)))


@pytest.mark.gpu
@torch.no_grad()
def test_a_gpu_prunes_only_where_it_gains_unless_told_when_to_prune():
    model = nn.Sequential(nn.Linear(64, 4096), nn.Linear(4096, 64)).to("cuda", torch.bfloat16)
    data = [torch.randn(64, 64, dtype=torch.bfloat16)]
    report = thinmat.sparsify_inputs(model, data, share=1, include=["*"])
    assert report.layers == ("0",)
    assert "outputs" in report.dense["1"]
    assert report.min_tokens > 2048  # so small a layer needs more
    for count in (report.min_tokens - 1, report.min_tokens):
        with thinmat.record_kernels() as kernels:
            model[0](torch.randn(count, 64, dtype=torch.bfloat16, device="cuda"))
        assert (kernels == ["dense"]) == (count < report.min_tokens)
    assert not thinmat.sparsify_inputs(model, data, skip=["0"], include=["1"]).layers
    assert thinmat.sparsify_inputs(model, data, share=1, include=["*"], min_tokens=8).layers == ("0", "1")


def test_the_reported_loss_is_that_of_decoding_after_a_prompt_and_fits_the_budget():
    dense, ids, shares = language_model(), torch.cat(DATA), []
    model = copy.deepcopy(dense)
    for error in (0.02, 0.002):
        report = thinmat.sparsify_inputs(model, DATA, error=error, min_tokens=48)
        prompt = model(ids[:, :48], use_cache=True)
        ours = model(ids[:, 48:], past_key_values=prompt.past_key_values).logits
        ours, theirs = (
            each[:, -17:-1].double().log_softmax(-1)
            for each in (torch.cat([prompt.logits, ours], 1), dense(ids).logits)
        )
        assert float(F.kl_div(ours, theirs, log_target=True, reduction="sum")) / 64 == pytest.approx(
            report.loss, 0.02
        )
        assert report.loss <= error < report.prompt_loss
        assert chosen_in(model) == set(report.layers)
        shares.append(report.share)
    assert shares[0] > shares[1] > 0
    # What a prompt's own tokens get from the last block reaches no later token.
    assert {f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")} <= set(report.layers)
    assert f"{report.share:.0%}" in str(report)
    assert f"{report.speedup:.2f}x" in str(report)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches, self.unused = nn.ModuleList(nn.Linear(32, 32) for _ in range(3)), nn.Linear(32, 32)

    def forward(self, x):
        return x + sum(gain * layer(x) for gain, layer in zip((1, 0.01, 0.1), self.branches, strict=True))


def test_any_module_gives_up_what_its_output_feels_least():
    dense, x = Branches(), torch.randn(4, 64, 32)
    with torch.inference_mode():
        report = thinmat.sparsify_inputs(model := copy.deepcopy(dense), [x], include=["*"])
        expected = hooked_twin(dense, report.layers)(x.double())
        assert distance(model(x), expected) < 1e-5
        assert distance(expected, dense(x)) == pytest.approx(report.loss, 1e-3)
        assert model(x[1:]).equal(dense(x[1:]))  # under 256 tokens
        assert model(x.view(-1, 1, 32)).equal(dense(x.view(-1, 1, 32)))  # a step of decoding
    assert (report.layers, report.measure) == (("branches.1", "branches.2"), "relative error")
    assert report.share == pytest.approx(2 / 3)
    assert "no input" in report.dense["unused"]


def test_no_token_depends_on_another_sequence_or_on_a_later_token():
    thinmat.sparsify_inputs(model := language_model(), DATA, share=1, min_tokens=LEAST)
    ids, changed = tokens(2, LENGTH), tokens(2, LENGTH, seed=1)
    changed[0, :40] = ids[0, :40]
    assert model(changed).logits[0, :40].equal(model(ids).logits[0, :40])


def test_padding_is_left_out_and_a_language_model_needs_no_data():
    model, ids = language_model(), torch.cat(DATA)
    padded = {"input_ids": F.pad(ids, (3, 9)), "attention_mask": F.pad(torch.ones_like(ids), (3, 9))}
    reports = [thinmat.sparsify_inputs(model, data, error=0.005) for data in (DATA, [padded], None)]
    assert (reports[0].layers, reports[0].loss) == (reports[1].layers, reports[1].loss)
    assert reports[2].layers


def test_a_layer_that_could_not_tell_decoding_from_a_prompt_stays_dense():
    report = thinmat.sparsify_inputs(language_model("opt"), DATA, share=1)  # its MLPs flatten the batch
    assert "sequences apart" in report.dense["model.decoder.layers.0.fc1"]


def test_experts_count_as_dense_arithmetic():
    report = thinmat.sparsify_inputs(language_model("mixtral"), DATA, share=1)
    attention, experts = 32 * (32 + 16 + 16 + 32), 2 * 3 * 32 * 48  # a token goes to two experts
    assert report.share == pytest.approx(attention / (attention + experts))
    assert "experts" in report.dense["model.layers.0.mlp.experts.down_proj"]


@each(
    "name",
    [
        "LlamaForCausalLM",
        "GPT2LMHeadModel",
        "BertModel",
        "T5ForConditionalGeneration",
        "FluxTransformer2DModel",
    ],
)
@torch.no_grad()
def test_the_choice_is_saved_and_densify_undoes_it(name, tmp_path):
    model, batch = example(name)
    dense, kinds = model(**batch)[0], [type(each) for each in model.modules()]
    report = thinmat.sparsify_inputs(model, [batch], share=0.5, min_tokens=8)
    assert distance(sparse := model(**batch)[0], dense) > 1e-4
    model.save_pretrained(tmp_path / "sparse")
    loaded = type(model).from_pretrained(tmp_path / "sparse").eval()
    for twin in (
        loaded,
        copy.deepcopy(model),
        *([pickle.loads(pickle.dumps(model))] if "GPT2" in name else []),
    ):
        assert chosen_in(twin) == set(report.layers)
        assert distance(twin(**batch)[0], sparse) < 1e-5
    assert not chosen_in(Source(str(tmp_path / "sparse")).load(None))  # the commands work on the weights
    thinmat.densify(loaded)
    assert [type(each) for each in loaded.modules()] == kinds
    assert distance(loaded(**batch)[0], dense) < 1e-5
    loaded.save_pretrained(tmp_path / "dense")
    assert "thinmat" not in (tmp_path / "dense/config.json").read_text()


def test_loading_follows_another_head_and_refuses_a_damaged_note(tmp_path):
    report = thinmat.sparsify_inputs(model := language_model(), DATA, share=0.5)
    model.save_pretrained(tmp_path)
    assert {f"model.{name}" for name in chosen_in(transformers.AutoModel.from_pretrained(tmp_path))} == set(
        report.layers
    )
    config = json.loads((tmp_path / "config.json").read_text())
    for note in ({"version": 2, "layers": {}}, {"version": 1, "layers": {"a": [None, -1, 0]}}):
        (tmp_path / "config.json").write_text(json.dumps(config | {"_thinmat_sparse_inputs": note}))
        with pytest.raises(ValueError, match="_thinmat_sparse_inputs"):
            type(model).from_pretrained(tmp_path)


def test_it_compiles_and_follows_new_weights():
    model, other, x = Branches(), Branches(), torch.randn(256, 32)
    report = thinmat.sparsify_inputs(model, [x], share=1, include=["*"])
    with torch.inference_mode():
        model.load_state_dict(other.state_dict())
    model(x).sum().backward()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert distance(compiled(x), hooked_twin(other, report.layers)(x.double())) < 1e-5


def test_other_verbs_say_what_is_in_their_way():
    report = thinmat.sparsify_inputs(model := language_model(), DATA, share=0.3)
    pruning = thinmat.prune_model(model, method="magnitude")
    assert {each.name for each in pruning.layers if "densify" in (each.reason or "")} == set(report.layers)


@torch.no_grad()
def test_packed_layers_stay_packed_beside_those_that_prune_their_inputs(tmp_path):
    thinmat.prune_model(model := language_model(), method="magnitude", skip=["*down_proj"])
    dense, ids = copy.deepcopy(model), tokens(2, LENGTH)
    thinmat.sparsify(model)
    report = thinmat.sparsify_inputs(model, DATA, share=1, min_tokens=LEAST)
    assert report.layers == tuple(f"model.layers.{at}.mlp.down_proj" for at in range(2))
    model.save_pretrained(tmp_path)
    expected = hooked_twin(dense, report.layers, ENDS)(ids).logits
    for twin in (model, type(model).from_pretrained(tmp_path)):
        assert distance(twin(ids).logits, expected) < 1e-4


@each("true_loss", [lambda n: 0.001 * n, lambda n: 1e-6 * n**3, lambda n: 0.2, lambda n: 0.0])
def test_the_search_ends_soon_within_the_budget_however_wrong_the_estimate(true_loss):
    tried = []
    count = _most_within(0.1, [0.004 * n for n in range(225)], lambda n: tried.append(n) or true_loss(n))
    assert count == 0 or true_loss(count) <= 0.1
    assert count == 224 or true_loss(count + 1) > 0.09
    assert len(tried) <= 11


@each(
    ("data", "settings", "words"),
    [
        (DATA, {"error": 0.1, "share": 0.5}, "not both"),
        (DATA, {"error": float("nan")}, "error is nan"),
        (DATA, {"share": 2}, "share is 2"),
        (DATA, {"min_tokens": 0}, "min_tokens is 0"),
        (DATA, {"skip": ["*"]}, "it was skipped"),
        ([], {}, "no batches"),
        ([tokens(2, 8)], {}, "no sequence of 16"),
        (DATA, {}, "NaN"),
    ],
)
def test_a_bad_request_changes_nothing(data, settings, words):
    model = language_model()
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(ValueError, match=words):
        thinmat.sparsify_inputs(model, data, **settings)
    assert not chosen_in(model)
