"""thinmat prune"""

import argparse
import contextlib
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from thinmat._backend import _native
from thinmat._backend.console import tell
from thinmat._checkpoint.journal import FolderJournal
from thinmat._cli import common, distillation
from thinmat._cli.report import compare_saved, in_type
from thinmat._cli.saving import NEEDS_8_BITS, open_output, round_inputs_too, save
from thinmat._compress.batches import Batch
from thinmat._compress.data import read_data, what_it_takes
from thinmat._compress.prune.defaults import best_method, own_text
from thinmat._compress.prune.model import Pruning
from thinmat._compress.prune.pattern import parse_pattern
from thinmat._compress.prune.solver import Recipe
from thinmat._compress.text import Sizes, choose_sizes
from thinmat._integrations.source import Source
from thinmat._models.densify import densify
from thinmat._models.report import foreign_experts, summary
from thinmat._models.sparsify import pack_layers
from thinmat._weights.formats import DTYPES, EIGHT_BIT, name_of


def _recipe(options: argparse.Namespace, source: Source) -> tuple[Recipe, str | None]:
    """Also what the user should know, if the model lacks the data for a good method."""
    pattern = parse_pattern(options.pattern, options.sparsity)
    has_data = options.calibration is not None or source.is_causal
    method = options.method or best_method(pattern, has_data)
    remedy = (
        f"give --calibration {what_it_takes(source)}"
        if source.reads
        else "calibrate this model from Python, with thinmat.prune_model(model, calibration=batches)"
    )
    if method != "magnitude" and not has_data:
        raise ValueError(f"method {method} needs data: {remedy}")
    lacks_data = options.method is None and method != best_method(pattern, True)
    advice = (
        f"With no data, pruning is by magnitude, which costs much quality: {remedy}." if lacks_data else None
    )
    # Magnitude changes no weight that it keeps, so each can stay in its own type.
    dtype = DTYPES.get(options.dtype, None if method == "magnitude" else source.dtype)
    recipe = Recipe(pattern, method, dtype, options.group_size)
    # Recovery makes a new model anyway. Without it, the dense model's adapters should still fit.
    permutes = bool(options.recover and recipe.can_permute) if options.permute is None else options.permute
    return dataclasses.replace(recipe, permutes=permutes), advice


def _digest(batches: Sequence[Batch]) -> str:
    digest = hashlib.sha256()
    for batch in batches:
        for each in filter(torch.is_tensor, batch.values() if isinstance(batch, Mapping) else [batch]):
            digest.update(each.flatten().view(torch.uint8).numpy().tobytes() + repr(each.shape).encode())
    return digest.hexdigest()


def _fingerprint(options: argparse.Namespace, source: Source, *settings: object) -> str:
    files = [*source.files, source.folder / "config.json"]
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    everything = (_native.version, stamps, options.skip, options.include, options.keep_dense, settings)
    return hashlib.sha256(repr(everything).encode()).hexdigest()


def _announce(pruning: Pruning, advice: str | None) -> None:
    if experts := foreign_experts(pruning.model):
        share = sum(each.bytes for each in experts) / sum(each.nbytes for each in pruning.model.parameters())
        tell(
            f"{share:.0%} of this model is in stacked expert weights, which stay dense, "
            f"such as {experts[0].name}: {experts[0].reason}"
        )
    if not any(pruning.layers_by_block):
        reasons = Counter(each.reason for each in pruning.outcomes.values()).most_common(1)
        raise ValueError(f"there is no layer to prune{f': {reasons[0][0]}' if reasons else ''}")
    if not pruning.recipe.pattern.has_kernel:
        tell(
            f"no kernel takes {pruning.recipe.pattern.name}: the model is saved dense, and will not be faster"
        )
    if advice:
        tell(advice)


def _describe(
    batches: Sequence[Batch], options: argparse.Namespace, sizes: Sizes, processes: int
) -> dict[str, Any]:
    if isinstance(first := batches[0], Mapping) and "pixel_values" in first:
        return {"pictures": len(batches)}
    window = (first["input_ids"] if isinstance(first, Mapping) else first).shape[1]
    if options.calibration is None:
        return {
            "windows": options.samples or processes * sum(map(len, batches)),
            "window": window,
            "own_text": True,
        }
    return {"windows": sizes.samples, "window": window, "own_text": False}


