"""Reordering neurons before pruning."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinmat
from thinmat._checkpoint.journal import FolderJournal
from thinmat._compress.prune.permutation import PERMUTED, best_order
from thinmat._compress.prune.solver import Solver
from tiny_models import command, refusal, save_tiny_model, tiny_model, tokens, transformers

each = pytest.mark.parametrize


@pytest.fixture
def without_pruning(monkeypatch):
    monkeypatch.setattr(Solver, "prune", lambda self, weight, pull=None: (weight.clone(), None))


def with_biases(model):
    for name, values in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(values, std=0.1)
    return model


def permuted_in(report):
    return {layer.name.rpartition(".")[2] for layer in report.layers if PERMUTED in (layer.warning or "")}


@each(
    ("kind", "names"),
    [
        ("llama", {"gate_proj", "up_proj", "down_proj"}),
        ("gpt2", {"c_fc", "c_proj"}),
        ("opt", {"fc1", "fc2"}),
        ("gpt_neox", {"dense_h_to_4h", "dense_4h_to_h"}),
    ],
)
def test_it_finds_the_mlps_and_changes_no_output(kind, names, device, without_pruning):
    dense = with_biases(tiny_model(kind, num_hidden_layers=2)).to(device)
    model, ids = copy.deepcopy(dense), tokens(2, seed=1).to(device)
    assert permuted_in(thinmat.prune_model(model, calibration=[tokens(4)], permute=True)) == names
    changed = [
        name for name, values in model.named_parameters() if not values.equal(dense.get_parameter(name))
    ]
    assert {name.split(".")[-2] for name in changed} == names
    torch.testing.assert_close(model.double()(ids).logits, dense.double()(ids).logits)


class Block(nn.Module):
    def __init__(self, between, rows):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(12, rows), nn.Linear(16, 12), between
        self.gain = nn.Parameter(1 + 0.02 * torch.randn(16))

    def forward(self, x):
        return x + self.between(self, self.up(x))


BETWEEN = {
    "gate and up as halves": (True, 32, lambda m, h: m.down(F.silu(h[:, :16]) * h[:, 16:])),
    "a norm with no weight": (True, 16, lambda m, h: m.down(F.layer_norm(h, [16]))),
    "gate and up interleaved": (False, 32, lambda m, h: m.down(F.silu(h[:, ::2]) * h[:, 1::2])),
    "a gain for each neuron, faintly": (False, 16, lambda m, h: 1e-6 * m.down(h * m.gain)),
    "heads": (False, 16, lambda m, h: m.down(h.view(-1, 4, 4).softmax(-1).flatten(1))),
    "another reader": (False, 16, lambda m, h: m.down(h.relu()) + h[:, :12]),
    "two calls": (False, 16, lambda m, h: m.down(h) + m.down(h.flip(1))),
}


@each("between", BETWEEN)
@each("dtype", [torch.float32, torch.bfloat16])
def test_only_exact_orders_are_taken(between, dtype, without_pruning):
    is_exact, rows, function = BETWEEN[between]
    dense, x = nn.Sequential(Block(function, rows)).to(dtype), torch.randn(64, 12, dtype=dtype)
    model = copy.deepcopy(dense)
    assert bool(permuted_in(thinmat.prune_model(model, calibration=[x], permute=True))) == is_exact
    torch.testing.assert_close(model.double()(x.double()), dense.double()(x.double()))


def test_an_mlp_with_a_skipped_layer_is_left_in_order():
    dense = tiny_model(num_hidden_layers=1)
    model = copy.deepcopy(dense)
    assert not permuted_in(
        thinmat.prune_model(model, calibration=[tokens(4)], skip=["*.up_proj"], permute=True)
    )
    assert model.model.layers[0].mlp.up_proj.weight.equal(dense.model.layers[0].mlp.up_proj.weight)


def test_the_order_finds_a_hidden_2_4_pattern():
    def dropped(scores):
        return scores.double().square().view(len(scores), -1, 4).sort().values[..., :2].sum()

    scores = thinmat.prune(torch.rand(256, 64) + 1)[:, torch.randperm(64)]
    order = best_order(scores)
    assert order.sort().values.equal(torch.arange(64))
    assert dropped(scores[:, order]) < 0.5 * dropped(scores)


def test_the_command_permutes_when_it_recovers_and_resumes_with_its_biases(tmp_path, capsys, monkeypatch):
    dense = save_tiny_model(tmp_path / "dense", "opt", num_hidden_layers=2, max_position_embeddings=16)
    with_biases(transformers.AutoModelForCausalLM.from_pretrained(dense)).save_pretrained(dense)
    monkeypatch.setattr("thinmat._cli.distillation.distil", lambda *_, **__: {"summary": ""})

    def prune(out, *flags):
        flags += ("--device", "cpu", "--samples", 8, "--no-compare")
        return command(capsys, "prune", dense, "--out", tmp_path / out, *flags)["text"]

    assert PERMUTED not in prune("plain") + prune("declined", "--recover", "1s", "--no-permute")
    assert PERMUTED in prune("unbroken", "--recover", "1s")
    with monkeypatch.context() as patch:
        patch.setattr(FolderJournal, "track", lambda _, blocks: [*blocks[:2], len(blocks)])
        with pytest.raises(AssertionError, match="IndexError"):  # it stops after two blocks
            prune("resumed", "--permute")
    assert "resuming" in prune("resumed", "--permute")
    assert len({(tmp_path / out / "model.safetensors").read_bytes() for out in ("resumed", "unbroken")}) == 1
    flags = "--permute", "--method", "magnitude"
    assert "permute needs" in refusal(capsys, "prune", dense, "--out", tmp_path / "refused", *flags)
