"""The `thinmat` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from thinmat._backend import _native
from thinmat._cli import bench_layers, info
from thinmat._cli.arguments import add_bench_arguments, add_model_commands, runner


def run_bench(options: argparse.Namespace) -> int:
    if options.model is not None:
        bench_layers.refuse_layer_flags(options)
        return runner("bench_model")(options)
    if options.random or options.measure:
        raise ValueError("--random and --measure need a MODEL")
    return bench_layers.run(options)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="thinmat", description="Sparse kernels that are faster than dense.")
    parser.add_argument("--version", action="version", version=f"thinmat {_native.version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info_parser = commands.add_parser(
        "info", help="print versions, devices, kernels and where the C library is"
    )
    info.add_arguments(info_parser)
    info_parser.set_defaults(run=info.run)
    add_model_commands(commands)
    bench_parser = commands.add_parser(
        "bench", help="time layers or a whole model, beside dense and the peers"
    )
    bench_layers.add_arguments(bench_parser)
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
