"""The model commands' flags."""

import argparse
import importlib
import importlib.util
import re
from collections.abc import Callable, Iterable
from typing import Any

from thinmat._cli.flags import add_device, at_least
from thinmat._compress.prune.solver import METHODS
from thinmat._weights.formats import DTYPES, GROUP_SIZES, ROUNDINGS

MEASURES = ("layers", "prefill", "decode", "generate", "pruning")
MODEL_HELP = "a folder, or a name on the Hugging Face hub"
TEXT_HELP = "a file of text or JSON, hf:NAME[:CONFIG[:SPLIT]] for a data set, or a folder of pictures"


def runner(command: str) -> Callable[[argparse.Namespace], int]:
    def run(options: argparse.Namespace) -> int:
        if importlib.util.find_spec("transformers") is None:
            raise RuntimeError("this command needs transformers; run: pip install 'thinmat[models]'")
        importlib.import_module("thinmat._cli.common").start(options)
        status: int = importlib.import_module(f"thinmat._cli.{command}").run(options)
        return status

    return run


def _pattern(text: str) -> str | float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return text


def _amount(units: dict[str, float], example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        found = re.fullmatch(rf"([0-9]{{1,15}}(?:\.[0-9]*)?) ?({'|'.join(units)})", text.strip().lower())
        if not found or not float(found[1]):
            raise argparse.ArgumentTypeError(f"{text!r} is no amount above zero, such as {example}")
        return float(found[1]) * units[found[2]]

    return parse


_seconds = _amount({"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}, "90s, 5m or 2h")
_tokens = _amount({"": 1, "k": 1e3, "m": 1e6, "b": 1e9}, "500k, 40M or 1B")


def _add_command(commands: Any, name: str, summary: str) -> Any:
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write the results there; alone, to standard output",
    )
    parser.add_argument("--threads", type=at_least(1), help="CPU threads; default: PyTorch's")
    parser.set_defaults(run=runner(name))
    return parser


def _add_group_size(parser: Any) -> None:
    parser.add_argument(
        "--group-size",
        type=int,
        choices=GROUP_SIZES,
        help="for int4, how many columns share a scale, or -1 for a whole row; default: 128",
    )


def _add_output(parser: argparse.ArgumentParser, dtypes: Iterable[str] = DTYPES) -> None:
    parser.add_argument("--out", required=True, metavar="FOLDER", help="where the model is saved")
    parser.add_argument("--force", action="store_true", help="replace a model that is already there")
    parser.add_argument("--dtype", choices=list(dtypes), help="the saved weights' type; default: the model's")
    _add_group_size(parser)


def _add_text_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--field", default="text", help="which field of a row of JSON has the text or the conversation"
    )
    parser.add_argument(
        "--window", type=at_least(2), help="tokens in a window; default: 2048, or 512 on the CPU"
    )
    parser.add_argument(
        "--eval-tokens", type=at_least(2), help="tokens scored; default: 65536, or 8192 on the CPU"
    )


def add_model_commands(commands: Any) -> None:
    prune = _add_command(
        commands, "prune", "prune, pack and save a model, then compare it with the dense one"
    )
    add_device(prune)
    _add_output(prune)
    prune.add_argument(
        "--pattern",
        type=_pattern,
        default="2:4",
        help="n:m, block16 to block128, or a share such as 0.5; default: 2:4",
    )
    prune.add_argument("--sparsity", type=float, help="for a block pattern, the share of blocks to zero")
    prune.add_argument(
        "--method", choices=METHODS, help="default: refit, or magnitude for blocks or with no data"
    )
    prune.add_argument(
        "--calibration", metavar="DATA", help=f"{TEXT_HELP}; default: a language model writes its own"
    )
    prune.add_argument(
        "--samples", type=at_least(1), help="calibration windows or pictures; default: 128, or 32 on the CPU"
    )
    prune.add_argument(
        "--eval", metavar="DATA", help="held-out data; default: the end of the calibration data"
    )
    _add_text_options(prune)
    prune.add_argument(
        "--skip", action="append", default=[], metavar="GLOB", help="keep layers of this name dense"
    )
    prune.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="GLOB",
        help="prune a layer of this name, even if it is a head",
    )
    prune.add_argument(
        "--keep-dense",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="keep this share of the weights dense: the most sensitive",
    )
    prune.add_argument(
        "--recover", type=_seconds, metavar="TIME", help="then distil for this long, such as 5m"
    )
    prune.add_argument(
        "--permute",
        action=argparse.BooleanOptionalAction,
        help="first reorder each MLP's neurons to suit 2:4; the dense model's adapters then do not fit; "
        "default: only with --recover",
    )

    recover = _add_command(commands, "recover", "win a pruned model's quality back from the dense one")
    add_device(recover)
    _add_output(recover, [each.name for each in ROUNDINGS.values()])
    recover.add_argument("--teacher", required=True, metavar="MODEL", help="the dense model")
    recover.add_argument(
        "--text", "--data", metavar="DATA", help=f"{TEXT_HELP}; default: a language model writes its own"
    )
    budget = recover.add_mutually_exclusive_group()
    budget.add_argument("--time", type=_seconds, help="how long to go on, such as 5m; default: 1000 steps")
    budget.add_argument("--tokens", type=_tokens, help="how many to train on, such as 40M")
    recover.add_argument(
        "--eval", metavar="DATA", help="held-out data for the report; default: part of --text"
    )
    _add_text_options(recover)
    for each in (prune, recover):
        each.add_argument("--plot", metavar="FILE", help="draw recovery's loss there, as .png, .svg or .pdf")
        each.add_argument("--no-compare", action="store_true", help="stop once the model is saved")

    inspect = _add_command(
        commands, "inspect", "list a model's layers, with their patterns, sizes and kernels"
    )
    add_device(inspect)

    evaluate = _add_command(commands, "eval", "measure a model's quality, and its distance from another")
    add_device(evaluate)
    evaluate.add_argument("--text", "--data", metavar="DATA", help=TEXT_HELP)
    evaluate.add_argument(
        "--baseline", metavar="MODEL", help="the model to compare with, such as the dense one"
    )
    _add_text_options(evaluate)

    convert = _add_command(commands, "convert", "save a pruned model packed, or dense with zeros")
    _add_output(convert)
    convert.add_argument("--to", choices=("packed", "dense"), default="packed", help="default: packed")
    for each in (prune, recover, convert):
        each.add_argument(
            "--quantize-x",
            action="store_true",
            help="make 8-bit layers round their inputs too, which is faster",
        )


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a whole model")
    group.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP}; a dense one is timed as 2:4")
    group.add_argument(
        "--random", action="store_true", help="use random weights; MODEL may be a config file alone"
    )
    _add_group_size(group)
    group.add_argument(
        "--measure",
        action="append",
        default=[],
        choices=MEASURES,
        help="may repeat; default: the first three",
    )
