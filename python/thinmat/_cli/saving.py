"""The folder that a command saves its model in."""

import argparse
from pathlib import Path
from typing import Any

import torch

from thinmat._backend.console import tell
from thinmat._checkpoint.destination import Destination
from thinmat._integrations.source import Source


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
