"""Finding a model's folder, on this machine or on the hub."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub

from thinmat._checkpoint import files
from thinmat._checkpoint.destination import MOVING, READY, scratch_of

# The part of a diffusers pipeline that takes its time.
DENOISERS = ("transformer", "unet")


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """The libraries and the hub raise errors of many kinds for bad files."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot {what}: {error}") from error


def _download(name: str, config_only: bool) -> Path:
    configs = [files.CONFIG, files.PIPELINE_INDEX, *(f"{part}/{files.CONFIG}" for part in DENOISERS)]
    root = Path(huggingface_hub.snapshot_download(name, allow_patterns=configs))
    if config_only or not any((root / each).is_file() for each in configs):
        return root
    unwanted = [*files.OTHER_WEIGHTS, *(f"{folder}/*" for folder in files.EXPORT_FOLDERS)]
    wanted = None
    if (root / files.PIPELINE_INDEX).is_file():  # its own folder may hold all its weights again
        wanted = ["*/*", "*.json", "*.md", "*.txt", "LICEN[CS]E*", "NOTICE*"]
        unwanted += [f"*/{pattern}" for pattern in files.OTHER_WEIGHTS]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted))


def find_config(name: str, config_only: bool) -> tuple[Path, Path]:
    """The folder that was named, and the model's config. That of a pipeline is its denoiser's."""
    root = Path(name)
    if root.is_file() and config_only:
        return root.parent, root
    if root.is_file():
        raise ValueError(f"'{name}' is a file; expected a model's folder, or its name on the hub")
    if not root.is_dir():
        with explained(f"find '{name}' as a folder or on the hub"):
            root = _download(name, config_only)
    parts = DENOISERS if (root / files.PIPELINE_INDEX).is_file() else ("",)
    for part in parts:
        if (root / part / files.CONFIG).is_file():
            return root, root / part / files.CONFIG
    if any((scratch_of(root.resolve()) / stage).exists() for stage in (READY, MOVING)):
        raise FileNotFoundError(f"saving '{name}' was interrupted; repeat that command to finish it")
    raise FileNotFoundError(f"'{name}' has no {Path(parts[0], files.CONFIG)}")
