"""An output folder that appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

LOCK = "lock"


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Destination:
    """Work goes on in a hidden folder beside it, `scratch`, which one process at a time may use.

    Files left there outlive a failure, so that a later run can resume. Success removes them.
    """

    def __init__(self, folder: str | os.PathLike[str], force: bool, inputs: Iterable[Path] = ()) -> None:
        self.name, self.path, self.force = os.fspath(folder), Path(folder).resolve(), force
        self.scratch = self.path.parent / f".{self.path.name}.thinmat"
        for each in inputs:
            if each.resolve().is_relative_to(self.path):
                raise ValueError(f"'{self.name}' holds the input '{each}'; choose another folder")
        self._check()

    def _check(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise FileExistsError(f"'{self.name}' exists, and is not a folder")
        if not any(self.path.iterdir()):
            return
        has_weights = any(each.suffix in (".safetensors", ".bin") for each in self.path.iterdir())
        if not (has_weights and (self.path / "config.json").is_file()):
            raise FileExistsError(f"'{self.name}' holds files that are not a model; choose another folder")
        if not self.force:
            raise FileExistsError(f"'{self.name}' already holds a model; --force (force=True) replaces it")

    def __enter__(self) -> "Destination":
        self._lock, self._is_written = filelock.FileLock(self.scratch / LOCK, blocking=False), False
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise OSError(f"another process is writing '{self.name}'") from None
        except OSError as error:
            raise OSError(f"cannot write '{self.name}': {error.strerror}") from None
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_written or {each.name for each in self.scratch.iterdir()} <= {LOCK}:
            shutil.rmtree(self.scratch, ignore_errors=True)
        self._lock.release()

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder, which takes the destination's place if the body succeeds."""
        new, old = self.scratch / "new", self.scratch / "old"
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        try:
            yield new
            for each in [*new.rglob("*"), new]:
                flush_to_disk(each)
            self._check()
            if self.path.exists():
                shutil.rmtree(old, ignore_errors=True)
                self.path.rename(old)
            new.rename(self.path)
            self._is_written = True
        finally:
            if old.exists() and not self.path.exists():
                old.rename(self.path)
            shutil.rmtree(new, ignore_errors=True)
