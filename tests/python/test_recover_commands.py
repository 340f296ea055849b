"""thinmat recover, and thinmat prune --recover."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from thinmat._compress.recover import step
from tiny_models import command, prose, refusal, save_tiny_model, transformers

SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 16, "initializer_range": 0.15}


@pytest.fixture
def dense(tmp_path):
    return save_tiny_model(tmp_path / "dense", **SMALL)


def pruned(capsys, dense, *flags):
    command(
        capsys,
        "prune",
        dense,
        "--out",
        dense.parent / "pruned",
        "--method",
        "magnitude",
        "--no-compare",
        *flags,
    )
    return dense.parent / "pruned"


def test_one_command_prunes_and_recovers(dense, tmp_path, capsys, device):
    flags = "--device", device, "--dtype", "fp8", "--samples", 8
    plain = command(capsys, "prune", dense, "--out", tmp_path / "plain", *flags)
    seconds = "10s" if device.type == "cuda" else "2s"
    results = command(capsys, "prune", dense, "--out", tmp_path / "out", "--recover", seconds, *flags)
    assert results["recovery"]["loss_after"] < results["recovery"]["loss_before"]
    assert results["recovery"]["summary"] in results["text"]
    for key in ("file_bytes", "dtype"):
        assert results[key] == plain[key]
    assert [each["bytes"] for each in results["layers"]] == [each["bytes"] for each in plain["layers"]]
    assert results["quality"]["kl_divergence"] != plain["quality"]["kl_divergence"]


def test_recovery_on_text_never_sees_what_the_report_scores(dense, tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    (tmp_path / "text").write_text(prose(900)[:4000] + "#" * 300)
    learn, seen = step.Stepper.learn, []
    monkeypatch.setattr(step.Stepper, "learn", lambda self, batch: seen.append(batch) or learn(self, batch))
    source, flags = (
        pruned(capsys, dense),
        ("--device", "cpu", "--eval-tokens", 320, "--text", tmp_path / "text"),
    )
    flags += ("--teacher", dense, "--plot", tmp_path / "curve.svg")
    results = command(capsys, "recover", source, "--out", tmp_path / "out", "--tokens", "5k", *flags)
    assert (results["recovery"]["tokens"], results["recovery"]["written_tokens"]) == (5120, 0)
    mark = transformers.AutoTokenizer.from_pretrained(dense)("#").input_ids[0]
    assert not (torch.cat(seen) == mark).any()
    assert "held out" in (tmp_path / "curve.svg").read_text()

    (tmp_path / "text").write_text(prose(900)[:800])
    results = command(capsys, "recover", source, "--out", tmp_path / "more", "--tokens", "5k", *flags)
    assert results["recovery"]["written_tokens"] > 0


KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from thinmat import _cli
from thinmat._compress.recover import run

def save(content, file, original=torch.save):
    original(content, file)
    if isinstance(content, dict) and content["result"]["steps"] == 14:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save, run.SECONDS_BETWEEN_SAVES, run.SAVING_SHARE = save, 0, float("inf")
_cli.main(sys.argv[1:])
"""


def test_a_killed_command_resumes_to_the_same_file(dense, tmp_path, capsys):
    arguments = "recover", pruned(capsys, dense), "--teacher", dense, "--tokens", "2560", "--no-compare"
    arguments += ("--device", "cpu")
    command(capsys, *arguments, "--out", tmp_path / "unbroken")
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_SAVING, *arguments, "--out", tmp_path / "out"],
        env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},  # threads change the rounding
        check=False,
    )
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    assert "interrupted run at step 13" in command(capsys, *arguments, "--out", tmp_path / "out")["text"]
    files = [(tmp_path / each / "model.safetensors").read_bytes() for each in ("out", "unbroken", "pruned")]
    assert files[0] == files[1] != files[2]
    assert not list(tmp_path.glob(".*"))


