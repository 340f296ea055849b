"""Keeping finished blocks on disk, so that interrupted pruning resumes, and memory holds only a few.

A model's weights are mapped from its files, and the system drops such pages when it needs room. So each
weight is in memory only while it changes, and is then mapped from a file again.
"""

import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from thinmat._backend.console import progress, tell
from thinmat._checkpoint.destination import flush_to_disk
from thinmat._compress.prune.journal import Block, Journal
from thinmat._compress.prune.outcome import Layers, Outcome, changing_parts
from thinmat._weights.packed import PackedWeight


class FolderJournal(Journal):
    """Only a run with the same `fingerprint` reuses a block. Of several processes, one has the folder."""

    def __init__(self, folder: Path | None, fingerprint: str) -> None:
        self.folder, self.fingerprint = folder, fingerprint
        self.recalled = 0

    def track(self, indices: range) -> Iterable[int]:
        return indices if self.folder is None else progress(indices, "pruning blocks")

    def begin(self, layers: Layers) -> None:
        for layer in layers.values():  # a mapped page that is written to stays in memory
            weight = layer.get_parameter("weight")
            weight.data = weight.data.clone()

    def _read(self, index: int) -> Block | None:
        if self.folder is None:
            return None
        try:
            file: Any = safe_open(self.folder / f"{index}.safetensors", "pt")
        except (OSError, SafetensorError):
            return None
        notes = file.metadata() or {}
        if notes.get("fingerprint") != self.fingerprint:
            return None
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        outcomes = {
            name: Outcome(reason, note, tensors.get(f"{name}.scale"))
            for name, (reason, note) in json.loads(notes["outcomes"]).items()
        }
        return tensors, outcomes

    def recall(self, index: int) -> Block | None:
        found = [self._read(index) if index == self.recalled else None]
        if dist.is_initialized():
            dist.broadcast_object_list(found, src=0)
        if found[0] is not None:
            self.recalled += 1
            if index == 0 and self.folder is not None:
                tell("resuming an interrupted run")
        return found[0]

    def record(self, index: int, layers: Layers, outcomes: Mapping[str, Outcome]) -> None:
        if self.folder is None:
            return
        weights = {
            f"{name}.{part}": each
            for name, layer in layers.items()
            for part, each in changing_parts(layer).items()
        }
        if index >= self.recalled:
            self._write(self.folder / f"{index}.safetensors", weights, outcomes)
        if written := self._read(index):
            for name, weight in weights.items():
                weight.data = written[0][name].to(weight.device)

    def _write(
        self, path: Path, weights: Mapping[str, torch.Tensor], outcomes: Mapping[str, Outcome]
    ) -> None:
        # Layers may share a bias, and a file's tensors may not.
        tensors = {
            name: each.detach().to("cpu", copy=each.dim() == 1).contiguous() for name, each in weights.items()
        }
        tensors |= {f"{name}.scale": each.scale for name, each in outcomes.items() if each.scale is not None}
        notes = json.dumps({name: (each.reason, each.note) for name, each in outcomes.items()})
        partial = path.with_name("partial")
        try:
            save_file(tensors, partial, {"fingerprint": self.fingerprint, "outcomes": notes})
        except SafetensorError as error:
            raise OSError(f"cannot write {partial}: {error}") from None
        flush_to_disk(partial)
        partial.replace(path)

    def put_away(self, weight: PackedWeight) -> PackedWeight:
        if self.folder is None or not weight.is_cpu:
            return weight
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:  # the mapping outlives its name
            file.write(weight._data.numpy().data)
            file.flush()
            data = torch.from_file(file.name, shared=False, size=weight.nbytes, dtype=torch.uint8)
        return PackedWeight(data, weight._descriptor)
