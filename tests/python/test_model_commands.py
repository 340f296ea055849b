"""thinmat prune, inspect, eval, convert and bench MODEL."""

import gzip
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import thinmat
from architectures import of_transformers
from thinmat import _cli
from thinmat._backend import console
from thinmat._checkpoint import journal, shards
from thinmat._checkpoint.destination import Destination
from thinmat._compress import quality, text
from thinmat._compress.prune.calibration import Calibration
from tiny_models import command, prose, refusal, save_tiny_model, tiny_model, transformers

load = transformers.AutoModelForCausalLM.from_pretrained
CONFIG = Path("config.json")
SMALL = ["--window", 32, "--samples", 8, "--eval-tokens", 128]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "text.txt").write_text(prose(400), encoding="utf-8")
    save_tiny_model(
        folder / "llama", dtype=torch.bfloat16, initializer_range=0.1, max_position_embeddings=131072
    )
    save_tiny_model(folder / "gpt2", "gpt2")
    return folder


def pruning(inputs, out, *more, model="llama", device="cpu"):
    return [
        "prune",
        inputs / model,
        "--calibration",
        inputs / "text.txt",
        "--out",
        out,
        "--device",
        device,
        *SMALL,
        *more,
    ]


def interrupt(*_, **__):
    raise KeyboardInterrupt  # a real SIGINT is ignored when the tests run in the background


