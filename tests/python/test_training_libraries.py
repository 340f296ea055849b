"""Sparse models in peft, accelerate and transformers' Trainer."""

import copy

import pytest
import torch

import thinmat
from tiny_models import tiny_model, tokens, transformers

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")
each = pytest.mark.parametrize
load = transformers.AutoModelForCausalLM.from_pretrained


def pruned(kind="llama"):
    thinmat.prune_model(model := tiny_model(kind).requires_grad_(), method="magnitude")
    return model


def packed(kind="llama", **settings):
    thinmat.sparsify(model := pruned(kind), **settings)
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(tokens(2).to(model.device)).logits


def with_lora(model, **settings):
    torch.manual_seed(1)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def trainer(model, folder, **settings):
    settings |= {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, **settings
    )
    return transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens(8)]
    )


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config")
@each("kind", ["llama", "gpt2"])
def test_lora_is_added_trained_saved_loaded_and_merged(tmp_path, kind):
    dense, sparse = with_lora(pruned(kind)), with_lora(packed(kind))
    for model in (dense, sparse):
        model(tokens(2), labels=tokens(2)).loss.backward()
        torch.optim.SGD(model.parameters(), 1).step()
    torch.testing.assert_close(logits(sparse), expected := logits(dense))
    sparse.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(packed(kind), tmp_path)
    for merge in (loaded.merge_and_unload, loaded.merge_adapter):
        with pytest.raises(ValueError, match="lose its pattern.*thinmat.densify"):
            merge()
    torch.testing.assert_close(logits(loaded), expected)
    assert {type(each) for each in loaded.modules() if isinstance(each, thinmat.SparseLinear)} == {
        thinmat.SparseLinear
    }
    thinmat.densify(loaded)
    assert not any(each.requires_grad for each in loaded.parameters())
    torch.testing.assert_close(logits(loaded.merge_and_unload()), expected)


@each("dtype", [torch.int8, torch.int4])
def test_lora_trains_on_a_quantised_model(device, dtype):
    model = with_lora(packed(dtype=dtype).to(device, torch.bfloat16), init_lora_weights=True)
    before, ids = logits(model), tokens(2).to(device)
    model(ids, labels=ids).loss.backward()
    torch.optim.Adam(model.parameters(), 0.01).step()
    assert logits(model).isfinite().all()
    assert not logits(model).equal(before)


def test_adapters_are_left_alone_and_dora_says_what_it_needs():
    model = with_lora(tiny_model())
    thinmat.prune_model(model, method="magnitude")
    roles = {layer.role for layer in thinmat.sparsify(model).layers if not layer.pattern}
    assert roles == {"adapter", "head"}
    assert all(
        each.requires_grad and each.all() for name, each in model.named_parameters() if "lora_" in name
    )
    with pytest.raises(ValueError, match="DoRA.*densify"):
        with_lora(packed(), use_dora=True)


@each("where", ["cpu", "disk"])
@each("dtype", [None, torch.int8])
def test_a_packed_model_is_offloaded(device, tmp_path, where, dtype):
    model = packed(dtype=dtype).to(device, torch.bfloat16)
    expected = model(tokens(2).to(device)).logits  # with gradients, so that no products are fused
    if where == "cpu":
        accelerate.cpu_offload(model, device)
    else:
        accelerate.disk_offload(model, tmp_path, device)
    for _ in range(2):
        assert model(tokens(2).to(device)).logits.equal(expected)
        assert model.model.layers[0].mlp.up_proj.weight.is_meta


def test_layers_under_accelerates_hooks_go_through_every_verb():
    model, calls = tiny_model(), []

    class Hook(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            calls.append(type(module))
            return output

    accelerate.hooks.add_hook_to_module(model.model.layers[0].mlp.up_proj, Hook())
    thinmat.prune_model(model, method="magnitude")
    expected = logits(pruned())
    for verb in (thinmat.sparsify, thinmat.train_sparse, thinmat.freeze, thinmat.densify):
        verb(model)
        torch.testing.assert_close(logits(model), expected)
    assert calls == [thinmat.SparseLinear, thinmat.TrainingLinear, thinmat.SparseLinear, torch.nn.Linear]


def test_trainer_refuses_a_packed_model_unless_something_was_chosen_to_train(tmp_path):
    with pytest.raises(ValueError, match="train_sparse.*adapter"):
        trainer(packed(), tmp_path).train()
    before = logits(model := with_lora(packed()))
    trainer(model, tmp_path, save_strategy="no").train()
    assert not logits(model).equal(before)


@each(
    ("make", "settings"),
    [(packed, {}), (lambda: tiny_model("gpt2"), {"decay": 0.1}), (tiny_model, {"sparse": "activations"})],
    ids=["fixed", "moving", "activations"],
)
def test_trainer_resumes_where_an_unbroken_run_ends_and_checkpoints_reload(tmp_path, make, settings):
    start = make()
    thinmat.train_sparse(start, **settings)
    unbroken, resumed = (copy.deepcopy(start).requires_grad_() for _ in range(2))
    trainer(unbroken, tmp_path / "first").train()
    trainer(resumed, tmp_path / "second").train(resume_from_checkpoint=str(tmp_path / "first/checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    assert not logits(unbroken).equal(logits(start))
    torch.testing.assert_close(logits(load(tmp_path / "first/checkpoint-4")), logits(unbroken))
    if make is packed:
        before, after = (model.model.layers[0].mlp.up_proj.weight for model in (start, unbroken))
        assert (after == 0).equal(before == 0)


def test_a_diffusion_model_that_is_saved_in_training_reloads(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=1, sample_size=4, num_embeds_ada_norm=4).eval()
    batch = torch.randn(1, 4, 4, 4), torch.tensor([1]), torch.tensor([2])
    assert thinmat.train_sparse(model).sparse_share > 0.2
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(*batch).sample, model(*batch).sample)
