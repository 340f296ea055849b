"""An output folder, in which a model appears whole or not at all."""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from thinmat._checkpoint import files

LOCK, NEW, READY, MOVING = "lock", "new", "ready", "moving"
# No library loads a folder without these, so they leave first and arrive last.
KEYSTONES = (files.CONFIG, files.PIPELINE_INDEX)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def scratch_of(folder: Path) -> Path:
    """Beside the folder, or inside it where no file could be moved in from beside it."""
    is_cut_off = folder.is_dir() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK))
    return (folder if is_cut_off else folder.parent) / f".{folder.name}.thinmat"


class Destination:
    """Work goes on in a hidden folder, `scratch`, which one process at a time may use.

    Files left there outlive a failure, so that a later run can resume. Success removes them. `brings` lists
    the files that will come with the model, so that a clash is found before the work.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        force: bool,
        inputs: Iterable[Path] = (),
        brings: Iterable[Path] = (),
    ) -> None:
        self.name, self.path, self.force = os.fspath(folder), Path(folder).resolve(), force
        self.scratch, self._brings = scratch_of(self.path), list(brings)
        self.kept: list[Path] = []  # documents that were there already, and so were not replaced
        for each in inputs:
            if each.resolve().is_relative_to(self.path):
                raise ValueError(f"'{self.name}' holds the input '{each}'; choose another folder")
        if self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"'{self.name}' exists, and is not a folder")

    def _check(self, brings: Iterable[Path]) -> None:
        if not self.path.exists():
            return
        if files.holds_model(self.path):
            if not self.force:
                raise FileExistsError(
                    f"'{self.name}' already holds a model; --force (force=True) replaces it"
                )
            return
        own = [each for each in self.path.iterdir() if files.is_among(each, KEYSTONES + files.WEIGHTS)]
        if clashes := own + [each for each in brings if self._clashes(each) and not self.force]:
            raise FileExistsError(
                f"'{self.name}' is not a model, and its {clashes[0].name} would be lost; save elsewhere"
            )

    def _clashes(self, name: Path) -> bool:
        return files.is_read_by_loaders(name) and (self.path / name).exists()

    def __enter__(self) -> "Destination":
        self._lock, self._is_written = filelock.FileLock(self.scratch / LOCK, blocking=False), False
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise OSError(f"another process is writing '{self.name}'") from None
        except OSError as error:
            raise OSError(f"cannot write '{self.name}': {error.strerror}") from None
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            self._move_in()  # what a killed run left half done
            self._check(self._brings)
            on_error.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_written or {each.name for each in self.scratch.iterdir()} <= {LOCK}:
            shutil.rmtree(self.scratch, ignore_errors=True)
        self._lock.release()

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder, whose files take their places in the destination if the body succeeds."""
        new = self.scratch / NEW
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        try:
            yield new
            for each in [*new.rglob("*"), new]:
                flush_to_disk(each)
            self._check(files.files_under(new))
            new.rename(self.scratch / READY)
            self._move_in()
            self._is_written = True
        except OSError as error:
            if error.strerror is None:
                raise
            raise OSError(f"cannot write '{self.name}': {error.strerror}") from error
        finally:
            shutil.rmtree(new, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._move_in()  # even after Ctrl-C

    def _move_in(self) -> None:
        """Can be repeated from any point. The folder itself stays, since someone may be working in it."""
        ready, moving = self.scratch / READY, self.scratch / MOVING
        if ready.exists() and not self.path.exists():
            ready.rename(self.path)
        if ready.exists():
            for each in self._outdated(files.files_under(ready)):
                each.unlink()
            ready.rename(moving)
        if moving.exists():
            for name in sorted(
                files.files_under(moving), key=lambda name: (name.name in KEYSTONES, -len(name.parts))
            ):
                target = self.path / name
                if self._clashes(name) or not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    (moving / name).replace(target)
                elif not filecmp.cmp(moving / name, target, shallow=False):
                    self.kept.append(name)
            flush_to_disk(self.path)
            shutil.rmtree(moving)

    def _outdated(self, new: list[Path]) -> list[Path]:
        """The old model's own files, keystones first. Its tokenizer stays, unless a new one comes."""
        patterns: dict[Path, tuple[str, ...]] = {}
        for name in new:
            if name.name in KEYSTONES:
                own = (*KEYSTONES, "generation_config.json", *files.WEIGHTS, *files.PICKLED_WEIGHTS)
            elif name.name in files.TOKENIZER_FILES and self.force:
                own = files.TOKENIZER_FILES + files.TOKENIZER_EXTRAS
            else:
                continue
            patterns[name.parent] = patterns.get(name.parent, ()) + own
        old = [
            each
            for folder, own in patterns.items()
            for each in (self.path / folder).glob("*")
            if files.is_among(each, own) and not each.is_dir()
        ]
        return sorted(old, key=lambda each: (each.name not in KEYSTONES, len(each.parts)))
