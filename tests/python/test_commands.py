"""The two commands and the examples, as a user runs them."""

import csv
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import thinmat
from thinmat._bench import output, program
from thinmat._cli import main
from thinmat._reference import product_error

ROOT = Path(__file__).parents[2]
COLUMNS = (
    "suite,operation,out,in,tokens,density,dtype,kernel,error,"
    "sparse_us,sparse_spread,dense_us,dense_spread,speedup,limit_share,device"
)
QUICK = ["--shape", "512x1024x3", "--time-ms", "5"]


def c_bench(*arguments, **environment):
    launcher = [sys.executable, str(Path(program.__file__))]
    return subprocess.run(
        [*launcher, *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | environment,
    )


def read_both(folder):
    rows = list(csv.DictReader((folder / "out.csv").read_text().splitlines()))
    in_json = json.loads((folder / "out.json").read_text())["rows"]
    assert [list(row) for row in rows] == [list(row) for row in in_json]
    assert ",".join(rows[0]).startswith(COLUMNS)
    assert sorted(path.name for path in folder.iterdir()) == ["out.csv", "out.json"]
    return in_json


def test_info(device, capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert thinmat.__version__ in printed
    assert f"{device}: " in printed
    assert ("sm80_mma" if device.type == "cuda" else "plain_gemv") in printed


@pytest.mark.parametrize("command", ["c", "python"])
def test_bench_writes_checked_rows(device, tmp_path, command):
    arguments = [
        *QUICK,
        "--device",
        str(device),
        "--csv",
        str(tmp_path / "out.csv"),
        "--json",
        str(tmp_path / "out.json"),
    ]
    assert (c_bench(*arguments).returncode if command == "c" else main(["bench", *arguments])) == 0
    (row,) = read_both(tmp_path)
    assert (row["out"], row["in"], row["tokens"]) == (512, 1024, 3)
    assert 0 < row["error"] <= 1
    assert row["speedup"] == pytest.approx(row["dense_us"] / row["sparse_us"], rel=1e-2)
    if command == "python" and device.type == "cuda":
        assert "cuSPARSELt" in row["peer"]


@pytest.mark.parametrize("command", ["c", "python"])
def test_bench_takes_8_bit_suffixes(device, tmp_path, command):
    suffixes = ["fp8", "int8", "int8-dynamic", "int8-int8"] + ["fp8-dynamic", "fp8-fp8"] * (
        device.type == "cpu"
    )
    arguments = [f"--shape=64x256x16-{suffix}" for suffix in suffixes]
    arguments += [
        "--time-ms=1",
        f"--device={device}",
        f"--csv={tmp_path}/out.csv",
        f"--json={tmp_path}/out.json",
    ]
    assert (c_bench(*arguments).returncode if command == "c" else main(["bench", *arguments])) == 0
    rows = read_both(tmp_path)
    assert [row["operation"] for row in rows] == [f"linear_{suffix.replace('-', '_')}" for suffix in suffixes]
    assert all(0 <= row["error"] <= 1 for row in rows)
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    assert all((row["dense_fp8_us"] is not None) == has_fp8 for row in rows)


def test_only_linear_suites_have_8_bit_forms():
    cases = program.listing(["--device=cpu", "--suite=decode-int8-int8"])["cases"]
    assert [(each["suite"], each["operation"]) for each in cases] == [
        ("decode-int8-int8", "linear_int8_int8")
    ] * 4
    for flag, words in (
        ("--suite=training-fp8", "no quantised form"),
        ("--shape=8x8x8-fp4-fp8", "OUTxINxTOKENS"),
    ):
        with pytest.raises(ValueError, match=words):
            program.listing(["--device=cpu", flag])


def test_c_bench_times_matching_kernels_without_a_baseline():
    finished = c_bench(*QUICK, "--device=cpu", "--kernel", "plain_*", "--json", "-", THINMAT_OPENBLAS="/none")
    assert "OpenBLAS was not found" in finished.stderr
    rows = json.loads(finished.stdout)["rows"]
    assert [(row["kernel"], row["dense_us"]) for row in rows] == [("plain_gemv", None), ("plain_gemm", None)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--suite", "decod"], "no suite 'decod'"),
        (["--shape", "4096x4096"], "OUTxINxTOKENS"),
        (["--shape", "0x4x4"], "OUTxINxTOKENS"),
        (["--shape", "1000000x1000000x1", "--device", "cpu"], "memory"),
        (["--device", "tpu"], "--device takes"),
        (["--device", "cuda:999"], "GPU 999|no NVIDIA driver|no CUDA kernels|did not start"),
        (["--threads", "0"], "--threads takes"),
        ([*QUICK, "--kernel", "magic"], "'magic'"),
        ([*QUICK, "--csv", "/no/such/folder.csv"], "cannot write"),
        ([*QUICK, "--csv", "."], "not a regular file"),
    ],
)
def test_bench_errors_are_one_line(arguments, words, capsys):
    finished = c_bench(*arguments)
    assert (finished.returncode, main(["bench", *arguments])) == (2, 2)
    for printed in (finished.stderr, capsys.readouterr().err):
        assert any(word in printed.splitlines()[-1] for word in words.split("|"))


def test_bench_fails_on_one_wrong_element(monkeypatch, capsys):
    def spoiled(*arguments, real=thinmat.linear, **options):
        y = real(*arguments, **options)
        y[1, 7] += 1
        return y

    monkeypatch.setattr(thinmat, "linear", spoiled)
    assert main(["bench", *QUICK, "--device", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_bench_keeps_text_as_text():
    assert (
        output.as_csv(["a", "b", "c"], [{"a": "=1+1", "b": 'x,"y"', "c": -1.5}])
        == 'a,b,c\n\'=1+1,"x,""y""",-1.5\n'
    )
    assert not product_error(torch.full((1, 1), torch.nan), torch.ones(1, 4), torch.ones(1, 4)) <= 1


def run_example(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["sparsify_model.py", *map(str, arguments), "--rounds", "1"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples/sparsify_model.py"), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.download
def test_example_on_gpt2(monkeypatch, capsys):
    printed = run_example(monkeypatch, capsys, "openai-community/gpt2", "--device", "cpu")
    assert "48 of 49 linear layers are sparse" in printed
    assert "The outputs match." in printed


def test_example_offline(device, tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    vocabulary = {
        word: number
        for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "half", "of"])
    }
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path)
    config = transformers.BertConfig(vocab_size=7, hidden_size=96, num_hidden_layers=1, intermediate_size=128)
    transformers.BertModel(config).save_pretrained(tmp_path)
    assert "The outputs match." in run_example(monkeypatch, capsys, tmp_path, "--device", device)
