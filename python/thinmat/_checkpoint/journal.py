"""Keeping finished blocks on disk, so that interrupted pruning resumes."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from thinmat._backend.console import progress, tell
from thinmat._checkpoint.destination import flush_to_disk
from thinmat._compress.prune.calibration import Layers, Outcome, weight_of
from thinmat._compress.prune.model import Journal

Block = tuple[dict[str, torch.Tensor], dict[str, Outcome]]


class FolderJournal(Journal):
    """Only a run with the same `fingerprint` reuses a block. Of several processes, one has the folder."""

    def __init__(self, folder: Path | None, fingerprint: str) -> None:
        self.folder, self.fingerprint = folder, fingerprint
        self.recalled = 0

    def track(self, indices: range) -> Iterable[int]:
        return indices if self.folder is None else progress(indices, "pruning blocks")

    def _read(self, index: int) -> Block | None:
        if self.folder is None or index != self.recalled:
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
        found = [self._read(index)]
        if dist.is_initialized():
            dist.broadcast_object_list(found, src=0)
        if found[0] is not None:
            self.recalled += 1
            if index == 0 and self.folder is not None:
                tell("resuming an interrupted run")
        return found[0]

    def record(self, index: int, layers: Layers, outcomes: Mapping[str, Outcome]) -> None:
        if self.folder is not None and index >= self.recalled:
            tensors = {name: weight_of(layer).detach().cpu().contiguous() for name, layer in layers.items()}
            tensors |= {
                f"{name}.scale": each.scale for name, each in outcomes.items() if each.scale is not None
            }
            notes = json.dumps({name: (each.reason, each.note) for name, each in outcomes.items()})
            partial = self.folder / "partial"
            try:
                save_file(tensors, partial, {"fingerprint": self.fingerprint, "outcomes": notes})
            except SafetensorError as error:
                raise OSError(f"cannot write {partial}: {error}") from None
            flush_to_disk(partial)
            partial.replace(self.folder / f"{index}.safetensors")
