"""Activation sparsity in whole models."""

import copy
import json
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import thinmat
from thinmat._bench import gather as bench
from thinmat._bench.case import Case
from tiny_models import command

ROOT = Path(__file__).parents[2]
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 100}
EVERY_KIND = pytest.mark.parametrize(
    ("name", "method"), [("llama", "teal"), ("llama", "cats"), ("gpt2", "teal")]
)


def language_model(name="llama", device="cpu"):
    own = {"intermediate_size": 120, "mlp_bias": True} if name == "llama" else {}
    config = transformers.AutoConfig.for_model(name, **SMALL, **own, bos_token_id=0, eos_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def text(batches=2):
    return list(torch.randint(100, (batches, 4, 24)))


def thresholded(name="llama", method="teal", device="cpu"):
    dense = language_model(name, device)
    thresholds = thinmat.calibrate_thresholds(dense, text(), 0.4, method=method)
    sparse = copy.deepcopy(dense)
    thinmat.apply_thresholds(sparse, thresholds)
    return dense, sparse, thresholds


def masked_by_hooks(dense, thresholds):
    for name, value in thresholds.values.items():
        if thresholds.method == "teal":
            dense.get_submodule(name).register_forward_pre_hook(lambda _, x, at=value: F.hardshrink(x[0], at))
        else:
            dense.get_submodule(name).act_fn.register_forward_hook(
                lambda *call, at=value: F.hardshrink(call[2], at)
            )
    return dense


@EVERY_KIND
@torch.no_grad()
def test_models_reach_the_sparsity_and_equal_masked_dense(device, name, method):
    dense, sparse, thresholds = thresholded(name, method, device)
    assert len(thresholds.values) == (2 if method == "cats" else 14 if name == "llama" else 8)
    report = thinmat.measure_sparsity(sparse, text())
    assert report.sparsity == pytest.approx(0.4, abs=0.02)
    assert all(share == pytest.approx(0.4, abs=0.06) for share in report.layers.values())
    assert 0.1 < report.weights_skipped < report.sparsity
    assert f"{report.sparsity:.1%} of the activations" in str(report)

    ids = torch.randint(100, (1, 3), device=device)
    unmasked = dense(ids).logits
    with thinmat.record_kernels() as kernels:
        logits = sparse(ids).logits
    assert len(kernels) == len(thresholds.values)
    assert "dense" not in kernels
    torch.testing.assert_close(logits, masked_by_hooks(dense, thresholds)(ids).logits)
    assert not torch.allclose(logits, unmasked, atol=1e-4)


@EVERY_KIND
@torch.no_grad()
def test_thresholds_are_saved_and_loaded_with_the_model(tmp_path, name, method):
    dense, sparse, _ = thresholded(name, method)
    torch.testing.assert_close(sparse.state_dict(), dense.state_dict(), rtol=0, atol=0)
    sparse.save_pretrained(tmp_path)
    loaded, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.randint(100, (1, 3))
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, thinmat_thresholds=None)
    torch.testing.assert_close(plain(ids).logits, dense(ids).logits)
    trunk = transformers.AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(trunk(ids)[0], sparse.base_model(ids)[0])
    thinmat.apply_thresholds(trunk)  # which changes nothing more
    torch.testing.assert_close(trunk(ids)[0], sparse.base_model(ids)[0])
    assigned = copy.deepcopy(sparse).double().float()
    assigned.load_state_dict(dense.state_dict(), assign=True)
    expected = sparse(ids).logits
    for model in (loaded, assigned, pickle.loads(pickle.dumps(sparse))):
        with thinmat.record_kernels() as kernels:
            torch.testing.assert_close(model(ids).logits, expected)
        assert not any(kernel == "dense" or "strided" in kernel for kernel in kernels)
    down = (
        assigned.model.layers[0].mlp.down_proj.weight.t()
        if name == "llama"
        else assigned.transformer.h[0].mlp.c_proj.weight
    )
    assert down.is_contiguous()


@pytest.mark.parametrize("method", ["teal", "cats"])
def test_generate_with_compilation(device, method):
    _, sparse, _ = thresholded("llama", method, device)
    ids = torch.randint(1, 100, (1, 20), device=device)
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "pad_token_id": 0, "cache_implementation": "static"}
    expected, graphs = sparse.generate(ids, **settings, disable_compile=True), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    compile_config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    compile_config._compile_all_devices = True
    torch.compiler.reset()
    assert torch.equal(sparse.generate(ids, **settings, compile_config=compile_config), expected)
    assert len(graphs) == 1
    assert graphs[0].count("thinmat.gather") == (14 if method == "teal" else 2)


def small_network():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))


def test_version_1_files_keep_opening(tmp_path):
    kept = Path(__file__).parent / "data/thresholds_v1.json"
    thresholds, model = thinmat.Thresholds.load(kept), small_network()
    assert thresholds == thinmat.Thresholds(method="teal", values={"0": 0.5, "2": 0.125})
    thinmat.apply_thresholds(model, thresholds)
    assert [model[0].threshold, model[2].threshold] == [0.5, 0.125]
    thresholds.save(tmp_path / "again.json")
    assert [each.read_text() for each in tmp_path.iterdir()] == [kept.read_text()]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "version 2"),
        ({"version": None}, "no version"),
        ({"method": "other"}, "method is 'other'"),
        ({"values": [1]}, "not a mapping"),
        ({"values": {"a": -1}}, "a: threshold is -1"),
        ({"values": {"a": "1"}}, "a: threshold is '1'"),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, change, words):
    path = tmp_path / "bad.json"
    path.write_text(json.dumps({"version": 1, "method": "teal", "values": {}} | change))
    with pytest.raises(ValueError, match=f"bad.json: .*{words}"):
        thinmat.Thresholds.load(path)


