"""Saving and loading Hugging Face models."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import thinmat
from thinmat._models.survey import packed_layers
from thinmat.compat import torchao
from tiny_models import command, refusal, tiny_model, tokens, transformers

from safetensors.torch import load_file, save_file  # isort: skip
from thinmat._integrations.transformers import quantizer  # isort: skip
from thinmat._checkpoint import shards  # isort: skip

DATA = Path(__file__).parent / "data"
LAYER = "model.layers.1.mlp.up_proj"
load = transformers.AutoModelForCausalLM.from_pretrained


def packed_model(kind="llama", dtype=torch.float32, pattern="2:4", /, **options):
    model = tiny_model(kind).to(dtype)
    thinmat.prune_model(model, pattern, method="magnitude", skip=["*.0.*"], **options)
    thinmat.sparsify(model, pattern=pattern, skip=["*.0.*", "lm_head"])
    return model


def assert_same(ours, theirs):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype, name
        assert torch.equal(tensor.cpu().double(), theirs[name].cpu().double()), name


def change_tensors(path, **changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, change in changes.items():
        if (tensor := change(tensors.pop(name, None))) is not None:
            tensors[name] = tensor
    save_file(tensors, path, {"format": "pt"})


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def saved(tmp_path):
    thinmat.save_model(packed_model(), tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize(
    ("kind", "dtype", "pattern", "options"),
    [
        ("llama", torch.bfloat16, "2:4", {}),
        ("gpt2", torch.float16, "2:4", {}),
        ("qwen2", torch.bfloat16, "2:4", {"dtype": torch.float8_e4m3fn}),
        ("opt", torch.float16, "2:4", {"dtype": torch.int8}),
        ("gpt2", torch.bfloat16, "2:4", {"dtype": torch.int4, "group_size": 32}),
        ("mistral", torch.bfloat16, "block16", {"sparsity": 0.5}),
        ("mixtral", torch.bfloat16, "2:4", {}),
    ],
)
def test_a_half_packed_model_comes_back_whole_from_many_shards(
    tmp_path, monkeypatch, device, kind, dtype, pattern, options
):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1000)
    model = packed_model(kind, dtype, pattern, **options).to(device)
    thinmat.save_model(model, tmp_path / "first")
    assert not hasattr(model.config, "quantization_config")
    places = json.loads((tmp_path / "first/model.safetensors.index.json").read_text())["weight_map"]
    layers = packed_layers(model)
    assert any(places[f"{name}.weight_values"] != places[f"{name}.weight"] for name in layers)

    loaded, info = load(tmp_path / "first", output_loading_info=True)
    assert not any(info.values())
    assert_same(loaded, model)
    is_tied = loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings
    ids = tokens(2).to(device)
    torch.testing.assert_close(loaded.to(device)(ids).logits, model(ids).logits, atol=0.01, rtol=0)
    loaded.save_pretrained(tmp_path / "second")
    assert_same(load(tmp_path / "second"), model)


@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", None), ("mixtral", None), ("llama", torch.int8)])
def test_save_pretrained_knows_the_format_of_a_model_packed_here(tmp_path, kind, dtype):
    thinmat.prune_model(model := tiny_model(kind), method="magnitude", dtype=dtype)
    if dtype is None:
        thinmat.sparsify(model)
    model.half().save_pretrained(tmp_path)
    assert_same(load(tmp_path), model)


def test_save_pretrained_knows_the_format_of_a_frozen_model(tmp_path):
    thinmat.train_sparse(model := tiny_model())
    thinmat.freeze(model)
    model.save_pretrained(tmp_path)
    assert_same(load(tmp_path), model)


def test_torchaos_packed_layers_are_refused_by_name(tmp_path):
    torchao.apply_fake_sparsity(model := tiny_model())
    torchao.sparsify_(model.model, torchao.semi_sparse_weight())
    with pytest.raises(TypeError, match="q_proj.weight is packed, but not in a SparseLinear"):
        thinmat.save_model(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_loading_never_makes_a_dense_weight(saved):
    held = {}

    def note_parameters(self, model, **_):
        held.update({name: each.numel() for name, each in model.named_parameters()})
        return model

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantizer.ThinmatQuantizer, "_process_model_after_weight_loading", note_parameters)
        load(saved)
    assert held[f"{LAYER}.weight"] == 1


def test_loading_takes_a_type_a_device_and_another_head(saved, device):
    pytest.importorskip("accelerate")
    body = transformers.AutoModel.from_pretrained(saved, dtype=torch.float16, device_map=str(device))
    assert body.layers[1].mlp.up_proj.weight.device == device
    assert_same(body, packed_model().half().model)


def test_a_loaded_model_changes_its_type(saved):
    assert_same(load(saved).half().float(), packed_model().half().float())


def test_version_1_still_loads():
    model = load(DATA / "checkpoint_v1", dtype=torch.float32)
    kinds = [(each.weight.pattern, each.weight.value_dtype) for each in packed_layers(model).values()]
    assert kinds == [
        ("2:4", torch.float32),
        ("block16", torch.float32),
        ("2:4", torch.float8_e4m3fn),
        ("2:4", torch.int8),
    ]
    expected = load_file(DATA / "checkpoint_v1/logits.safetensors")
    torch.testing.assert_close(model(expected["ids"]).logits, expected["logits"])


def test_without_thinmat_loading_fails_and_importing_it_is_enough(saved, monkeypatch):
    script = (
        "import sys, thinmat; assert 'transformers' not in sys.modules; import transformers; "
        "print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]))"
    )
    assert "SparseLinear" in subprocess.check_output([sys.executable, "-c", script, saved], text=True)
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "thinmat")
    with pytest.raises(RuntimeError, match="mismatch"):
        load(saved)


def test_generate_with_a_static_cache_and_compilation(tmp_path, device):
    thinmat.save_model(
        packed_model("llama", torch.float32 if device.type == "cpu" else torch.float16), tmp_path
    )
    model, prompt, graphs = load(tmp_path).to(device), tokens(1, 5).to(device), []
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    expected = model.generate(prompt, **settings)
    config = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
    )
    config._compile_all_devices = True
    assert torch.equal(
        model.generate(prompt, cache_implementation="static", compile_config=config, **settings), expected
    )
    assert [graph.code.count("ops.thinmat.") for graph in graphs] == [12], "gate and up are one"


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        (
            "mask",
            lambda mask: mask.index_fill(0, torch.tensor(5), 0x37),
            "row 5, columns 0-3 hold 3 mask bits",
        ),
        ("version", lambda version: version + 8, r"version \[9\].*upgrade"),
        ("values", lambda values: values.double(), "float64"),
        ("shape", lambda shape: shape.float(), "two int64 sizes"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(saved, capsys, part, change, words):
    change_tensors(saved / "model.safetensors", **{f"{LAYER}.weight_{part}": change})
    with pytest.raises(ValueError, match=rf"model\.safetensors: {LAYER}\.weight_{part}: .*{words}"):
        load(saved)
    assert f"{LAYER}.weight_{part}" in refusal(capsys, "inspect", saved)


def test_a_truncated_shard_is_named_with_its_tensor(saved, capsys):
    os.truncate(saved / "model.safetensors", (saved / "model.safetensors").stat().st_size - 1)
    with pytest.raises(ValueError, match=r"model\.safetensors: it is cut short in model\.layers\..*_mask"):
        load(saved)
    assert "cut short" in refusal(capsys, "inspect", saved)


@pytest.mark.parametrize("name", [f"{LAYER}.weight_mask", f"{LAYER}.weight", "model.norm.weight"])
def test_a_missing_tensor_is_never_made_up(saved, capsys, name):
    change_tensors(saved / "model.safetensors", **{name: lambda _: None})
    assert name in refusal(capsys, "inspect", saved)


def test_a_newer_checkpoint_is_refused(saved, capsys):
    change_config(saved, lambda config: config["quantization_config"].update(version=3))
    with pytest.raises(ValueError, match="config.json: quantization_config has version 3"):
        load(saved)
    assert "upgrade thinmat" in refusal(capsys, "inspect", saved)


def test_nothing_that_a_checkpoint_names_is_run_or_unpickled(saved, tmp_path, capsys):
    (saved / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    change_config(
        saved,
        lambda config: config.update(
            auto_map=classes, attn_implementation="no/kernels", transformers_weights="adapter_model.bin"
        ),
    )
    assert command(capsys, "inspect", saved)["format"] == "thinmat"
    (saved / "model.safetensors").rename(saved / "pytorch_model.bin")
    assert "never opens pickled weights" in refusal(capsys, "inspect", saved)
    for name in ("pytorch_model.bin", "../other.safetensors"):
        (saved / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
        assert "not a safetensors file beside it" in refusal(capsys, "inspect", saved)
    (saved / "pytorch_model.bin").rename(saved / "model.safetensors")
    change_config(saved, lambda config: config.update(model_type="custom"))
    assert "does not have built in" in refusal(capsys, "inspect", saved)
    assert not (tmp_path / "ran").exists()


def test_saving_replaces_nothing_unasked(saved, tmp_path, monkeypatch):
    other = packed_model("gpt2")
    with pytest.raises(FileExistsError, match="force=True"):
        thinmat.save_model(other, saved)
    (tmp_path / "config.json").write_text("{}")  # as many a project has
    with pytest.raises(FileExistsError, match="not a model"):
        thinmat.save_model(other, tmp_path, force=True)
    (tmp_path / "config.json").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(thinmat.PackedWeight, "stored", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            thinmat.save_model(other, saved, force=True)
    assert_same(load(saved), packed_model())
    thinmat.save_model(other, saved, force=True)
    assert_same(load(saved), other)
    assert list(tmp_path.iterdir()) == [saved]


@pytest.mark.parametrize(
    ("name", "types", "packed"),
    [("two_four", "bf16", 7), ("bitmask", "bf16", 4), ("fp8", "fp8", 7), ("int8", "int8", 7)],
)
def test_compressed_tensors_files_convert_exactly(tmp_path, capsys, name, types, packed):
    source = DATA / "compressed_tensors" / name
    layers = command(capsys, "inspect", source)["layers"]
    assert [each["value_dtype"] for each in layers if each["pattern"]] == [types] * packed
    command(capsys, "convert", source, "--out", tmp_path / "packed")
    command(
        capsys,
        "convert",
        tmp_path / "packed",
        "--to",
        "dense",
        "--dtype",
        "fp32",
        "--out",
        tmp_path / "dense",
    )
    assert "_config" not in (tmp_path / "dense/config.json").read_text()
    weights, dense = load_file(source.parent / "weights.safetensors"), load(tmp_path / "dense")
    for layer in ("model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"):
        assert torch.equal(dense.get_submodule(layer).weight, weights[f"{name}/{layer}"])


@pytest.fixture
def foreign(tmp_path):
    return Path(shutil.copytree(DATA / "compressed_tensors/fp8", tmp_path / "foreign"))


def test_older_compressed_tensors_names(tmp_path, capsys):
    folder = Path(shutil.copytree(DATA / "compressed_tensors/bitmask", tmp_path / "old"))
    expected = command(capsys, "inspect", folder)["layers"]
    tensors = {
        name if name.endswith("weight") else ".weight.".join(name.rsplit(".", 1)): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    change_config(folder, lambda config: config.update(compression_config=config.pop("quantization_config")))
    assert command(capsys, "inspect", folder)["layers"] == expected


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        (
            "bitmask",
            lambda mask: mask.index_fill(0, torch.tensor(2), 0x73),
            "row 2, columns 4-7 hold 3 mask bits",
        ),
        ("compressed", lambda values: values[1:], "values for"),
        ("weight_scale", lambda scale: scale.repeat(1, 2), "one for each row"),
        ("weight_zero_point", lambda _: torch.ones(20, 1), "would not be zero"),
    ],
)
def test_bad_compressed_tensors_files(foreign, capsys, part, change, words):
    name = f"model.layers.0.mlp.up_proj.{part}"
    change_tensors(foreign / "model.safetensors", **{name: change})
    message = refusal(capsys, "inspect", foreign)
    assert f"model.safetensors: {name}: " in message
    assert words in message


@pytest.mark.parametrize("setting", [{"format": "nvfp4-pack-quantized"}, {"quant_method": "gptq"}])
def test_other_formats_are_refused_by_name(foreign, capsys, setting):
    change_config(foreign, lambda config: config["quantization_config"].update(setting))
    assert next(iter(setting.values())) in refusal(capsys, "inspect", foreign)
