"""thinmat convert, and the packing and saving that `thinmat prune` shares."""

import argparse
import dataclasses
import glob
from collections import defaultdict
from typing import Any

import torch

from thinmat._backend.runtime import BYTE_DTYPES
from thinmat._checkpoint.destination import Destination
from thinmat._cli import common
from thinmat._cli.flags import DTYPES
from thinmat._integrations.transformers.quantizer import packed_layers
from thinmat._integrations.transformers.source import Source
from thinmat._integrations.transformers.writing import unpack_model, write_model
from thinmat._models.report import Report, totals
from thinmat._models.sparsify import describe_layer, sparsify
from thinmat._nn.sparse import frozen
from thinmat._ops.prune import PATTERN_CODES
from thinmat._weights.packed import pack


def pack_layers(model: Any, pruned: Report) -> Report:
    """Packs what was pruned to a pattern that has kernels, and brings the report's sizes up to date."""
    modules = dict(model.named_modules())
    linear = [each for each in pruned.layers if each.name in modules]
    if patterns := {each.pattern for each in linear} & set(PATTERN_CODES):
        skip = [glob.escape(each.name) for each in linear if each.reason]
        del modules
        sparsify(model, pattern=patterns.pop(), skip=skip)
    layers = {each.name: each for each in pruned.layers}
    for each in linear:
        now = describe_layer(each.name, model.get_submodule(each.name), each.pattern or "", each.reason)
        layers[each.name] = dataclasses.replace(now, warning=each.warning or now.warning)
    return Report(layers=tuple(layers.values()))


def save(model: Any, source: Source, destination: Destination) -> None:
    with destination.staging() as folder:
        write_model(model, folder)
        if source.tokenizer is not None:
            source.tokenizer.save_pretrained(folder)


def summary(report: Report) -> str:
    """The report's totals, and then each thing that it says about any layer, once."""
    remarks = defaultdict(list)
    for layer in report.layers:
        if layer.reason or layer.warning:
            remarks[f"dense: {layer.reason}" if layer.reason else layer.warning].append(layer.name)
    lines = [totals(report)]
    for remark, names in remarks.items():
        others = f" and {len(names) - 3} more" if len(names) > 3 else ""
        lines.append(f"  {', '.join(names[:3])}{others}: {remark}")
    return "\n".join(lines)


def pack_as(model: Any, dtype: torch.dtype | None) -> Report:
    """Packs each layer that has a pattern. A `dtype` also replaces the type of those that are 8-bit."""
    for layer in packed_layers(model).values():
        if dtype and layer.weight.value_dtype in BYTE_DTYPES and layer.weight.value_dtype != dtype:
            layer.weight = frozen(pack(layer.weight.unpack()))
    report = sparsify(model)
    return sparsify(model, dtype=dtype) if dtype in BYTE_DTYPES else report


def run(options: argparse.Namespace) -> int:
    source = Source(options.model)
    if DTYPES.get(options.dtype) in BYTE_DTYPES and options.to == "dense":
        raise ValueError(f"--dtype {options.dtype} is only for packed weights")
    with Destination(options.out, options.force, [source.folder, *source.files]) as destination:
        model = source.load(common.float_dtype(options.dtype, source))
        report = pack_as(model, DTYPES.get(options.dtype))
        if options.to == "dense":
            unpack_model(model)
            report = Report(
                layers=tuple(
                    dataclasses.replace(each, bytes=each.dense_bytes, value_dtype=model.dtype)
                    for each in report.layers
                )
            )
        elif not any(layer.pattern for layer in report.layers):
            raise ValueError(
                f"no layer of '{options.model}' is 2:4 or block-sparse; `thinmat prune` makes them so"
            )
        save(model, source, destination)
    size = Source(str(destination.path)).file_bytes
    text = f"Saved {options.out}, {options.to}, in {size / 1e6:.1f} MB\n{summary(report)}"
    common.publish(options, text, {"out": options.out, "file_bytes": size, **dataclasses.asdict(report)})
    return 0
