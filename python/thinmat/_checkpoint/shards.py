"""The safetensors files of a checkpoint, as one set of tensors."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content


def files_in(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(
            f"{folder} has no {SINGLE_FILE} or {INDEX}; thinmat never opens pickled weights"
        )
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{folder / INDEX} has no weight_map")
    for tensor, name in places.items():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise ValueError(
                f"{folder / INDEX} puts {tensor} in {name!r}, which is not a safetensors file beside it"
            )
    return [folder / name for name in sorted(set(places.values()))]


def _why_unreadable(path: Path, error: Exception) -> str:
    """safetensors does not say which tensor a truncated file has lost."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, 2**27)))
        room = path.stat().st_size - 8 - length
        ends = {name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
        return f"it is cut short in {min((end, name) for name, end in ends.items() if end > room)[1]}"
    except (AttributeError, LookupError, OSError, TypeError, ValueError):
        return str(error)


class Shards:
    """Opening checks each file's header and length. A tensor is read when it is asked for."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.file_of: dict[str, Path] = {}
        self._handles: dict[Path, Any] = {}
        for path in files:
            try:
                self._handles[path] = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise ValueError(f"cannot read {path}: {_why_unreadable(path, error)}") from None
            self.file_of |= dict.fromkeys(self._handles[path].keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self.file_of

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint lacks {name}")
        tensor: torch.Tensor = self._handles[self.file_of[name]].get_tensor(name)
        return tensor

    def fault(self, name: str, error: object) -> ValueError:
        return ValueError(f"{self.file_of.get(name, 'the checkpoint')}: {name}: {error}")
