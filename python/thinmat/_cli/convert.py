"""thinmat convert"""

import argparse
import dataclasses
from typing import Any

from thinmat._backend.runtime import FLOAT_DTYPES
from thinmat._cli import common
from thinmat._cli.saving import open_output, round_inputs_too, save
from thinmat._integrations.source import Source
from thinmat._models.densify import densify
from thinmat._models.report import summary
from thinmat._models.sparsify import pack_as
from thinmat._weights.formats import DTYPES, ROUNDINGS, check_group_size


def run(options: argparse.Namespace) -> int:
    source, dtype = Source(options.model), DTYPES.get(options.dtype)
    check_group_size(dtype, options.group_size)
    if dtype in ROUNDINGS and options.to == "dense":
        raise ValueError(f"--dtype {options.dtype} is only for packed weights")
    if options.quantize_x and options.to == "dense":
        raise ValueError("--quantize-x is only for packed weights")
    with open_output(options, source) as destination:
        model = source.load(dtype if dtype in FLOAT_DTYPES else None)
        report = pack_as(model, dtype, group_size=options.group_size)
        if options.to == "dense":
            densify(model)
            plain: dict[str, Any] = {"value_dtype": dtype or source.dtype, "fusion": None, "warning": None}
            layers = (dataclasses.replace(each, bytes=each.dense_bytes, **plain) for each in report.layers)
            report = dataclasses.replace(report, layers=tuple(layers))
        elif not any(layer.pattern for layer in report.layers):
            why = "".join(f" ({each.name}: {each.reason})" for each in report.layers[:1])
            raise ValueError(
                f"no layer of '{options.model}' can be packed{why}; `thinmat prune` makes a sparse model"
            )
        if options.quantize_x:
            round_inputs_too(model)
        save(model, source, destination, dtype)
    size = Source(str(destination.path)).file_bytes
    text = f"Saved {options.out}, {options.to}, in {size / 1e6:.1f} MB\n{summary(report)}"
    common.publish(options, text, {"out": options.out, "file_bytes": size, **dataclasses.asdict(report)})
    return 0
