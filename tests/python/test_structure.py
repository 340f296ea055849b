"""The layout that docs/internals/architecture.md describes."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

from thinmat._bench import layers, program

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/thinmat"

# From the bottom up.
PYTHON = [
    "_launch",
    "_reference",
    "_backend",
    "_weights",
    "_ops",
    "_nn",
    "_models",
    "_compress",
    "_checkpoint",
    "_integrations",
    "_bench",
    "_cli",
]
PYTHON += ["patterns", "distributed", "compat", "serialization", "__main__", "__init__"]
FAMILIES = {"two_four", "block", "gather", "attention", "prune", "routing"}
C = [{"core"}, {"cpu", "cuda"}, {"quantize"}, FAMILIES, {"api"}]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imports_of(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("thinmat"):
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_imports_point_down():
    def level(module):
        return PYTHON.index([*module.split("."), "__init__"][1])

    wrong = [
        (name, other)
        for name, tree in MODULES.items()
        for other in imports_of(ast.walk(tree))
        if level(other) > level(name)
    ]
    assert not wrong


def test_no_modules_import_each_other():
    graph = {name: set(imports_of(tree.body)) - {name} for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def may_include(folder, other):
    """Each is a path under src/, as a tuple."""
    level = {name: at for at, names in enumerate(C) for name in names}
    if folder[0] != other[0] and level[other[0]] >= level[folder[0]]:
        return False
    sides = {"format": "format", "cpu": "cpu", "gpu": "gpu", "cuda": "gpu"}
    ours, theirs = (next((sides[part] for part in each if part in sides), None) for each in (folder, other))
    if folder[0] == other[0] == "cuda" and folder[1:] == ("ptx",):
        return other == folder
    return ours is None or theirs in (None, "format", ours)


def test_includes_point_down():
    wrong = []
    for path in (ROOT / "src").rglob("*.*"):
        for name in re.findall(r'#include "(.*)"', path.read_text()):
            target = next(
                (each / name for each in (path.parent, ROOT / "src") if (each / name).exists()), None
            )
            if target and not may_include(
                *(each.resolve().parent.relative_to(ROOT / "src").parts for each in (path, target))
            ):
                wrong.append(f"{path.relative_to(ROOT)}: {name}")
    assert not wrong


def test_only_packed_weights_are_read_without_coherence():
    """Under dependent launch, the previous kernel may still be writing any other tensor."""
    texts = {path: re.sub("//.*", "", path.read_text()) for path in (ROOT / "src").rglob("*.cu*")}
    assert [path.name for path, text in texts.items() for _ in re.findall(r"\.nc\b", text)] == ["memory.cuh"]
    users = {
        path.relative_to(ROOT / "src").parts[0] for path, text in texts.items() if "load_weight(" in text
    }
    assert users == {"cuda", "two_four"}


def test_private_names_of_pytorch_stay_in_the_backend():
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_backend"]
    assert not [
        path for path in outside if re.search(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]", path.read_text())
    ]


def test_import_loads_no_compiler_and_changes_no_setting():
    script = """
import sys, thinmat
assert not {"torch._dynamo", "torch._inductor", "transformers", "rich"} & set(sys.modules)
import torch._dynamo.config as config
assert not config.nontraceable_tensor_subclasses
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_both_benchmarks_run_every_suite():
    suites = subprocess.check_output([program.PATH, "--help"], text=True).split("suites:")[1].split()
    cases = program.listing(["--device=cpu", f"--suite={','.join(suites)}"])["cases"]
    assert len(cases) > 500
    assert {case["operation"] for case in cases} <= set(layers.OPERATIONS)