@pytest.fixture
def one_thread():
    """As forked processes have. PyTorch's sums depend on the number."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def windows_of(inputs):
    ids = transformers.AutoTokenizer.from_pretrained(inputs / "llama")(
        prose(400), return_tensors="pt"
    ).input_ids[0]
    return ids[: len(ids) // 32 * 32].view(-1, 32)


@torch.no_grad()
def test_prune_saves_reloads_and_compares(inputs, tmp_path, capsys, device):
    results = command(capsys, *pruning(inputs, tmp_path / "out", "--skip", "*.0.mlp.*", device=device))
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
    assert (results["method"], results["dtype"]) == ("refit", "bf16")
    assert (
        results["file_bytes"]
        == (tmp_path / "out/model.safetensors").stat().st_size
        < results["dense_file_bytes"]
    )
    assert [each["reason"] for each in results["layers"]].count("it was skipped") == 3
    assert results["decode"]["speedup"] == results["decode"]["dense_ms"] / results["decode"]["sparse_ms"]
    assert ("CUDA graph" in results["decode"]["how"]) == (device.type == "cuda")
    for words in (
        "perplexity",
        "KL divergence",
        "top-1",
        "size on disk",
        "prefill",
        "decode",
        "it was skipped",
    ):
        assert words in results["text"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("half").input_ids

    held_out = windows_of(inputs)[-4:]
    dense, sparse = (
        load(each, dtype=torch.float32)(held_out, labels=held_out)
        for each in (inputs / "llama", tmp_path / "out")
    )
    p, q = (torch.distributions.Categorical(logits=each.logits[:, :-1].double()) for each in (dense, sparse))
    expected = {
        "window": 32,
        "tokens": 128,
        "perplexity": sparse.loss.exp().item(),
        "baseline_perplexity": dense.loss.exp().item(),
        "kl_divergence": torch.distributions.kl_divergence(p, q).mean().item(),
        "top1_agreement": (p.mode == q.mode).double().mean().item(),
    }
    assert results["quality"] == pytest.approx(expected, rel=1e-4 if device.type == "cpu" else 0.1)


def test_held_out_text_is_never_calibrated_on(inputs, tmp_path, capsys):
    command(capsys, *pruning(inputs, tmp_path / "out", "--method", "sparsegpt", "--no-compare"))
    whole = load(tmp_path / "out").state_dict()
    command(capsys, *pruning(inputs, tmp_path / "out", "--method", "sparsegpt", "--force"))
    for windows, saved in (
        (windows_of(inputs), whole),
        (windows_of(inputs)[:-4], load(tmp_path / "out").state_dict()),
    ):
        model = load(inputs / "llama", dtype=torch.float32)
        thinmat.prune_model(
            model, method="sparsegpt", calibration=text.spread(windows, 8), dtype=torch.bfloat16
        )
        thinmat.sparsify(model.bfloat16())
        assert all(torch.equal(saved[name], tensor) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_eight_bits_from_prune_and_from_convert(inputs, tmp_path, capsys, device, dtype):
    command(
        capsys,
        *pruning(inputs, tmp_path / "swept", "--dtype", dtype, "--no-compare", model="gpt2", device=device),
    )
    command(capsys, *pruning(inputs, tmp_path / "wide", "--no-compare", model="gpt2", device=device))
    command(capsys, "convert", tmp_path / "wide", "--dtype", dtype, "--out", tmp_path / "nearest")
    for name in ("swept", "nearest"):
        assert [
            each["value_dtype"] for each in command(capsys, "inspect", tmp_path / name)["layers"][:-1]
        ] == [dtype] * 12
        flags = ["--text", inputs / "text.txt", "--eval-tokens", 128, "--baseline", inputs / "gpt2"]
        assert 0 < command(capsys, "eval", tmp_path / name, *flags)["kl_divergence"] < 1e-3


def test_a_pattern_without_a_kernel_is_saved_dense(inputs, tmp_path, capsys):
    results = command(
        capsys, *pruning(inputs, tmp_path, "--pattern", "60%", "--method", "sparsegpt", "--no-compare")
    )
    assert "will not be faster" in results["text"]
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    layers = command(capsys, "inspect", tmp_path)["layers"][:-1]
    assert all(
        each["zeros"] == pytest.approx(0.6, abs=0.01) and each["decode_kernel"] == "dense" for each in layers
    )
    assert "no layer of" in refusal(capsys, "convert", tmp_path, "--out", tmp_path / "packed")


def test_convert_goes_both_ways_and_inspect_names_the_kernels(inputs, tmp_path, capsys):
    flags = ["--method", "magnitude", "--no-compare", "--out", tmp_path / "packed", "--device", "cpu"]
    command(capsys, "prune", inputs / "gpt2", *flags)
    command(capsys, "convert", tmp_path / "packed", "--to", "dense", "--out", tmp_path / "dense")
    command(capsys, "convert", tmp_path / "dense", "--out", tmp_path / "again")
    assert (
        contents(tmp_path / "again")[Path("model.safetensors")]
        == contents(tmp_path / "packed")[Path("model.safetensors")]
    )
    expected = tiny_model("gpt2")
    thinmat.prune_model(expected, method="magnitude")
    assert all(map(torch.equal, load(tmp_path / "dense").parameters(), expected.parameters()))

    results = command(capsys, "inspect", tmp_path / "dense", "--device", "cpu")
    assert "after `thinmat convert`" in results["text"]
    packed = load(tmp_path / "packed")
    with thinmat.record_kernels() as kernels:
        packed(torch.zeros(1, 1, dtype=torch.int64))
    assert [each["decode_kernel"] for each in results["layers"]] == [*kernels, "dense"]


def test_convert_changes_the_type_of_only_what_can_take_it(inputs, tmp_path, capsys):
    flags = ["--method", "magnitude", "--no-compare", "--device", "cpu"]
    for name, more, dtype, expected in (
        ("blocks", ["--pattern", "block16", "--sparsity", 0.1], "fp8", ("block16", "fp32")),
        ("fp8", ["--dtype", "fp8"], "int8", ("2:4", "int8")),
        ("int8", ["--dtype", "int8"], "bf16", ("2:4", "bf16")),
    ):
        command(capsys, "prune", inputs / "gpt2", *flags, *more, "--out", tmp_path / name)
        results = command(
            capsys, "convert", tmp_path / name, "--dtype", dtype, "--out", tmp_path / name / "new"
        )
        assert {(each["pattern"], each["value_dtype"]) for each in results["layers"][:-1]} == {expected}


def test_experts_that_stay_dense_are_reported_before_the_work(tmp_path, capsys, monkeypatch):
    of_transformers("Llama4ForCausalLM").save_pretrained(tmp_path / "in")
    monkeypatch.setattr("thinmat._compress.prune.model.Pruning.run", interrupt)
    assert (
        _cli.main(["prune", str(tmp_path / "in"), "--method", "magnitude", "--out", str(tmp_path / "out")])
        == 130
    )
    assert "of this model is in stacked expert weights" in capsys.readouterr().err


def test_a_model_too_large_for_the_device_is_streamed(device, monkeypatch):
    models = [tiny_model(initializer_range=size) for size in (0.1, 0.2)]
    windows = torch.randint(256, (6, 16)).split(1)
    monkeypatch.setattr(quality, "fit_on", lambda *_: False)
    streamed = quality.measure_quality(*models, windows, device)
    assert not any(weight.is_cuda for model in models for weight in model.parameters())
    monkeypatch.undo()
    assert streamed == pytest.approx(quality.measure_quality(*models, windows, device), rel=1e-4)


@pytest.mark.parametrize("dtype", [[], ["--dtype", "fp8"]])
def test_bench_from_a_config_alone(inputs, capsys, monkeypatch, device, dtype):
    monkeypatch.setattr("thinmat._bench.case.MOST_COPIES", 2)
    monkeypatch.setattr("thinmat._bench.timing.ROUNDS", 2)
    measures = [
        f"--measure={what}"
        for what in ("layers", "decode", "pruning", *["generate"] * (device.type == "cpu"))
    ]
    flags = ["--random", "--time-ms", 1, "--device", device, *dtype, *measures]
    results = command(capsys, "bench", inputs / "gpt2/config.json", *flags)
    shapes = [(row["out"], row["in"], row["count"]) for row in results["layers"] if row["tokens"] == 1]
    assert shapes == [(96, 32, 3), (32, 32, 3), (128, 32, 3), (32, 128, 3)]
    assert all(
        0 < row["error"] <= 1 and (row["value_dtype"] == "fp8") == bool(dtype) for row in results["layers"]
    )
    assert results["logits_error"] < 0.01
    assert results["decode"]["sparse_ms"] > 0 < results["pruning"]["seconds"]


@pytest.mark.parametrize(
    "flags", ["--suite decode", "--no-peers", "--block-size 16", "-save", "--time-ms -1"]
)
def test_bench_refuses_the_flags_that_a_model_cannot_use(inputs, capsys, flags):
    assert flags.split()[0] in refusal(capsys, "bench", inputs / "gpt2", *flags.split())


def test_converting_too_few_empty_blocks_says_why_they_stay_dense(inputs, tmp_path, capsys):
    flags = "--pattern", "block16", "--sparsity", 0.1, "--no-compare", "--device", "cpu"
    command(capsys, "prune", inputs / "gpt2", "--out", tmp_path / "blocks", *flags)
    plain = command(capsys, "convert", tmp_path / "blocks", "--to", "dense", "--out", tmp_path / "plain")
    assert "break-even" not in plain["text"]
    assert "break-even" in refusal(capsys, "convert", tmp_path / "plain", "--out", tmp_path / "no")


def test_bench_says_that_a_config_needs_random_weights(inputs, capsys):
    assert "--random" in refusal(capsys, "bench", inputs / "gpt2/config.json")


# ---- Interruptions, and several processes ----


def forked(arguments, prepare):
    """A fresh interpreter would spend seconds on imports."""

    def main():
        torch.set_num_threads(1)
        prepare()
        os._exit(_cli.main(list(map(str, arguments))))

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return process


def die_after(owner, name, calls):
    real, made = getattr(owner, name), []

    def call(*args, **kwargs):
        result = real(*args, **kwargs)
        made.append(1)
        return os.kill(os.getpid(), signal.SIGKILL) if len(made) == calls else result

    return lambda: setattr(owner, name, call)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("owner", "name", "calls", "blocks_left"),
    [
        (Calibration, "prune_block", 2, [1, 2]),
        (journal, "save_file", 3, [2]),
        (shards, "save_file", 1, []),
        (Path, "unlink", 1, []),
    ],
)
@pytest.mark.usefixtures("one_thread")
def test_a_killed_run_harms_nothing_and_resumes(
    inputs, tmp_path, capsys, monkeypatch, owner, name, calls, blocks_left
):
    before, out = contents(inputs), tmp_path / "out"
    flags = ["--no-compare", "--force", "--dtype", "int8", "--keep-dense", 0.1, "--skip", "*.0.*"]
    command(capsys, *pruning(inputs, out, *flags))
    expected = contents(out)
    process = forked(pruning(inputs, out, *flags), die_after(owner, name, calls))
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert contents(inputs) == before
    assert contents(out) == {key: each for key, each in expected.items() if name != "unlink" or key != CONFIG}

    pruned, real = [], Calibration.prune_block
    monkeypatch.setattr(
        Calibration, "prune_block", lambda self, at, layers: pruned.append(at) or real(self, at, layers)
    )
    assert "resuming" in command(capsys, *pruning(inputs, out, *flags))["text"]
    assert pruned == blocks_left
    assert contents(out) == expected
    assert list(tmp_path.iterdir()) == [out]


def test_other_settings_do_not_resume(inputs, tmp_path, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "staging", interrupt)
        assert _cli.main(list(map(str, pruning(inputs, tmp_path / "out", "--method", "wanda")))) == 130
    assert len(list((tmp_path / ".out.thinmat").glob("*.safetensors"))) == 3
    flags = ["--method", "wanda", "--no-compare", "--samples", 9]
    assert "resuming" not in command(capsys, *pruning(inputs, tmp_path / "out", *flags))["text"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_share_the_calibration(inputs, tmp_path, capsys):
    flags = ["--no-compare", "--keep-dense", 0, "--dtype", "fp32"]
    command(capsys, *pruning(inputs, tmp_path / "one", *flags))
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    processes = [
        forked(
            pruning(inputs, tmp_path / "two", *flags), lambda rank=rank: os.environ.update(meeting, RANK=rank)
        )
        for rank in "01"
    ]
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    torch.testing.assert_close(
        *(load(tmp_path / name).state_dict() for name in ("one", "two")), atol=1e-3, rtol=0
    )


def test_progress_tells_the_time_left(capsys, monkeypatch):
    clock = iter([0, 1, 120, 180, 181])
    monkeypatch.setattr(console, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    assert list(console.progress("abcd", "blocks")) == list("abcd")
    assert capsys.readouterr().err == "blocks: 2 of 4, 0:02:00 left\nblocks: 3 of 4, 0:01:00 left\n"


# ---- Mistakes ----


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"", "has 0 tokens, and 12 windows of 32 need 384"),
        ("a.txt", "Привет, как дела? ".encode("cp1251") * 9, "save it as UTF-8"),
        ("a.txt", b"PAR1\x15\x04\x00\x00", "is not text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3: expected one JSON object"),
        ("a.jsonl", b'{"body": "a"}', "its fields are body, and --field chooses one"),
        ("a.jsonl", b'{"text": null, "body": "a"}\n{"text": " "}', "no row of"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "has no chat template"),
        ("a.gz", b"plain", "Not a gzipped file"),
        ("a.gz", gzip.compress(b"", mtime=0)[:10] + b"\xff" * 20, "while decompressing"),
    ],
)
def test_bad_text(inputs, tmp_path, capsys, name, content, words):
    (tmp_path / name).write_bytes(content)
    assert words in refusal(capsys, *pruning(inputs, tmp_path / "out", "--calibration", tmp_path / name))
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_a_long_context_with_short_text_says_how_much_is_needed(inputs, tmp_path, capsys):
    flags = ["--calibration", inputs / "text.txt", "--out", tmp_path / "out", "--device", "cpu"]
    message = refusal(capsys, "prune", inputs / "llama", *flags)
    assert "48 windows of 512 need 24,576" in message
    assert "lower --samples, --window or --eval-tokens" in message


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--pattern", "2:1"], "n <= m"),
        (["--method", "luck"], "invalid choice"),
        (["--samples", 0], "at least 1"),
        (["--samples", 10**20], "--samples asks for more than"),
        (["--window", 65], "context is 64"),
        (["--eval-tokens", 31], "less than one window"),
        (["--device", "cuda:99"], "PyTorch sees"),
        (["--device", "tpu"], "expected cpu, cuda"),
        (["--skip", "nothing"], "matches the full name of no linear layer"),
        (["--skip", "c_proj"], "try '*.c_proj'"),
        (["--quantize-x"], "needs 8-bit weights"),
        (["--skip", "*"], "no layer to prune"),
        (["--pattern", "4:8", "--dtype", "fp8"], "must be 2:4"),
        (["--eval", "absent.txt"], "cannot read 'absent.txt'"),
        (["--json", "absent/a.json"], "cannot write"),
    ],
)
def test_mistakes_cost_one_line_and_leave_nothing(inputs, tmp_path, capsys, flags, words):
    assert words in refusal(capsys, *pruning(inputs, tmp_path / "out", *flags, model="gpt2"))
    assert not list(tmp_path.iterdir())


def test_the_output_cannot_replace_an_input_or_be_written_twice_at_once(inputs, tmp_path, capsys):
    before = contents(inputs)
    (tmp_path / "link").symlink_to(inputs / "llama")
    for out in (inputs / "llama", inputs, tmp_path / "link"):
        assert "holds the input" in refusal(capsys, *pruning(inputs, out, "--force"))
        assert "holds the input" in refusal(capsys, "convert", inputs / "llama", "--out", out, "--force")
    assert "--force" in refusal(capsys, *pruning(inputs, inputs / "gpt2"))
    for victim in (inputs / "text.txt", inputs / "llama/config.json", tmp_path / "config.json"):
        assert "--json" in refusal(capsys, *pruning(inputs, tmp_path / "out", "--json", victim))
    with Destination(tmp_path / "out", force=False):
        assert "another process is writing" in refusal(capsys, *pruning(inputs, tmp_path / "out"))
    assert contents(inputs) == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_full_disk_costs_one_line_and_keeps_the_old_model(inputs, tmp_path):
    out = save_tiny_model(tmp_path / "out")
    before, (reader, writer) = contents(out), os.pipe()

    def fill_up():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        sys.stderr = os.fdopen(writer, "w", 1)

    process = forked(pruning(inputs, out, "--force", "--method", "magnitude"), fill_up)
    process.join()
    os.close(writer)
    with os.fdopen(reader) as printed:
        (line,) = printed
    assert (process.exitcode, line[:21]) == (2, "thinmat: cannot write")
    assert contents(out) == before


def test_ctrl_c_while_pytorch_is_imported_costs_one_line(tmp_path):
    (tmp_path / "torch.py").write_text("raise KeyboardInterrupt")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    finished = subprocess.run(
        [sys.executable, "-m", "thinmat", "info"], env=os.environ | {"PYTHONPATH": paths}, capture_output=True
    )
    assert finished.stderr == b"thinmat: interrupted\n"
