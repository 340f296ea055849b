"""A model's thresholds, and their stored form."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinmat._nn.threshold import check_threshold

VERSION = 1
METHODS = ("teal", "cats")


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method is {method!r}; expected 'teal' or 'cats'")


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """A threshold for each module, by full name: linear layers for "teal", and gated MLPs for "cats"."""

    method: str
    values: Mapping[str, float]

    def __post_init__(self) -> None:
        check_method(self.method)
        if not isinstance(self.values, Mapping) or not all(isinstance(name, str) for name in self.values):
            raise ValueError("the thresholds are not a mapping from module names to numbers")
        for name, value in self.values.items():
            try:
                check_threshold(value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, whole or not at all."""
        temporary = Path(f"{os.fspath(path)}.{os.getpid()}.tmp")
        try:
            temporary.write_text(json.dumps(to_stored(self), indent=1) + "\n", encoding="utf-8")
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Thresholds":
        try:
            return from_stored(json.loads(Path(path).read_bytes()))
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None


def to_stored(thresholds: Thresholds) -> dict[str, Any]:
    return {"version": VERSION, "method": thresholds.method, "values": dict(thresholds.values)}


def from_stored(stored: Any) -> Thresholds:
    if not isinstance(stored, dict) or type(stored.get("version")) is not int:
        raise ValueError("these are not thinmat's thresholds: they have no version")
    if stored["version"] != VERSION:
        raise ValueError(f"the thresholds have version {stored['version']}, and this thinmat reads {VERSION}")
    return Thresholds(method=stored.get("method", ""), values=stored.get("values", ()))
