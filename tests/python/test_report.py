"""`thinmat bench --report`."""

import csv
import json

import pytest

from thinmat._bench import layers, report
from thinmat._cli import main, make_parser, torchao_flags

pytest.importorskip("matplotlib")

SHAPES = [f"--shape=64x128x{tokens}" for tokens in (1, 4, 16)]


def bench(folder, *arguments):
    return main(["bench", "--device=cpu", "--time-ms=1", "--report", str(folder), *arguments])


def tokens_in(folder):
    return [row["tokens"] for row in csv.DictReader((folder / "results.csv").read_text().splitlines())]


def test_report_resumes_where_it_stopped(tmp_path, monkeypatch):
    prepared, prepare, stop_at = [], layers.OPERATIONS["linear"], [16]

    def interrupted(case):
        if case.tokens in stop_at:
            raise KeyboardInterrupt
        prepared.append(case.tokens)
        return prepare(case)

    monkeypatch.setitem(layers.OPERATIONS, "linear", interrupted)
    assert bench(tmp_path, *SHAPES) == 130
    assert tokens_in(tmp_path) == ["1", "4"]
    stop_at.clear()
    assert bench(tmp_path, *SHAPES) == 0
    assert (prepared, tokens_in(tmp_path)) == ([1, 4, 16], ["1", "4", "16"])
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "results.csv",
        "results.json",
        "summary.md",
        "tokens.png",
    ]
    assert "| linear | 64 | 128 | 16 |" in (tmp_path / "summary.md").read_text()


def test_a_wrong_result_is_shown_and_measured_again(tmp_path):
    assert bench(tmp_path, SHAPES[0]) == 0
    stored = json.loads((tmp_path / "results.json").read_text())
    stored["rows"][0]["error"] = None
    (tmp_path / "results.json").write_text(json.dumps(stored))
    assert bench(tmp_path, SHAPES[1]) == 0
    assert "**wrong**" in (tmp_path / "summary.md").read_text()
    assert bench(tmp_path, SHAPES[0]) == 0
    assert "wrong" not in (tmp_path / "summary.md").read_text()


def test_losses_are_bold():
    rows = [{"error": 0.5, "speedup": ratio} for ratio in (0.8, 1.6)]
    assert report.table_of_cases(rows).splitlines()[2:] == ["| **0.80** |", "| 1.60 |"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("summary.md", "my notes", "holds other files"),
        ("results.json", "[1]", "not the result of"),
        ("results.json", '{"thinmat": ', "not the result of"),
    ],
)
def test_report_leaves_other_files_alone(tmp_path, capsys, name, text, words):
    (tmp_path / name).write_text(text)
    assert bench(tmp_path, SHAPES[0]) == 2
    assert words in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_report_does_not_mix_settings(tmp_path, capsys):
    assert bench(tmp_path, SHAPES[0]) == 0
    assert bench(tmp_path, SHAPES[1], "--dtype=bf16") == 2
    assert "measured with dtype fp32, not bf16" in capsys.readouterr().err
    assert tokens_in(tmp_path) == ["1"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dtype bfloat16 --eval-fn mm --backend cusparselt -contiguous", ("linear", "0.5", "bf16")),
        (
            "--sparsity block-sparse --sparsity-level 0.75 --block-size 16 -bsr-autotune",
            ("block16_linear", "0.25", "fp32"),
        ),
        ("--dtype int8 --sparsity semi-structured", ("linear_int8_int8", "0.5", "fp32")),
        ("--dtype float8_e4m3fn", ("linear_fp8_fp8", "0.5", "fp32")),
    ],
)
def test_the_flags_of_torchaos_benchmark(tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--device=cpu", "--time-ms=1", SHAPES[1], "-save", *flags.split()]) == 0
    (saved,) = tmp_path.iterdir()
    (row,) = csv.DictReader(saved.read_text().splitlines())
    assert (row["operation"], row["density"], row["dtype"]) == expected


def test_an_8_bit_type_reaches_every_suite_of_a_list():
    options = make_parser().parse_args(["bench", "--suite=decode,batch", "--mode=cpu", "--dtype=int8"])
    torchao_flags.translate(options)
    assert options.suite == ["decode-int8-int8", "batch-int8-int8", "cpu-int8-int8"]


def test_a_case_that_a_peer_refuses_is_still_timed(capsys):
    assert main(["bench", "--device=cpu", "--time-ms=1", "--shape=100x100x4", "--sparsity=block-sparse"]) == 0
    printed = capsys.readouterr()
    assert "BSR product cannot run this case" in printed.err
    assert "block64_linear" in printed.out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mode nvidia", "no suite 'nvidia'"),
        ("--block-size 16", "need --sparsity block-sparse"),
        ("--sparsity block-sparse --sparsity-level 80", "from 0 up to 1"),
        ("--sparsity block-sparse --mode gather", "no block-sparse form"),
    ],
)
def test_torchaos_flags_are_checked(capsys, flags, words):
    assert main(["bench", "--device=cpu", *flags.split()]) == 2
    assert words in capsys.readouterr().err
