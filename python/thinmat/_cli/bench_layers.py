"""Runs the cases, and fills in the columns."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch

from thinmat._bench import attention, block, eight_bit, gather, linear, output, program, report, training
from thinmat._bench.case import Case, Contest
from thinmat._bench.timing import side_by_side
from thinmat._cli import torchao_flags
from thinmat._cli.flags import DTYPES, add_device, at_least, choose_device

# By the names that thinmat-bench gives its operations.
OPERATIONS: dict[str, Callable[[Case], Contest]] = {
    **linear.OPERATIONS,
    **training.OPERATIONS,
    **eight_bit.OPERATIONS,
    **gather.OPERATIONS,
    **attention.OPERATIONS,
    **block.OPERATIONS,
}

# These follow the columns of thinmat-bench.
OWN_COLUMNS = ["peer", "peer_us", "peer_speedup", "eager_us", "dense_eager_us", "torch_eager_us"]
LAYER_FLAGS = (
    "--suite",
    "--shape",
    "--kernel",
    "--no-peers",
    "--csv",
    "--report",
    *torchao_flags.LAYER_FLAGS,
)
EAGER_SHARE = 0.25  # of the time for each contender


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite", action="append", default=[], help="as for thinmat-bench, whose --help lists them"
    )
    parser.add_argument("--shape", action="append", default=[], metavar="OUTxINxTOKENS", help="one layer")
    parser.add_argument(
        "--dtype",
        type=torchao_flags.our_dtype,
        choices=DTYPES,
        help="default: fp16 on a GPU, fp32 on the CPU; 8 bits: a MODEL's weights, or both sides of a layer",
    )
    add_device(parser)
    parser.add_argument("--kernel", help="force a kernel")
    parser.add_argument("--threads", type=int, help="CPU threads; default: PyTorch's")
    parser.add_argument(
        "--time-ms",
        type=at_least(1),
        help="time for each contender; a suite's default: 300 on a GPU, 2000 on the CPU",
    )
    parser.add_argument(
        "--no-peers", action="store_true", help="compare only with dense, which starts faster"
    )
    parser.add_argument("--csv", metavar="FILE", help="also write the results there; - is standard output")
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help="likewise")
    parser.add_argument(
        "--report",
        metavar="FOLDER",
        help="run the main suites, or those named, and write rows, a summary and plots; it resumes",
    )
    torchao_flags.add_arguments(parser)


def refuse_layer_flags(options: argparse.Namespace) -> None:
    for flag in LAYER_FLAGS:
        if getattr(options, flag.lstrip("-").replace("-", "_")):
            raise ValueError(f"{flag} is for suites and shapes, and does not go with a MODEL")


def _measure(
    contest: Contest, device: torch.device, milliseconds: float, limits: dict[str, Any]
) -> output.Row:
    rivals = {"sparse": contest.sparse} | ({"dense": contest.dense} if contest.dense else {})
    fp8 = {"dense fp8": contest.dense_fp8} if contest.dense_fp8 else {}
    times = side_by_side(rivals | contest.peers | fp8, device, milliseconds)
    eager = times
    if device.type == "cuda" or contest.torch_sparse:
        rivals |= {"torch": contest.torch_sparse} if contest.torch_sparse else {}
        eager = side_by_side(rivals, device, EAGER_SHARE * milliseconds, eager=True)
    sparse, dense = times["sparse"], times.get("dense")
    peer = min(contest.peers, key=lambda name: times[name].us, default=None)
    limit_us = max(
        contest.bytes / limits["bytes_per_us"], contest.multiply_adds / limits["multiply_adds_per_us"]
    )
    return {
        "kernel": contest.kernel,
        "error": contest.error,
        "sparse_us": sparse.us,
        "sparse_spread": sparse.spread,
        "dense_us": dense.us if dense else None,
        "dense_spread": dense.spread if dense else None,
        "speedup": dense.us / sparse.us if dense else None,
        "limit_share": limit_us / sparse.us,
        "dense_fp8_us": times["dense fp8"].us if fp8 else None,
        "peer": peer,
        "peer_us": times[peer].us if peer else None,
        "peer_speedup": times[peer].us / sparse.us if peer else None,
        "eager_us": eager["sparse"].us,
        "dense_eager_us": eager["dense"].us if dense else None,
        "torch_eager_us": eager["torch"].us if "torch" in eager else None,
    }


def _select(options: argparse.Namespace) -> tuple[torch.device, dict[str, Any]]:
    name = options.device or ("cuda" if torch.cuda.is_available() and options.dtype != "fp32" else "cpu")
    is_whole_report = options.report is not None and not options.suite and not options.shape
    suites = report.SUITES["cpu" if name == "cpu" else "cuda"] if is_whole_report else options.suite
    flags = [f"--suite={suite}" for suite in suites] + [f"--shape={shape}" for shape in options.shape]
    flags += [
        f"--device={name}",
        f"--threads={torch.get_num_threads() if options.threads is None else options.threads}",
    ]
    flags += [
        f"--{flag}={value}"
        for flag, value in (("dtype", options.dtype), ("time-ms", options.time_ms))
        if value is not None
    ]
    listing = program.listing(flags)
    torch.set_num_threads(listing["threads"])
    return choose_device(name), listing


def _introduce(header: output.Row, device: torch.device) -> str:
    peer_version = torch.backends.cusparselt.version() if device.type == "cuda" else None
    peer = f", with cuSPARSELt {peer_version} as a peer" if peer_version else ""
    return (
        f"thinmat {header['thinmat']}, {header['dtype']}\n"
        f"device: {header['device']}, {header['threads']} threads\n"
        f"dense:  {header['dense']}{peer}\n"
        "the last three times are wall clock: thinmat, dense, and PyTorch's own sparse layer\n\n"
        f"{output.heading()}"
    )


def _run_case(
    each: output.Row, options: argparse.Namespace, device: torch.device, header: output.Row
) -> output.Row:
    torch.manual_seed(1)
    case = Case(
        each["out"],
        each["in"],
        each["tokens"],
        each["density"],
        DTYPES[header["dtype"]],
        device,
        header["cache_bytes"],
        options.kernel,
        not options.no_peers,
    )
    milliseconds = options.time_ms or (300 if device.type == "cuda" else 2000)
    measured = _measure(OPERATIONS[each["operation"]](case), device, milliseconds, header)
    return {**each, "dtype": header["dtype"], "device": header["device"], **measured}


def run(options: argparse.Namespace) -> int:
    torchao_flags.translate(options)
    if options.csv is not None and options.csv == options.json:
        raise ValueError("--csv and --json name the same file")
    if options.report is not None and (options.kernel or options.no_peers):
        raise ValueError(
            "a report shows the automatic choice beside its peers; leave out --kernel and --no-peers"
        )
    output.write(options.csv, None)
    output.write(options.json, None)
    device, header = _select(options)
    cases, columns = header.pop("cases"), header.pop("columns") + OWN_COLUMNS
    header["dense"] = f"PyTorch {torch.__version__}"
    folder = None if options.report is None else report.ReportFolder(options.report, header, columns)
    cases = [each for each in torchao_flags.with_pattern(cases, options) if not (folder and folder.has(each))]
    table = sys.stderr if "-" in (options.csv, options.json) else sys.stdout
    print(_introduce(header, device), file=table)

    rows: list[output.Row] = []
    try:
        for each in cases:
            if sys.stderr.isatty():
                print(f"[{len(rows) + 1}/{len(cases)}]", end="\r", file=sys.stderr, flush=True)
            rows.append(_run_case(each, options, device, header))
            print(output.line(rows[-1]), file=table, flush=True)
            if folder:
                folder.add(rows[-1])
    finally:  # what was measured before a failure is kept
        if rows:
            print(f"\n{output.summaries(rows)}", file=table)
            output.write(options.csv, output.as_csv(columns, rows))
            output.write(options.json, output.as_json(header, columns, rows))
        if folder and folder.rows:
            folder.summarise()
            print(f"The summary is in {folder.path / 'summary.md'}", file=table)
    return 0 if all(map(output.is_right, rows)) else 1
