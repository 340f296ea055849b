"""Lists what users' programs may rely on. To record additions:

python tests/python/public_api.py > tests/python/data/public_api.txt
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
import subprocess
import tempfile
from pathlib import Path

import thinmat
from thinmat import _cli
from thinmat._bench import program
from thinmat._bench.layers import OWN_COLUMNS

HEADER = Path(__file__).parents[2] / "include/thinmat.h"

# Users get these from a function, so their constructors are free to change.
RESULTS = {"BlockLayout", "InputReport", "LayerReport", "PackedWeight", "Report", "SparsityReport"}
# These belong to PyTorch's interface, whether or not a class overrides them.
OVERRIDES = {"dim", "extra_repr", "numel", "size"}


def c_lines():
    """Prototypes, constants and the place of every field."""
    text = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    for declaration in re.findall(
        r"^(?:THIN_API |static inline |typedef (?=void))([^;{]*)", text, re.MULTILINE
    ):
        yield "c " + " ".join(declaration.split())
    names = re.findall(r"^  (THIN_\w+) =", text, re.MULTILINE) + re.findall(r"define (THIN_MAX\w+)", text)
    prints = [f'printf("c {name} = %lld\\n", (long long){name});' for name in names]
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, re.DOTALL):
        if "size_t size;" not in body:  # the others may grow
            prints.append(f'printf("c sizeof({struct}) = %zu\\n", sizeof({struct}));')
        for kind, fields in re.findall(r"((?:const )?\w+) ([^;]+);", body):
            for field in map(str.strip, fields.split(",")):
                name = re.search(r"\w+", field)[0]
                if name != "reserved":
                    prints.append(
                        f'printf("c {struct}: {kind} {field} at %zu\\n", offsetof({struct}, {name}));'
                    )
    with tempfile.TemporaryDirectory() as folder:
        source = f'#include <stdio.h>\n#include "{HEADER}"\nint main(void) {{ {" ".join(prints)} }}'
        subprocess.run(["cc", "-x", "c", "-", "-o", f"{folder}/list"], input=source, text=True, check=True)
        yield from subprocess.check_output([f"{folder}/list"], text=True).splitlines()


def parameter_lines(name, function):
    """One line for each, so that a new optional parameter changes no recorded line."""
    parameters = inspect.signature(function).parameters.values()
    required = [
        each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name
    ]
    yield f"python {name}({', '.join(required)})"
    for place, each in enumerate(parameters):
        if each.default is not each.empty:
            shown = re.sub(r"^<([\w.]+) object.*", r"\1", repr(each.default))
            yield f"python {name}: {each.name}={shown}" + f" at {place}" * (each.kind != each.KEYWORD_ONLY)


def class_lines(name, kind):
    yield f"python class {name}"
    if dataclasses.is_dataclass(kind):
        yield from (f"python {name}.{field.name}" for field in dataclasses.fields(kind))
    # A stand-in for another tool's class promises that tool's interface, and not what it is built on.
    package = "thinmat.compat" if name.startswith("thinmat.compat") else "thinmat"
    members = {}
    for base in reversed(kind.__mro__):
        members |= vars(base) if base.__module__.startswith(package) else {}
    special = ["__call__"] if kind.__name__ in RESULTS else ["__call__", "__init__"]
    for key, member in sorted(members.items()):
        if key in special or not (key.startswith("_") or key in OVERRIDES):
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function):
                yield from parameter_lines(f"{name}.{key}", function)
            elif isinstance(member, property):
                yield f"python {name}.{key}"


def python_lines():
    found = [each.name for each in pkgutil.walk_packages(thinmat.__path__, "thinmat.")]
    for module in map(importlib.import_module, ["thinmat", *(name for name in found if "._" not in name)]):
        for key in sorted(getattr(module, "__all__", ())):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(value):
                yield from class_lines(name, value)
            elif callable(value):
                yield from parameter_lines(name, value)
            else:
                yield f"python {name}"


def flag_lines(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from flag_lines(each)
        else:
            yield from (f"flag {parser.prog} {flag}" for flag in action.option_strings or [action.dest])


def benchmark_lines():
    options, suites = subprocess.check_output([program.PATH, "--help"], text=True).split("suites:")
    yield from (f"flag thinmat-bench {flag}" for flag in sorted(set(re.findall(r"--[a-z-]+", options))))
    yield from (f"suite {name}" for name in suites.split())
    columns = program.listing(["--device=cpu"])["columns"]
    yield from (f"column thinmat-bench {at} {name}" for at, name in enumerate(columns))
    yield from (f"column thinmat bench {name}" for name in columns + OWN_COLUMNS)


def lines():
    return [*c_lines(), *python_lines(), *flag_lines(_cli.make_parser()), *benchmark_lines()]


if __name__ == "__main__":
    print(*lines(), sep="\n")
