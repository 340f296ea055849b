"""`thinmat bench --report`."""

import csv
import json

import pytest

from thinmat._bench import layers, output, program, report, tables, whole_model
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
        "shape.csv",
        "summary.md",
        "tokens.png",
    ]
    assert "| linear | 64 | 128 | 16 |" in (tmp_path / "summary.md").read_text()


def test_a_wrong_result_is_shown_and_measured_again(tmp_path):
    assert bench(tmp_path, SHAPES[0]) == 0
    (row,) = report.read_rows(tmp_path)
    (tmp_path / "shape.csv").write_text(output.as_csv(list(row), [row | {"error": None}]))
    assert bench(tmp_path, SHAPES[1]) == 0
    assert "**wrong**" in (tmp_path / "summary.md").read_text()
    assert bench(tmp_path, SHAPES[0]) == 0
    assert "wrong" not in (tmp_path / "summary.md").read_text()


def test_a_report_takes_in_a_suite_that_was_measured_alone(tmp_path, capsys):
    assert main(["bench", "--device=cpu", "--time-ms=1", SHAPES[0], f"--csv={tmp_path}/shape.csv"]) == 0
    (alone,) = report.read_rows(tmp_path)
    assert bench(tmp_path, SHAPES[1], "--dtype=bf16") == 2
    assert "measured with dtype fp32, not bf16" in capsys.readouterr().err
    assert bench(tmp_path, *SHAPES[:2]) == 0
    assert (report.read_rows(tmp_path)[0], tokens_in(tmp_path)) == (alone, ["1", "4"])


def test_a_report_resumes_from_its_json_alone(tmp_path):
    assert bench(tmp_path, SHAPES[0]) == 0
    (tmp_path / "shape.csv").unlink()
    assert bench(tmp_path, SHAPES[1]) == 0
    assert tokens_in(tmp_path) == ["1", "4"]


def test_the_whole_model_suite(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    (tmp_path / "small.json").write_text(json.dumps(json.loads(whole_model.CONFIG.read_text()) | small))
    monkeypatch.setattr(whole_model, "CONFIG", tmp_path / "small.json")
    assert bench(tmp_path / "report", "--suite=whole-model") == 0
    rows = report.read_rows(tmp_path / "report")
    assert [row["operation"] for row in rows] == list(whole_model.OPERATIONS)
    assert all(row["dtype"] == "fp32" and row["speedup"] > 0 for row in rows)


def test_every_suite_of_a_report_exists():
    suites = {suite for each in report.SUITES.values() for suite in each} - {whole_model.SUITE}
    cases = program.listing(["--device=cpu", f"--suite={','.join(suites)}"])["cases"]
    assert {case["suite"] for case in cases} == suites


def test_losses_are_bold_and_attention_has_its_own_headings():
    rows = [{"operation": "attention", "out": 8, "error": 0.5, "speedup": ratio} for ratio in (0.8, 1.6)]
    lines = tables.table_of_cases(rows, without=["operation"]).splitlines()
    assert lines[:1] + lines[2:] == ["| Queries | Speed-up over dense |", "| 8 | **0.80** |", "| 8 | 1.60 |"]


def test_each_contender_is_compared_with_the_dense_time_of_its_own_run():
    case = {"operation": "linear_fp8_fp8", "tokens": 16, "peer_us": None}
    rows = [case | {"dense_us": us, "sparse_us": 1, "dense_fp8_us": 4} for us in (2, 8)]
    assert tables.contenders_by_tokens(rows) == {
        "thinmat 2:4, fp8 weights and inputs": {16: pytest.approx(4)},
        "Dense, fp8 weights and inputs": {16: pytest.approx(1)},
    }


def test_int4_on_the_cpu_is_timed_beside_int8_which_is_not_called_dense(tmp_path):
    assert bench(tmp_path, SHAPES[0] + "-int4") == 0
    (row,) = report.read_rows(tmp_path)
    assert row["peer"] == "2:4 int8"
    assert row["peer_speedup"] == pytest.approx(row["peer_us"] / row["sparse_us"], rel=1e-3)
    assert list(tables.contenders_by_tokens([row])) == ["thinmat 2:4, int4 weights"]
    assert "Dense, int4 weights" in tables.contenders_by_tokens([row | {"peer": "humming int4"}])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("summary.md", "my notes", "holds other files"),
        ("budget.csv", "rent,food\n1,2\n", "not the result of"),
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
