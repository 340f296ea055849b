"""The comparison with the dense model that the commands end with."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from thinmat._backend.console import tell
from thinmat._backend.devices import describe_device, fit_on
from thinmat._bench.speed import measure_speed, speed_row
from thinmat._compress.batches import Batch, batches_for, device_of
from thinmat._compress.comparison import Comparison, as_table, comparison_of
from thinmat._compress.data import what_it_takes
from thinmat._compress.examples import example_batch
from thinmat._compress.quality import as_one, score
from thinmat._compress.rounding import DENSE_FORMATS
from thinmat._compress.sampling import context_of, sample_text, writes_text
from thinmat._compress.text import calibration_batches
from thinmat._integrations.source import Source
from thinmat._models.densify import densify
from thinmat._models.report import LayerReport, Report
from thinmat._weights.formats import name_of

OWN_WINDOW, OWN_WINDOWS = 512, {"cuda": 128, "cpu": 8}
OWN_SEED = 500  # calibration and recovery write theirs from other seeds
FROM_PYTHON = "thinmat.compare(model, baseline, batches) takes real ones"


class Verdict(NamedTuple):
    comparison: Comparison
    results: dict[str, Any]  # for JSON
    note: str  # on what the quality was measured
    batches: Sequence[Batch]


def in_type(report: Report, ran: torch.dtype, saved: torch.dtype) -> Report:
    """The report of a model that ran in one type, with its sizes in the type that it is saved in."""

    def convert(each: LayerReport) -> LayerReport:
        dense_bytes = each.dense_bytes * saved.itemsize // ran.itemsize
        if each.value_dtype != ran:
            return dataclasses.replace(each, dense_bytes=dense_bytes)
        mask = each.dense_bytes // ran.itemsize // 8 if each.pattern == "2:4" else 0
        size = mask + (each.bytes - mask) * saved.itemsize // ran.itemsize
        return dataclasses.replace(each, dense_bytes=dense_bytes, bytes=size, value_dtype=saved)

    layers, others = (tuple(map(convert, each)) for each in (report.layers, report.others))
    return dataclasses.replace(report, layers=layers, others=others)


def describe_data(quality: dict[str, Any]) -> str:
    if "pictures" in quality:
        return f"{quality['pictures']:,} picture{'s' * (quality['pictures'] > 1)}"
    return f"{quality['tokens']:,} tokens in windows of {quality['window']}"


def _stand_in(source: Source, dense: Any, device: torch.device) -> tuple[list[Batch], str]:
    """Data to compare on, where the user gave none, and what it is."""
    if device_of(dense).type != device.type:  # it is too large for the GPU, and would take hours here
        return [], "none"
    if writes_text(dense):
        tell("the dense model is writing text to compare on")
        count, window = OWN_WINDOWS[device.type], context_of(dense, OWN_WINDOW)
        windows = sample_text(dense, count, window, tokenizer=source.tokenizer, seed=OWN_SEED)
        return list(calibration_batches(windows, device)), "own text"
    return ([batch], "random") if (batch := example_batch(dense)) else ([], "none")


def judge(
    source: Source, dense: Any, out: Source, sparse: Any, held_out: Sequence[Batch], device: torch.device
) -> Verdict:
    if fit_on(device, [dense]):
        dense.to(device)
    batches, data = (held_out, "held out") if held_out else _stand_in(source, dense, device)
    dtype = out.working_dtype(device)
    batches = [each if torch.is_tensor(each) else _in_type(each, dtype) for each in batches]
    batches = batches and batches_for(dense, batches)
    if not fit_on(device, [dense, sparse]):
        dense.cpu()
    scores = score(sparse, dense, batches, device, list(DENSE_FORMATS)) if batches else {}
    sizes = {"model": out.file_bytes, "baseline": source.file_bytes}
    # The files of a baseline that is packed say nothing of its size when dense.
    scores = {name: each for name, each in scores.items() if name in sizes or source.kind == "dense"}
    comparison = comparison_of(scores, dense, sizes, source.dtype.itemsize)
    results: dict[str, Any] = {"data": data}
    if not batches:
        return Verdict(comparison, results, "Quality was not measured, for lack of data.", batches)
    results["quality"] = quality = as_one(scores, batches)
    results["rounded"] = {
        name: dataclasses.asdict(getattr(comparison, name)) for name in DENSE_FORMATS if name in scores
    }
    if data == "random":
        hint = f"give {what_it_takes(source)} to judge it" if source.reads else FROM_PYTHON
        note = f"Quality is on random inputs, which show only gross damage; {hint}."
    else:
        whose = " that the dense model wrote" if data == "own text" else ""
        note = f"Quality is on held-out data{whose}: {describe_data(quality)}."
    return Verdict(comparison, results, note, batches)


def _in_type(batch: Any, dtype: torch.dtype) -> dict[str, Any]:
    return {
        key: each.to(dtype) if torch.is_tensor(each) and each.is_floating_point() else each
        for key, each in batch.items()
    }


def _times(dense: Any, sparse: Any, batches: Sequence[Batch]) -> dict[str, Any]:
    tell("timing both models")
    if not writes_text(dense):
        return {"forward": measure_speed("forward", dense, sparse, batches[0])} if batches else {}
    times = {"prefill": measure_speed("prefill", dense, sparse)}
    try:
        times["decode"] = measure_speed("decode", dense, sparse)
    except Exception as error:  # of many kinds, where a model keeps a state of its own
        tell(f"decoding is not timed, as this model takes no static cache: {repr(error)[:200]}")
    return times


def compare_saved(
    source: Source, out: Source, held_out: Sequence[Batch], device: torch.device
) -> tuple[str, dict[str, Any]]:
    """The saved model is read back, so that what is measured is what the user has."""
    dtype = out.working_dtype(device)
    dense, sparse = source.load(dtype), out.load(dtype)
    densify(dense)
    verdict = judge(source, dense, out, sparse, held_out, device)
    results = {"device": describe_device(device), "compute_dtype": name_of(dtype), **verdict.results}
    fits = fit_on(device, [dense, sparse])
    times = _times(dense.to(device), sparse.to(device), verdict.batches) if fits else {}
    rows = [speed_row(what, each) for what, each in times.items()]
    if times:
        where = f"Both models ran in {results['compute_dtype']} on {results['device']}."
    elif fits:
        where = f"Speed was not measured: this model's arguments cannot be guessed; {FROM_PYTHON}."
    else:
        where = "Speed was not measured: the two models do not fit on the GPU together."
    shown = as_table(verdict.comparison, ("dense", "sparse"), "size on disk", rows)
    return f"{shown}\n\n{verdict.note}\n{where}", results | times
