"""thinmat info"""

import argparse
import itertools
import platform
import textwrap
from collections import defaultdict
from pathlib import Path

import torch

from thinmat._backend import _native
from thinmat._backend.runtime import context_of

# An editable install keeps what is built apart from the sources.
PREFIX = Path(_native.__file__).parents[1]
HEADER, LIBRARY = PREFIX / "include/thinmat.h", PREFIX / "lib/libthinmat.so"
NO_LIBRARY = "only an installed package has the C library; in a checkout, `make` builds it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--c-flags",
        action="store_true",
        help="print only the flags with which a C program compiles and links",
    )


def _kernels_of(device: torch.device) -> dict[str, list[str]]:
    """The names of the kernels that the device runs, by operation."""
    kernels = defaultdict(list)
    for index in itertools.count():
        found = _native.kernel_name(context_of(device), index)
        if found is None:
            break
        kernels[found[0]].append(found[1])
    return kernels


def _describe(device: torch.device) -> None:
    try:
        print(f"\n{device}: {_native.describe(context_of(device))}")
    except RuntimeError as error:
        print(f"\n{device}: not usable: {error}")
        return
    for operation, names in _kernels_of(device).items():
        print(
            textwrap.fill(" ".join(names), 110, initial_indent=f"  {operation}: ", subsequent_indent="    ")
        )


def run(options: argparse.Namespace) -> int:
    if options.c_flags:
        if not LIBRARY.exists():
            raise RuntimeError(NO_LIBRARY)
        print(f"-I{HEADER.parent} -L{LIBRARY.parent} -Wl,-rpath,{LIBRARY.parent} -lthinmat")
        return 0
    print(f"thinmat {_native.version}, PyTorch {torch.__version__}, Python {platform.python_version()}")
    print(f"C header:  {HEADER}\nC library: {LIBRARY}" if LIBRARY.exists() else f"C: {NO_LIBRARY}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in [torch.device("cpu"), *gpus]:
        _describe(device)
    if not gpus:
        print("\ncuda: PyTorch sees no GPU")
    return 0