def run(options: argparse.Namespace) -> int:
    source = Source(options.model)
    recipe, advice = _recipe(options, source)
    if options.quantize_x and DTYPES.get(options.dtype) not in EIGHT_BIT:
        raise ValueError(NEEDS_8_BITS)
    if options.recover:
        distillation.check(options, source, options.calibration)
    elif options.plot:
        raise ValueError("--plot draws the loss of --recover, which was not given")
    results: dict[str, Any] = {
        "out": options.out,
        "pattern": recipe.pattern.name,
        "dtype": name_of(recipe.dtype or source.dtype),
    }
    if options.recover and recipe.rounding:  # recovery does the rounding
        unrounded = None if recipe.method == "magnitude" else source.dtype
        recipe = dataclasses.replace(recipe, dtype=unrounded, group_size=None)
    with contextlib.ExitStack() as stack:
        device, rank, processes = stack.enter_context(common.processes(options))
        output = open_output(options, source, options.calibration, options.eval)
        destination = None if rank else stack.enter_context(output)
        sizes = choose_sizes(source, device, options.window, options.samples, options.eval_tokens)
        if sizes.samples < processes:
            raise ValueError(f"--samples is {sizes.samples}, and each of the {processes} processes needs one")
        sizes = sizes._replace(
            samples=0 if recipe.method == "magnitude" else sizes.samples,
            held_out=0 if options.no_compare else sizes.held_out,
        )
        # Pruning runs dense layers, so a GPU keeps an fp32 model's precision too.
        dtype = torch.float32 if device.type == "cpu" and sizes.samples else source.dtype
        share = slice(rank, None, processes)
        batches, held_out = read_data(
            source, options.calibration, options.field, sizes, device, options.eval, dtype, share
        )

        model = source.load(dtype if sizes.samples or options.recover else None)
        densify(model)
        pruning = Pruning(model, recipe, options.skip, options.keep_dense, options.include)
        if destination:
            _announce(pruning, advice)
        # Text that the model writes can differ by rounding between runs, so it is known by its sizes.
        is_brief = bool(options.recover) and not (options.samples or options.window)
        fingerprint = _fingerprint(options, source, recipe, dtype, sizes[:2], is_brief, _digest(batches))
        group = dist.group.WORLD if processes > 1 else None
        if sizes.samples and options.calibration is None:
            if destination:
                tell("the model is writing its own calibration text")
            own = {"samples": options.samples, "window": options.window, "tokenizer": source.tokenizer}
            batches = list(own_text(model, device, group, **own, is_brief=is_brief))
        journal = FolderJournal(destination.scratch if destination else None, fingerprint)
        report = pack_layers(model, pruning.run(batches, device, group, journal, packs=True))
        del pruning
        if options.recover:
            results["recovery"] = distillation.distil(
                model, source, options, device, destination, text=options.calibration, seconds=options.recover
            )
            report = pack_layers(model, report)
        if destination is None:
            return 0
        if options.quantize_x:
            round_inputs_too(model)
        save(model, source, destination, DTYPES.get(options.dtype))
        del model

    out = Source(str(destination.path))
    report = in_type(report, dtype, common.float_dtype(options.dtype, source))
    lines = [f"Saved {options.out}: {recipe.pattern.name} by {recipe.method}"]
    lines.append(summary(dataclasses.replace(report, method=None)))
    lines += [results["recovery"]["summary"]] if options.recover else []
    results |= dataclasses.asdict(report) | {
        "method": recipe.method,
        "calibration": _describe(batches, options, sizes, processes) if batches else None,
        "dense_file_bytes": source.file_bytes,
        "file_bytes": out.file_bytes,
    }
    if options.no_compare:
        lines.append(
            f"It takes {out.file_bytes / 1e6:.1f} MB, and the original {source.file_bytes / 1e6:.1f} MB."
        )
    else:
        tell(f"saved {options.out}; comparing it with the dense model")
        text, measured = compare_saved(source, out, held_out, device)
        lines, results = [*lines, "", text], results | measured
    common.publish(options, "\n".join([*lines, *filter(None, [advice])]), results)
    return 0
