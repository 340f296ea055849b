"""Saving a command's model."""

import argparse
from pathlib import Path
from typing import Any

import torch

from thinmat._backend.console import tell
from thinmat._checkpoint.destination import Destination
from thinmat._integrations.source import Source
from thinmat._models.survey import packed_layers
from thinmat._nn.packed import frozen
from thinmat._weights.formats import EIGHT_BIT
from thinmat._weights.packed import from_parts

NEEDS_8_BITS = "--quantize-x needs 8-bit weights; add --dtype fp8 or --dtype int8"


def open_output(options: argparse.Namespace, source: Source, *inputs: str | Path | None) -> Destination:
    given = [source.root, *source.files, *(Path(each) for each in inputs if each and Path(each).exists())]
    destination = Destination(options.out, options.force, given, source.other_files)
    # An output inside the source's folder is no part of the source.
    source.other_files = [
        each
        for each in source.other_files
        if not (source.root.resolve() / each).is_relative_to(destination.path)
    ]
    return destination


def save(model: Any, source: Source, destination: Destination, dtype: torch.dtype | None = None) -> None:
    with destination.staging() as folder:
        source.save(model, folder, dtype)
    if destination.kept:
        tell(f"'{destination.name}' keeps its own {', '.join(map(str, destination.kept))}")


def round_inputs_too(model: Any) -> None:
    """For --quantize-x. The values and scales stay as they are."""
    layers = [each for each in packed_layers(model).values() if each.weight.value_dtype in EIGHT_BIT]
    if not layers:
        raise ValueError(NEEDS_8_BITS)
    for layer in layers:
        layer.weight = frozen(from_parts(layer.weight._parts()._replace(quantizes_x=True)))
