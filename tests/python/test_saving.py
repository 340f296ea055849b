"""A model that was saved, by any call, loads as the same model; and saving loses nobody's files."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch

import thinmat
from architectures import example
from thinmat._checkpoint.destination import Destination
from thinmat._models.survey import packed_layers
from tiny_models import save_tiny_model, tiny_model, tokens, transformers

load = transformers.AutoModelForCausalLM.from_pretrained


def pruned(model):
    thinmat.prune_model(model, method="magnitude")
    return model


def packed(model):
    thinmat.sparsify(pruned(model))
    return model


def assert_reloads(model, folder, batch=None, **options):
    batch = batch or {"input_ids": tokens(2)}
    model.save_pretrained(folder, **options)
    loaded = type(model).from_pretrained(folder)
    assert packed_layers(loaded).keys() == packed_layers(model).keys()
    with torch.no_grad():
        torch.testing.assert_close(loaded(**batch)[0], model(**batch)[0])
    return loaded


def by_hand(model):
    mlp = model.model.layers[1].mlp
    mlp.up_proj = thinmat.SparseLinear.from_dense(mlp.up_proj)


@pytest.mark.parametrize(
    "pack",
    [
        lambda model: thinmat.sparsify(model.model),
        lambda model: thinmat.sparsify(model.model.layers),
        by_hand,
    ],
)
def test_any_part_may_be_packed(tmp_path, pack):
    pack(model := pruned(tiny_model()))
    assert packed_layers(assert_reloads(model, tmp_path))
    assert not hasattr(model.config, "quantization_config")


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    model = packed(tiny_model())
    model.save_pretrained(tmp_path, True, model.state_dict() | {"model.norm.weight": torch.full((32,), 3.0)})
    assert load(tmp_path).model.norm.weight.eq(3).all()


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "FluxTransformer2DModel"])
def test_a_loaded_model_that_is_densified_saves_as_an_ordinary_one(tmp_path, name):
    model, batch = example(name)
    thinmat.save_model(packed(model), tmp_path / "packed")
    thinmat.densify(loaded := type(model).from_pretrained(tmp_path / "packed"))
    assert_reloads(loaded, tmp_path / "dense", batch)
    assert "quantization_config" not in (tmp_path / "dense/config.json").read_text()


@pytest.mark.parametrize("original", [True, False])
def test_renamed_layers_load_under_either_name(tmp_path, original):
    model, batch = example("ViTForImageClassification")
    assert_reloads(packed(model), tmp_path, batch, save_original_format=original)
    # The first release listed the model's own names, whatever it called the tensors.
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["layers"] = list(packed_layers(model))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert packed_layers(type(model).from_pretrained(tmp_path)).keys() == packed_layers(model).keys()


def test_diffusers_refuses_to_pickle_packed_layers(tmp_path):
    with pytest.raises(ValueError, match="only as safetensors"):
        packed(example("FluxTransformer2DModel")[0]).save_pretrained(tmp_path, safe_serialization=False)


@pytest.mark.parametrize("has_run", [False, True])
def test_an_fp8_model_of_compressed_tensors_is_packed_with_its_own_values(tmp_path, has_run):
    pytest.importorskip("compressed_tensors")
    from safetensors.torch import save_file

    model = pruned(tiny_model(tie_word_embeddings=False))
    model.save_pretrained(tmp_path / "in")
    state, expected = dict(model.state_dict()), {}
    for name in [name for name in state if name.endswith("_proj.weight")]:
        scale = state[name].abs().amax(1, keepdim=True) / 300  # not the scale that packing would choose
        state[name], state[f"{name}_scale"] = (state[name] / scale).to(torch.float8_e4m3fn), scale
        expected[name.removesuffix(".weight")] = state[name].float() * scale
    save_file(state, tmp_path / "in/model.safetensors", {"format": "pt"})
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    model.config.quantization_config = {
        **{"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]},
        **{"quantization_status": "compressed", "config_groups": {"all": group}},
    }
    model.config.save_pretrained(tmp_path / "in")

    model = load(tmp_path / "in")
    if has_run:
        model(tokens(1))
    thinmat.sparsify(model, skip=["*.0.mlp.*"])
    with pytest.raises(ValueError, match="layers.0.mlp.gate_proj is still quantised by compressed-tensors"):
        model.save_pretrained(tmp_path / "out")
    thinmat.sparsify(model)
    layers = packed_layers(assert_reloads(model, tmp_path / "out"))
    assert {each.weight.value_dtype for each in layers.values()} == {torch.float8_e4m3fn}
    torch.testing.assert_close({name: each.weight.unpack() for name, each in layers.items()}, expected)
    thinmat.densify(model)
    assert_reloads(model, tmp_path / "dense")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def used(tmp_path):
    """A sharded model, with a tokenizer and things that are not the model's."""
    folder = save_tiny_model(tmp_path / "used")
    (folder / "model.safetensors").unlink()
    tiny_model().save_pretrained(folder, max_shard_size=50_000)
    (folder / ".git").mkdir()
    for name in (".git/HEAD", "notes.md", "results.json", "adapter.safetensors"):
        (folder / name).write_text("mine")
    return folder


def test_force_replaces_only_the_models_own_files(used, monkeypatch):
    monkeypatch.chdir(used)
    before = contents(used)
    thinmat.save_model(model := packed(tiny_model("gpt2")), ".", force=True)
    assert Path().samefile(used)
    others = {
        name: each for name, each in before.items() if not name.startswith(("model", "config", "gener"))
    }
    assert len(others) >= 6
    assert others.items() <= contents(used).items()
    assert [each.name for each in used.glob("model*")] == ["model.safetensors"]
    assert packed_layers(load(used)).keys() == packed_layers(model).keys()


def test_a_folder_of_other_things_takes_a_model_unless_one_would_be_lost(tmp_path):
    (tmp_path / "generation_config.json").write_text("mine")
    with pytest.raises(FileExistsError, match="generation_config.json would be lost"):
        thinmat.save_model(tiny_model(), tmp_path)
    (tmp_path / "generation_config.json").rename(tmp_path / "notes.json")
    thinmat.save_model(tiny_model(), tmp_path)
    assert (tmp_path / "notes.json").read_text() == "mine"


def test_a_kill_at_any_step_leaves_no_mixed_model_and_the_next_run_finishes_the_save(used, tmp_path):
    """What is on the disk before each step is what a kill at that moment would leave."""
    old, moments = contents(used), []

    def watch(patch, name):
        real = getattr(Path, name)

        def step(*args, **kwargs):
            moment = tmp_path.with_name(f"{tmp_path.name}-{len(moments)}")
            moments.append(shutil.copytree(tmp_path, moment))
            return real(*args, **kwargs)

        patch.setattr(Path, name, step)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            watch(patch, name)
        thinmat.save_model(packed(tiny_model("gpt2")), used, force=True)
    new, outcomes = contents(used), []
    for folder in (each / used.name for each in moments):
        assert contents(folder) in (old, new) or not (folder / "config.json").exists()
        with Destination(folder, force=True):
            outcomes.append([old, new].index(contents(folder)))
    assert len(outcomes) > 8
    assert [key for key, _ in itertools.groupby(outcomes)] == [0, 1]
