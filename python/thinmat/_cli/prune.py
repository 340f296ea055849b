"""thinmat prune"""

import argparse
import contextlib
import dataclasses
import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from thinmat._backend import _native
from thinmat._backend.console import table, tell
from thinmat._backend.devices import describe_device, fit_on, working_dtype
from thinmat._bench.speed import measure_speed, speed_row
from thinmat._checkpoint.destination import Destination
from thinmat._checkpoint.journal import FolderJournal
from thinmat._cli import common
from thinmat._cli.convert import save
from thinmat._cli.flags import choose_device
from thinmat._compress.prune.model import Pruning
from thinmat._compress.prune.pattern import parse_pattern
from thinmat._compress.prune.solver import Recipe
from thinmat._compress.quality import measure_quality, quality_rows
from thinmat._compress.text import Sizes, calibration_batches, choose_sizes, read_windows, spread
from thinmat._integrations.transformers.source import Source
from thinmat._integrations.transformers.writing import unpack_model
from thinmat._models.report import Report, expert_weights, summary
from thinmat._models.sparsify import pack_layers
from thinmat._weights.formats import DTYPES, name_of


def _read_texts(
    options: argparse.Namespace, source: Source, recipe: Recipe, sizes: Sizes
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The calibration windows and the held-out ones, which never overlap."""
    calibration = held_out = None
    samples = 0 if recipe.method == "magnitude" else sizes.samples
    if samples and options.calibration is None:
        raise ValueError(
            f"method {recipe.method} needs --calibration TEXT; only --method magnitude does without"
        )
    has_own_text = options.eval not in (None, options.calibration)
    if has_own_text and not options.no_compare:
        flags = "--eval-tokens"
        held_out = read_windows(
            source, options.eval, options.field, sizes.window, sizes.held_out, flags, "test"
        )
        held_out = held_out[: sizes.held_out]
    reserved = 0 if has_own_text or options.no_compare else sizes.held_out
    if options.calibration is not None and samples + reserved:
        flags = "--samples, --window or --eval-tokens" if reserved else "--samples or --window"
        windows = read_windows(
            source, options.calibration, options.field, sizes.window, samples + reserved, flags
        )
        calibration = spread(windows[: len(windows) - reserved], samples) if samples else None
        held_out = windows[-reserved:] if reserved else held_out
    return calibration, held_out


def _fingerprint(options: argparse.Namespace, source: Source, *settings: object) -> str:
    files = [*source.files, source.folder / "config.json"]
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    everything = (_native.version, stamps, options.skip, options.keep_dense, settings)
    return hashlib.sha256(repr(everything).encode()).hexdigest()


@contextlib.contextmanager
def _processes(options: argparse.Namespace) -> Iterator[tuple[torch.device, int, int]]:
    """This process's device and rank, and the number of processes, which is more than one under torchrun."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield choose_device(options.device), 0, 1
        return
    has_gpu = options.device in (None, "cuda") and torch.cuda.is_available()
    device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else options.device)
    dist.init_process_group("nccl" if has_gpu else "gloo")
    try:
        yield device, dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def _compare(
    source: Source, out: Source, held_out: torch.Tensor | None, device: torch.device
) -> dict[str, Any]:
    """The saved model is read back, so that what is measured is what the user has."""
    dtype = working_dtype(out.dtype, device)
    dense, sparse = source.load(dtype), out.load(dtype)
    unpack_model(dense)
    results: dict[str, Any] = {"device": describe_device(device), "compute_dtype": name_of(dtype)}
    if held_out is not None:
        results["quality"] = measure_quality(sparse, dense, held_out, device)
    if fit_on(device, [dense, sparse]):
        tell("timing both models")
        results |= {
            what: measure_speed(what, dense.to(device), sparse.to(device)) for what in ("prefill", "decode")
        }
    return results