def test_a_refused_swap_changes_nothing_and_a_second_sets_new_values():
    model = small_network()
    with pytest.raises(ValueError, match="cannot threshold 1 by teal: the model has no such module"):
        thinmat.apply_thresholds(model, thinmat.Thresholds(method="teal", values={"0": 1, "1": 1}))
    assert type(model[0]) is nn.Linear
    assert model[0].weight.is_contiguous()
    with pytest.raises(ValueError, match="not saved with thresholds"):
        thinmat.apply_thresholds(model)
    with pytest.raises(ValueError, match="no thresholds"):
        thinmat.measure_sparsity(model, [torch.randn(1, 16)])
    for value in (1, 2):
        thinmat.apply_thresholds(model, thinmat.Thresholds(method="teal", values={"0": value}))
        assert model[0].threshold == value
    with pytest.raises(ValueError, match="0 has a threshold already"):
        thinmat.apply_thresholds(model, thinmat.Thresholds(method="teal", values={"2": 1}))
    with pytest.raises(ValueError, match="calibrate the dense model"):
        thinmat.calibrate_thresholds(model, [torch.randn(1, 16)], 0.5)


def test_calibration_finds_the_quantile_and_leaves_the_model_alone():
    model, x = small_network().train(), torch.randn(500, 16)
    thresholds = thinmat.calibrate_thresholds(model, x.split(100), 0.3, skip=["2"])
    assert thresholds.values == {"0": pytest.approx(x.abs().quantile(0.3).item(), rel=0.005)}
    assert thinmat.calibrate_thresholds(model, x, 0).values == {"0": 0, "2": 0}
    for batches, sparsity, method, words in [
        ([x / 0], 0.5, "teal", "0 saw an infinity or a NaN"),
        ([], 0.5, "teal", "no batches"),
        ([x], 50, "teal", "sparsity is 50"),
        ([x], 0.5, "cats", "no gated MLP"),
    ]:
        with pytest.raises(ValueError, match=words):
            thinmat.calibrate_thresholds(model, batches, sparsity, method=method)
    with pytest.raises(TypeError, match="a batch is a str"):
        thinmat.calibrate_thresholds(model, ["some text"], 0.5)
    assert model.training
    assert not model[0]._forward_pre_hooks


def test_calibration_ignores_padding():
    model, ids = language_model(), torch.randint(1, 100, (4, 24))
    padded = {"input_ids": F.pad(ids, (0, 40)), "attention_mask": F.pad(torch.ones_like(ids), (0, 40))}
    plain, with_padding = (thinmat.calibrate_thresholds(model, [each], 0.5).values for each in (ids, padded))
    assert with_padding == pytest.approx(plain, rel=0.01)


def test_an_mlp_that_computes_something_else_stays_dense():
    model = language_model()
    odd = model.model.layers[0].mlp
    odd.__class__ = type(
        "Scaled", (type(odd),), {"forward": lambda self, x: 2 * type(self).__base__.forward(self, x)}
    )
    assert list(thinmat.calibrate_thresholds(model, text(1), 0.5, method="cats").values) == [
        "model.layers.1.mlp"
    ]
    with pytest.raises(TypeError, match="Scaled is not down_proj"):
        thinmat.ThresholdMLP(odd, 0.1)


@pytest.mark.parametrize("operation", bench.OPERATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_benchmark_cases_check_their_results(device, operation, dtype, monkeypatch):
    case = Case(96, 64, 2, 0.5, dtype, device, 1 << 14, None, False)
    contest = bench.OPERATIONS[operation](case)
    assert contest.error <= 1
    assert all(call().shape[0] == 2 for call in (*contest.sparse, *contest.dense, *contest.torch_sparse))
    right = getattr(thinmat, operation)
    monkeypatch.setattr(thinmat, operation, lambda *given, **named: right(*given, **named) * 1.25)
    assert bench.OPERATIONS[operation](case).error > 1


def run_example(monkeypatch, capsys, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    assert not runpy.run_path(str(ROOT / "examples" / name))["main"]()
    return capsys.readouterr().out.splitlines()


@torch.no_grad()
def test_pruning_a_thresholded_checkpoint_drops_its_thresholds(tmp_path, capsys):
    dense, sparse, _ = thresholded("llama", "cats")
    sparse.save_pretrained(tmp_path / "in")
    command(
        capsys, "prune", tmp_path / "in", "--out", tmp_path / "out", "--method", "magnitude", "--no-compare"
    )
    thinmat.prune_model(dense, method="magnitude")
    loaded, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        torch.randint(100, (1, 3)),
    )
    torch.testing.assert_close(loaded(ids).logits, dense(ids).logits)


def test_the_benchmark_example(device, monkeypatch, capsys):
    sizes = "--hidden", 64, "--neurons", 200, "--kept", 30
    lines = run_example(monkeypatch, capsys, "gather_benchmark.py", *sizes, "--device", device)
    assert [line[-1] for line in lines[2:]] == ["x"] * 6


def test_the_model_example(tmp_path, monkeypatch, capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(90))]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(tmp_path)
    language_model().save_pretrained(tmp_path)
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(" ".join(map(str, torch.randint(90, (200,)).tolist())))
    texts = "--calibration", corpus, "--evaluation", corpus, "--window", 40, "--steps", 2
    lines = run_example(
        monkeypatch, capsys, "threshold_model.py", tmp_path, *texts, "--save", tmp_path / "out"
    )
    reached = [float(line.split()[1].rstrip("%")) for line in lines[2:]]
    assert reached == pytest.approx([0, 25, 40, 50], abs=2)
    assert "thinmat_thresholds" in (tmp_path / "out/config.json").read_text()
