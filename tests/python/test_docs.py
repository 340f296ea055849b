"""The manual's examples run as a reader would paste them. `make docs` checks its links."""

import multiprocessing
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

import thinmat
from thinmat import _cli
from thinmat._cli import info

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks_of(page, language):
    return re.finditer(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    pages = [page for page in PAGES if any(blocks_of(page, language))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def script_of(page):
    """Its Python blocks, each on the lines that it has in the page, for the sake of tracebacks."""
    script = ""
    for block in blocks_of(page, "python"):
        script += "\n" * (block.string.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


@pages_with("python")
def test_python_examples_run_in_a_fresh_process(page, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    (script := tmp_path / page.name).write_text(script_of(page))
    (folder := tmp_path / "empty").mkdir()
    monkeypatch.chdir(folder)
    # Forking spares each page the slow imports. thinmat is not among them.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch", "transformers.models.llama.modeling_llama"])
    process = processes.Process(target=runpy.run_path, args=(str(script), None, "__main__"))
    process.start()
    process.join()
    assert process.exitcode == 0


@pages_with("sh")
def test_commands_parse_and_their_scripts_exist(page):
    for block in blocks_of(page, "sh"):
        for line in block[1].replace("\\\n", "").splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["thinmat"] or " -m thinmat " in line:
                _cli.make_parser().parse_args(words[words.index("thinmat") + 1 :])
            assert all((ROOT / word).exists() for word in words if word.startswith(("examples/", "scripts/")))


@pytest.mark.skipif(not info.LIBRARY.exists(), reason=info.NO_LIBRARY)
def test_the_c_program_prints_what_its_page_says(tmp_path, capsys):
    page = ROOT / "docs/guides/using-c.md"
    (program,) = blocks_of(page, "c")
    (tmp_path / "main.c").write_text(program[1])
    assert _cli.main(["info", "--c-flags"]) == 0
    subprocess.run(["cc", "main.c", *capsys.readouterr().out.split(), "-o", "main"], cwd=tmp_path, check=True)
    assert f"# prints {subprocess.check_output([tmp_path / 'main'], text=True)}" in page.read_text()


def test_the_distributed_example(monkeypatch, capsys):
    as_under_torchrun = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (as_under_torchrun | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    runpy.run_path(str(ROOT / "examples/distributed.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "DDP trains ['0.bias', '2.bias']" in printed


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: thinmat\.(\w+)", (ROOT / "docs/reference/python.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted([*thinmat.__all__, "distributed"])


def test_performance_tables_match_the_results():
    assert runpy.run_path(str(ROOT / "scripts/performance_page.py"))["main"](check=True) == 0