def _as_text(results: dict[str, Any], report: Report) -> str:
    before, after = results["dense_file_bytes"], results["file_bytes"]
    rows: list[list[object]] = [["", "dense", "sparse", None]]
    rows += quality_rows(results["quality"]) if "quality" in results else []
    rows.append(["size on disk", f"{before / 1e6:.1f} MB", f"{after / 1e6:.1f} MB", f"{after / before:.2f}x"])
    rows += [speed_row(what, results[what]) for what in ("prefill", "decode") if what in results]
    lines = [f"Saved {results['out']}: {results['pattern']} by {results['method']}", summary(report), ""]
    lines += [table(rows, (0, 3)), ""]
    if quality := results.get("quality"):
        lines.append(
            f"Quality is on {quality['tokens']:,} held-out tokens, in windows of {quality['window']}."
        )
    elif "device" in results:
        lines.append("Quality was not measured: give --eval TEXT.")
    if "decode" in results:
        lines.append(f"Both models ran in {results['compute_dtype']} on {results['device']}.")
    elif "device" in results:
        lines.append("Speed was not measured: the two models do not fit on the GPU together.")
    return "\n".join(lines).rstrip()


def _announce(pruning: Pruning) -> None:
    if experts := expert_weights(pruning.model):
        share = sum(each.bytes for each in experts) / sum(each.nbytes for each in pruning.model.parameters())
        tell(
            f"{share:.0%} of this model is in stacked expert weights, which stay dense, "
            f"such as {experts[0].name}"
        )
    if not any(pruning.layers_by_block):
        reasons = Counter(each.reason for each in pruning.outcomes.values()).most_common(1)
        raise ValueError(f"there is no layer to prune{f': {reasons[0][0]}' if reasons else ''}")
    if not pruning.recipe.pattern.has_kernel:
        tell(
            f"no kernel takes {pruning.recipe.pattern.name}: the model is saved dense, and will not be faster"
        )


def run(options: argparse.Namespace) -> int:
    pattern = parse_pattern(options.pattern, options.sparsity)
    method = options.method or ("magnitude" if pattern.is_blocks else "refit")
    recipe = Recipe(pattern, method, DTYPES.get(options.dtype))
    source = Source(options.model)
    with contextlib.ExitStack() as stack:
        device, rank, processes = stack.enter_context(_processes(options))
        inputs = [
            source.folder,
            *source.files,
            *(Path(each) for each in (options.calibration, options.eval) if each),
        ]
        destination = None if rank else stack.enter_context(Destination(options.out, options.force, inputs))
        sizes = choose_sizes(source, device, options.window, options.samples, options.eval_tokens)
        if sizes.samples < processes:
            raise ValueError(f"--samples is {sizes.samples}, and each of the {processes} processes needs one")
        calibration, held_out = _read_texts(options, source, recipe, sizes)

        saved_dtype = common.float_dtype(options.dtype, source)
        dtype = working_dtype(saved_dtype, device)
        if device.type == "cuda":  # an fp32 model has been rounded to run there, so it is saved as it ran
            saved_dtype = saved_dtype if options.dtype == "fp32" else dtype
        recipe = dataclasses.replace(recipe, dtype=recipe.dtype or saved_dtype)
        model = source.load(dtype)
        unpack_model(model)
        pruning = Pruning(model, recipe, options.skip, options.keep_dense)
        if destination:
            _announce(pruning)
        tokens = None if calibration is None else calibration.tolist()
        fingerprint = _fingerprint(options, source, recipe, dtype, tokens)
        journal = FolderJournal(destination.scratch if destination else None, fingerprint)
        batches = [] if calibration is None else calibration_batches(calibration[rank::processes], device)
        report = pruning.run(batches, device, dist.group.WORLD if processes > 1 else None, journal)
        if destination is None:
            return 0
        report = pack_layers(model.to(saved_dtype), report)
        save(model, source, destination)
        del model, pruning

    out = Source(str(destination.path))
    results: dict[str, Any] = {
        "out": options.out,
        "pattern": pattern.name,
        "method": method,
        "dtype": name_of(recipe.dtype or saved_dtype),
        "calibration": None if calibration is None else {"windows": len(calibration), "window": sizes.window},
        "dense_file_bytes": source.file_bytes,
        "file_bytes": out.file_bytes,
    }
    if not options.no_compare:
        tell(f"saved {options.out}; comparing it with the dense model")
        results |= _compare(source, out, held_out, device)
    common.publish(options, _as_text(results, report), results | dataclasses.asdict(report))
    return 0
