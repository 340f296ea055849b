"""What a run keeps on disk, so that it can go on after a kill."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from thinmat._compress.recover.world import World
from thinmat._weights.packed import PackedWeight

SAMPLED_ELEMENTS = 4096


def fingerprint(settings: object, tensors: Iterable[torch.Tensor]) -> str:
    """Of the settings, and of evenly spaced elements of each tensor."""
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in tensors:
        flat = (tensor.stored()["values"] if isinstance(tensor, PackedWeight) else tensor.detach()).flatten()
        digest.update(repr((tensor.shape, flat.dtype)).encode())
        digest.update(flat[:: len(flat) // SAMPLED_ELEMENTS | 1].cpu().double().numpy().tobytes())
    return digest.hexdigest()[:16]


class Saves:
    """Each process has numbered files of its own, whose names begin with the run's fingerprint."""

    def __init__(self, folder: str | os.PathLike[str] | None, run: str, world: World) -> None:
        self.folder, self.world = None if folder is None else Path(folder), world
        self.prefix = f"recover-{run}-{world.rank}"
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)

    def _paths(self, kind: str) -> dict[int, Path]:
        paths = self.folder.glob(f"{self.prefix}-{kind}-*.pt") if self.folder else ()
        return {int(each.stem.rpartition("-")[2]): each for each in paths}

    def numbers(self, kind: str) -> list[int]:
        """Those that every process finished writing, in order."""
        return sorted(set.intersection(*self.world.each(set(self._paths(kind)))))

    def read(self, kind: str, number: int) -> Any:
        path = self._paths(kind)[number]
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        except Exception as error:  # of many kinds, from a damaged file
            raise OSError(f"cannot resume from '{path}'; delete it to start afresh: {error}") from None

    def write(self, kind: str, number: int, content: object, *, replaces: bool = False) -> None:
        if self.folder is None:
            return
        partial = self.folder / f"{self.prefix}.partial"
        try:
            with partial.open("wb") as file:
                torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:
            partial.unlink(missing_ok=True)
            raise OSError(f"cannot write '{partial}': {error.__context__ or error}") from None
        partial.replace(self.folder / f"{self.prefix}-{kind}-{number}.pt")
        if replaces and number in self.numbers(kind):
            for other, path in self._paths(kind).items():
                if other != number:
                    path.unlink()
