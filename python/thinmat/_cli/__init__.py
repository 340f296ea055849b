"""The `thinmat` command."""

import argparse
import itertools
import os
import platform
import sys
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import NoReturn

import torch

from thinmat._backend import _native
from thinmat._backend.runtime import context_of
from thinmat._cli import bench_layers as bench
from thinmat._cli.arguments import add_bench_arguments, add_model_commands, runner


def kernels_of(device: torch.device) -> dict[str, list[str]]:
    """The names of the kernels that the device runs, by operation."""
    kernels = defaultdict(list)
    for index in itertools.count():
        found = _native.kernel_name(context_of(device), index)
        if found is None:
            break
        kernels[found[0]].append(found[1])
    return kernels


def info(_: argparse.Namespace) -> int:
    print(f"thinmat {_native.version}, PyTorch {torch.__version__}, Python {platform.python_version()}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in [torch.device("cpu"), *gpus]:
        try:
            print(f"\n{device}: {_native.describe(context_of(device))}")
        except RuntimeError as error:
            print(f"\n{device}: not usable: {error}")
            continue
        for operation, names in kernels_of(device).items():
            print(
                textwrap.fill(
                    " ".join(names), 110, initial_indent=f"  {operation}: ", subsequent_indent="    "
                )
            )
    if not gpus:
        print("\ncuda: PyTorch sees no GPU")
    return 0


def run_bench(options: argparse.Namespace) -> int:
    if options.model is not None:
        bench.refuse_layer_flags(options)
        return runner("bench_model")(options)
    if options.random or options.measure:
        raise ValueError("--random and --measure need a MODEL")
    return bench.run(options)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="thinmat", description="Sparse kernels that are faster than dense.")
    parser.add_argument("--version", action="version", version=f"thinmat {_native.version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="print versions, devices and kernels").set_defaults(run=info)
    add_model_commands(commands)
    bench_parser = commands.add_parser(
        "bench", help="time layers or a whole model, beside dense and the peers"
    )
    bench.add_arguments(bench_parser)
    add_bench_arguments(bench_parser)
    bench_parser.set_defaults(run=run_bench)
    return parser


# What bad input and a full disk raise. Any other kind is named, since its message alone may say little.
EXPECTED_ERRORS = (MemoryError, OSError, RuntimeError, TypeError, ValueError)


def _was_interrupted(error: BaseException | None) -> bool:
    """An import that Ctrl-C stops can fail with an error of its own."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = make_parser().parse_args(arguments)
        status: int = options.run(options)
        sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        if sys.flags.dev_mode:
            raise
        try:
            sys.stdout.flush()
        except OSError:  # or Python would try again as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if _was_interrupted(error):
            print("thinmat: interrupted", file=sys.stderr)
            return 130
        kind = [] if isinstance(error, EXPECTED_ERRORS) and str(error) else [f"{type(error).__name__}:"]
        print("thinmat:", *kind, *str(error).split(), file=sys.stderr)
        return 2
    return status
