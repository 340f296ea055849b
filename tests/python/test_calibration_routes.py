"""Calibration follows whatever a model does between its blocks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import thinmat
from architectures import example, noise
from thinmat._compress.batches import real_tokens
from thinmat._compress.prune.calibration import Calibration
from tiny_models import tiny_model, tokens, transformers


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.state = nn.Linear(16, 16), 0

    def forward(self, hidden, *, notes=None):
        hidden += self.layer(hidden + self.state + sum((notes or {}).values())).tanh()
        if notes is not None:
            notes.setdefault("first", hidden.flip(-1))
        return hidden


class Net(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.route, self.first = route, nn.Linear(16, 16)
        self.blocks, self.tower = (nn.ModuleList(Block() for _ in range(count)) for count in (4, 2))

    def forward(self, x, picture=None):
        x = self.first(x)
        if picture is not None:
            x = x + chain(self.tower, picture.clone())
        return self.route(self.blocks, x)


def chain(blocks, x):
    for block in blocks:
        x = block(hidden=x)
    return x


def with_code_between(blocks, x):
    for block in blocks:
        x = block(x).roll(1, -1).mul_(torch.arange(16.0, device=x.device).cos())
    return x


def with_skips(blocks, x):
    skip = blocks[0](x)
    return blocks[3](chain(blocks[1:3], skip.clone()) + 3 * skip.flip(-1))


def backwards(blocks, x):
    return chain(reversed(blocks), x)


def with_shared_notes(blocks, x):
    notes = {}
    for block in blocks:
        x = block(x, notes=notes)
    return x


def past_the_blocks(blocks, x):
    return chain([lambda hidden, block=block: block.layer(hidden).sin() for block in blocks], x)


def with_state_in_modules(blocks, x):
    for block in blocks:
        block.state = x.flip(-1)
    return chain(blocks, x)


def inputs_in(model, batches):
    seen, hooks = {}, []
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            note = lambda _, args, name=name: seen.setdefault(name, []).append(args[0].flatten(0, -2).clone())  # noqa: E731
            hooks.append(layer.register_forward_pre_hook(note))
    with torch.no_grad():
        for batch in batches:
            model(**batch)
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(each) for name, each in seen.items()}


def assert_pruned_on(inputs, model, dense):
    assert inputs
    for name, x in inputs.items():
        expected = thinmat.prune(dense.get_submodule(name).weight, method="sparsegpt", inputs=x)
        torch.testing.assert_close(model.get_submodule(name).weight, expected, atol=1e-3, rtol=0, msg=name)


def some_with_pictures():
    return [
        {"x": noise(2, 30 + at, 16)} | ({"picture": noise(30 + at, 16)} if at % 2 else {}) for at in range(4)
    ]


@pytest.mark.parametrize(
    "route", [chain, with_code_between, with_skips, backwards, with_shared_notes, past_the_blocks]
)
def test_each_layer_is_pruned_on_what_it_gets_in_the_pruned_model(route, device):
    dense, batches = Net(route), some_with_pictures()
    model = copy.deepcopy(dense)
    report = thinmat.prune_model(model, method="sparsegpt", calibration=batches, device=device)
    assert all(layer.pattern for layer in report.layers)
    assert_pruned_on(inputs_in(model, batches), model, dense)
    assert all(map(torch.equal, batches[1].values(), some_with_pictures()[1].values()))


def prune_a_share(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    torch.manual_seed(0)
    model = Net(with_skips)
    thinmat.prune_model(model, calibration=some_with_pictures()[rank::2], process_group=dist.group.WORLD)
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_processes_agree_though_only_one_has_pictures(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    thinmat.prune_model(expected := Net(with_skips), calibration=some_with_pictures())
    torch.multiprocessing.spawn(prune_a_share, (tmp_path,), nprocs=2)
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(tmp_path / f"{rank}.pt"), expected.state_dict(), atol=1e-4, rtol=0
        )


def test_a_model_that_keeps_state_in_its_modules_is_one_block():
    dense, batches = Net(with_state_in_modules), [{"x": noise(40, 16) * scale} for scale in (1, -2)]
    model = copy.deepcopy(dense)
    thinmat.prune_model(model, method="sparsegpt", calibration=batches)
    assert_pruned_on(inputs_in(dense, batches), model, dense)


def test_a_block_that_runs_many_times_is_pruned_on_all_its_inputs():
    dense, batches = Net(lambda blocks, x: chain([blocks[0]] * 3, x)), [{"x": noise(40, 16)}]
    model = copy.deepcopy(dense)
    report = thinmat.prune_model(model, method="sparsegpt", calibration=batches, skip=["first"])
    assert [layer.name for layer in report.layers if layer.pattern] == ["blocks.0.layer"]
    assert_pruned_on({"blocks.0.layer": inputs_in(dense, batches)["blocks.0.layer"]}, model, dense)


def test_memory_does_not_grow_with_depth(monkeypatch):
    held, real = [], Calibration.prune_block

    def measured(self, *arguments):
        (ours,) = self.passes
        tensors = [*ours.waiting.args, *(each.output for each in ours.answers.values())]
        storages = [each.untyped_storage() for each in tensors if isinstance(each, torch.Tensor)]
        held.append(len({each.data_ptr() for each in storages if each.nbytes() > 100}))
        return real(self, *arguments)

    monkeypatch.setattr(Calibration, "prune_block", measured)
    thinmat.prune_model(tiny_model(num_hidden_layers=6), method="wanda", calibration=tokens(2))
    assert held == [1, 2, 2, 2, 2, 2]  # the embeddings, and the last block's output


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("T5ForConditionalGeneration", ("SelfAttention.q", "EncDecAttention.k")),
        ("LlavaForConditionalGeneration", ("q_proj", "linear_1")),
        ("FluxTransformer2DModel", ("to_q", "add_q_proj")),
    ],
)
def test_every_stack_is_pruned_on_the_pruned_ones_before_it(name, ends):
    dense, batch = example(name)
    model = copy.deepcopy(dense)
    thinmat.prune_model(model, method="sparsegpt", calibration=[batch], skip=["*norm*"] * ("Flux" in name))
    inputs = {layer: x for layer, x in inputs_in(model, [batch]).items() if layer.endswith(ends)}
    assert len(inputs) >= 5
    assert_pruned_on(inputs, model, dense)


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "WhisperForConditionalGeneration"])
def test_an_encoder_decoder_needs_only_the_input_of_its_encoder(name):
    model, batch = example(name)
    data = [batch[model.main_input_name]]
    assert any("decoder" in layer for layer in thinmat.calibrate_thresholds(model, data, 0.5).values)
    report = thinmat.prune_model(model, calibration=data)
    assert all(layer.pattern for layer in report.layers if layer.role == "linear")


def test_no_part_of_a_model_keeps_a_cache():
    model, batch = example("LlavaForConditionalGeneration")
    caches = []
    model.model.language_model.layers[0].register_forward_pre_hook(
        lambda _, __, kwargs: caches.append(transformers.DynamicCache in map(type, kwargs.values())),
        with_kwargs=True,
    )
    thinmat.prune_model(nn.Sequential(model), calibration=[tokens(4)])
    thinmat.calibrate_thresholds(model, [batch], 0.5, skip=["*layers.0.*"])
    assert set(caches) == {False}
    model(**batch)
    assert caches[-1]


def test_the_fused_path_of_the_torch_encoder_is_left_only_meanwhile():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    batch = {"src": noise(4, 20, 16), "src_key_padding_mask": torch.arange(20).expand(4, -1) >= 15}
    assert len(thinmat.calibrate_thresholds(model, [batch], 0.5).values) == 4
    assert sum(bool(layer.pattern) for layer in thinmat.prune_model(model, calibration=[batch]).layers) == 4
    assert torch.backends.mha.get_fastpath_enabled()


def test_each_mask_marks_the_padding_of_its_own_shape():
    batch = {"attention_mask": torch.tensor([[1, 1, 0], [1, 0, 0]]), "decoder_attention_mask": torch.eye(2)}
    x = torch.arange(6.0).view(2, 3, 1)
    assert real_tokens(x, batch).flatten().tolist() == [0, 1, 3]
    assert real_tokens(x.transpose(0, 1), batch).flatten().tolist() == [0, 3, 1]
    assert real_tokens(x[:, :2], batch).flatten().tolist() == [0, 4]
    assert len(real_tokens(x.view(1, 6, 1), batch)) == 6


def test_a_partly_offloaded_model_is_pruned_as_if_those_layers_were_skipped(tmp_path):
    pytest.importorskip("accelerate")
    (expected := tiny_model("qwen2")).save_pretrained(tmp_path)
    places = dict.fromkeys(["model.layers.1", "model.embed_tokens"], "disk")
    places |= dict.fromkeys(
        ["model.layers.0", "model.layers.2", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    report = thinmat.prune_model(model, calibration=tokens(8), device="cpu")
    thinmat.prune_model(expected, calibration=tokens(8), skip=["*.1.*"])
    assert "offloaded" in report.layers[7].reason
    torch.testing.assert_close(model(tokens(2)).logits, expected(tokens(2)).logits)
