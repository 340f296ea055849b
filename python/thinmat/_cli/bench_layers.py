"""thinmat bench, for suites and shapes"""

import argparse
import sys
from typing import Any

import torch

from thinmat._bench import output, program, report, whole_model
from thinmat._bench.layers import OWN_COLUMNS, run_case
from thinmat._cli import torchao_flags
from thinmat._cli.flags import add_device, at_least, choose_device
from thinmat._weights.formats import DTYPES

LAYER_FLAGS = (
    "--suite",
    "--shape",
    "--kernel",
    "--no-peers",
    "--csv",
    "--report",
    *torchao_flags.LAYER_FLAGS,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        action="append",
        default=[],
        help=f"one that thinmat-bench --help lists, or {whole_model.SUITE}",
    )
    parser.add_argument("--shape", action="append", default=[], metavar="OUTxINxTOKENS", help="one layer")
    parser.add_argument(
        "--dtype",
        type=torchao_flags.our_dtype,
        choices=DTYPES,
        help="default: fp16 on a GPU, fp32 on the CPU; 8 bits: a MODEL's weights, or both sides of a layer",
    )
    parser.add_argument(
        "--quantize-x", action="store_true", help="with a MODEL in 8 bits: round x to them too"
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


def _select(options: argparse.Namespace) -> tuple[torch.device, dict[str, Any]]:
    if options.quantize_x:
        raise ValueError(
            "--quantize-x is for a MODEL; a suite or a shape takes a suffix, such as -fp8-dynamic"
        )
    if options.group_size:
        raise ValueError("--group-size is for a MODEL; an int4 suite or shape has groups of 128")
    name = options.device or ("cuda" if torch.cuda.is_available() and options.dtype != "fp32" else "cpu")
    suites = [suite for names in options.suite for suite in names.split(",")]
    if options.report is not None and not suites and not options.shape:
        suites = report.SUITES["cpu" if name == "cpu" else "cuda"]
    layers = [f"--suite={suite}" for suite in suites if suite != whole_model.SUITE]
    layers += [f"--shape={shape}" for shape in options.shape]
    flags = [
        f"--device={name}",
        f"--threads={torch.get_num_threads() if options.threads is None else options.threads}",
    ]
    flags += [
        f"--{flag}={value}"
        for flag, value in (("dtype", options.dtype), ("time-ms", options.time_ms))
        if value is not None
    ]
    listing = program.listing(layers + flags)
    if whole_model.SUITE in suites:  # with no layers named, the listing has the default ones
        listing["cases"] = (listing["cases"] if layers else []) + whole_model.CASES
    torch.set_num_threads(listing["threads"])
    return choose_device(name), listing


def _introduce(header: output.Row, device: torch.device) -> str:
    peer_version = torch.backends.cusparselt.version() if device.type == "cuda" else None
    peer = f", with cuSPARSELt {peer_version} as a peer" if peer_version else ""
    return (
        f"thinmat {header['thinmat']}, {header['dtype']}\n"
        f"device: {header['device']}, {header['threads']} thread{'s' * (header['threads'] > 1)}\n"
        f"dense:  {header['dense']}{peer}\n"
        "the last three times are wall clock: thinmat, dense, and PyTorch's own sparse layer\n\n"
        f"{output.heading()}"
    )


def _measure(
    case: output.Row, header: output.Row, device: torch.device, options: argparse.Namespace
) -> output.Row:
    if case["suite"] != whole_model.SUITE:
        is_alone = options.no_peers or (options.report is not None and case["suite"] in report.WITHOUT_PEERS)
        return run_case(case, header, device, options.kernel, not is_alone, options.time_ms)
    case = case | {key: header[key] for key in ("dtype", "device")}
    return case | whole_model.run_case(case, device)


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
    out = sys.stderr if "-" in (options.csv, options.json) else sys.stdout
    print(_introduce(header, device), file=out)

    rows: list[output.Row] = []
    try:
        for each in cases:  # each line is the progress: a bar's thread would disturb the timing
            rows.append(dict.fromkeys(columns) | _measure(each, header, device, options))
            print(output.line(rows[-1]), file=out, flush=True)
            if folder:
                folder.add(rows[-1])
    finally:  # what was measured before a failure is kept
        if rows:
            print(f"\n{output.summaries(rows)}", file=out)
            output.write(options.csv, output.as_csv(columns, rows))
            output.write(options.json, output.as_json(header, columns, rows))
        if folder and folder.rows:
            folder.summarise()
            print(f"The summary is in {folder.path / 'summary.md'}", file=out)
    return 0 if all(map(output.is_right, rows)) else 1
