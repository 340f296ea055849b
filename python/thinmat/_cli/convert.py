"""thinmat convert, and the packing and saving that `thinmat prune` shares."""

import argparse
import dataclasses
from typing import Any

from thinmat._checkpoint.destination import Destination
from thinmat._cli import common
from thinmat._integrations.transformers.source import Source
from thinmat._integrations.transformers.writing import unpack_model, write_model
from thinmat._models.report import Report, summary
from thinmat._models.sparsify import pack_as
from thinmat._weights.formats import DTYPES, ROUNDINGS


def save(model: Any, source: Source, destination: Destination) -> None:
    with destination.staging() as folder:
        write_model(model, folder)
        if source.tokenizer is not None:
            source.tokenizer.save_pretrained(folder)


def run(options: argparse.Namespace) -> int:
    source = Source(options.model)
    if DTYPES.get(options.dtype) in ROUNDINGS and options.to == "dense":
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
