"""What the commands need to know of a model's library."""

import abc
import inspect
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from thinmat._checkpoint.rewrite import Route


class Architecture(abc.ABC):
    """A model's class and config. Only classes that the library has built in are ever used."""

    stem: str  # of its safetensors files
    kind: Any  # its class
    context: int | None = None
    vocabulary = 0

    @abc.abstractmethod
    def build(self, dtype: torch.dtype) -> Any:
        """With random weights."""

    @abc.abstractmethod
    def load(
        self, weights: Path | dict[str, torch.Tensor], keys: Collection[str], packing: Any, dtype: torch.dtype
    ) -> tuple[Any, Mapping[str, Any]]:
        """From a folder or a state dict. Also the library's lists of missing_keys and mismatched_keys."""

    def routes(self, model: Any, keys: Iterable[str], names: Collection[str]) -> dict[str, Route]:
        return {key: Route((key,)) for key in keys if key in names}

    def revert(self, model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The model's tensors, as its files have them."""
        return tensors

    @property
    def reads(self) -> set[str]:
        """Of "text" and "pictures"."""
        main, arguments = (
            getattr(self.kind, "main_input_name", None),
            inspect.signature(self.kind.forward).parameters,
        )
        if main not in ("input_ids", "pixel_values"):
            return set()
        sees, hears = "pixel_values" in arguments, "input_features" in arguments
        # A model that matches text with pictures or sound needs both at once.
        reads_text = main == "input_ids" and (self.kind.can_generate() or not (sees or hears))
        return {what for what, does in (("text", reads_text), ("pictures", sees)) if does}
