"""The safetensors files of a checkpoint, as one set of tensors."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

SHARD_BYTES = 5 * 10**9


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content


def files_in(folder: Path, stem: str) -> list[Path]:
    single, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    if (folder / single).is_file():
        return [folder / single]
    if not (folder / index).is_file():
        raise FileNotFoundError(f"{folder} has no {single} or {index}; thinmat never opens pickled weights")
    places = read_json(folder / index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{folder / index} has no weight_map")
    for tensor, name in places.items():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise ValueError(
                f"{folder / index} puts {tensor} in {name!r}, which is not a safetensors file beside it"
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


class Shards(Mapping[str, torch.Tensor]):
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

    def __iter__(self) -> Iterator[str]:
        return iter(self.file_of)

    def __len__(self) -> int:
        return len(self.file_of)

    def __contains__(self, name: object) -> bool:
        return name in self.file_of

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint lacks {name}")
        tensor: torch.Tensor = self._handles[self.file_of[name]].get_tensor(name)
        return tensor

    def fault(self, name: str, error: object) -> ValueError:
        return ValueError(f"{self.file_of.get(name, 'the checkpoint')}: {name}: {error}")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_shards(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path, stem: str) -> None:
    """Holds only one shard in memory."""
    contents: list[list[str]] = []
    shard: dict[str, torch.Tensor] = {}
    room, total = SHARD_BYTES, 0

    def write() -> None:
        try:
            save_file(shard, folder / f"{len(contents)}.part", {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights: {error}") from None
        contents.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and tensor.nbytes > room:
            write()
            room = SHARD_BYTES
        shard[name] = tensor.detach().to("cpu", copy=True).contiguous()
        room, total = room - tensor.nbytes, total + tensor.nbytes
    write()
    places: dict[str, str] = {}
    for at, names in enumerate(contents):
        number = f"-{at + 1:05}-of-{len(contents):05}" if len(contents) > 1 else ""
        file = (folder / f"{at}.part").rename(folder / f"{stem}{number}.safetensors")
        places |= dict.fromkeys(names, file.name)
    if len(contents) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        write_json(folder / f"{stem}.safetensors.index.json", index)