def test_an_encoder_learns_from_text_and_a_vision_model_from_pictures(tmp_path, capsys):
    image = pytest.importorskip("PIL.Image")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"initializer_range": 0.15}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", *sorted(set(prose(200).split()))]
    text, pictures, bert, vit = (tmp_path / each for each in ("text", "pictures", "a/bert", "b/vit"))
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(bert)
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=24, **sizes)
    transformers.BertModel(config).save_pretrained(bert)
    text.write_text(prose(1500))
    transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained(vit)
    (vit / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 8}')
    pictures.mkdir()
    for number, pixels in enumerate(torch.randint(256, (40, 8, 8, 3), dtype=torch.uint8)):
        image.fromarray(pixels.numpy()).save(pictures / f"{number}.png")
    for model, data, budget in ((bert, text, "20k"), (vit, pictures, 90)):
        arguments = "recover", pruned(capsys, model), "--teacher", model, "--out", model.parent / "out"
        assert "give --text" in refusal(capsys, *arguments)
        flags = "--data", data, "--tokens", budget, "--eval-tokens", 48, "--window", 24, "--device", "cpu"
        recovery = command(capsys, *arguments, *flags)["recovery"]
        assert recovery["loss_after"] < recovery["loss_before"]


def test_bad_flags_are_refused_before_any_work(dense, tmp_path, capsys):
    arguments = "recover", dense, "--teacher", dense, "--out", tmp_path / "out"
    assert "such as 90s" in refusal(capsys, *arguments, "--time", "soon")
    assert "above zero" in refusal(capsys, *arguments, "--tokens", "0M")
    assert "not allowed with" in refusal(capsys, *arguments, "--tokens", "1M", "--time", "1m")
    assert "--plot" in refusal(capsys, *arguments, "--plot", tmp_path / "missing/curve.png")
    assert "no pruned layer" in refusal(capsys, *arguments)
    assert not (tmp_path / "out").exists()


def test_recovery_can_round(dense, tmp_path, capsys):
    flags = "--teacher", dense, "--device", "cpu", "--tokens", "1k", "--no-compare", "--dtype", "int4"
    command(capsys, "recover", pruned(capsys, dense), "--out", tmp_path / "out", *flags, "--group-size", 32)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.model.layers[0].mlp.up_proj.weight.group_size == 32
    command(capsys, "recover", tmp_path / "out", "--out", tmp_path / "again", *flags, "--group-size", 64)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert model.model.layers[0].mlp.up_proj.weight.group_size == 64
    assert "needs 2:4 layers" in refusal(capsys, "recover", dense, "--out", tmp_path / "no", *flags)


@pytest.mark.parametrize(("first", "then"), [((), ("--dtype", "int8")), (("--dtype", "int8"), ())])
def test_recovery_can_train_through_rounded_inputs(dense, tmp_path, capsys, first, then):
    flags = "--teacher", dense, "--device", "cpu", "--tokens", "1k", "--no-compare", *then
    arguments = "recover", pruned(capsys, dense, *first), *flags
    plain = command(capsys, *arguments, "--out", tmp_path / "plain")["recovery"]
    rounded = command(capsys, *arguments, "--out", tmp_path / "out", "--quantize-x")["recovery"]
    assert rounded["loss_before"] != plain["loss_before"]
    layers = command(capsys, "inspect", tmp_path / "out", "--device", "cpu")["layers"]
    assert [each["quantizes_x"] for each in layers] == [True] * 7 + [False]
    unfit = "--out", tmp_path / "no", "--quantize-x", "--dtype", "int4"
    assert "needs 8-bit weights" in refusal(capsys, *arguments, *unfit)


def test_a_teacher_with_other_tokens_is_refused(dense, tmp_path, capsys):
    arguments = "recover", pruned(capsys, dense), "--out", tmp_path / "out", "--tokens", "1k", "--teacher"
    larger = save_tiny_model(tmp_path / "larger", **SMALL, vocab_size=300)
    assert "different vocabularies" in refusal(capsys, *arguments, larger)
    file = dense / "tokenizer.json"
    file.write_text(file.read_text().replace('"a":', '"aa":'))
    assert "different vocabularies" in refusal(capsys, *arguments, dense)


def test_pruning_saves_the_format_for_serving_at_once(dense, tmp_path, capsys):
    source = pruned(capsys, dense, "--dtype", "fp8", "--quantize-x")
    layers = command(capsys, "inspect", source, "--device", "cpu")["layers"]
    assert [each["quantizes_x"] for each in layers] == [True] * 7 + [False]
    assert (
        "fused"
        not in command(capsys, "convert", source, "--to", "dense", "--out", tmp_path / "plain")["text"]
    )
