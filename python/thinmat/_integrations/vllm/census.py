"""What was loaded: one message for the log, and a key for vLLM's cache of compiled graphs."""

import collections
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from vllm.logger import init_logger

from thinmat._backend import _native
from thinmat._models.kernels import kernel_for
from thinmat._weights.formats import Parts
from thinmat._weights.packed import PackedWeight

logger = init_logger("vllm.thinmat")  # vLLM prints only the loggers under its own


class Census:
    """Counts layers as a checkpoint does, so a fused q, k and v are three, and a layer's experts two."""

    def __init__(self) -> None:
        self.layers = self.awaited = 0
        self.formats: collections.Counter[str] = collections.Counter()
        self.kernels: dict[int, set[str]] = collections.defaultdict(set)
        self.tried: set[tuple[int, ...]] = set()

    def expect(self, layers: int, is_packed: bool) -> None:
        self.layers += layers
        self.awaited += is_packed

    def add(
        self, engine: Any, name: str, pieces: Sequence[object], weights: Sequence[torch.Tensor], uses: int = 1
    ) -> None:
        """`engine` is the VllmConfig. `weights` were made of `pieces`, which are the checkpoint's layers.

        Each token `uses` that many experts of a stack.
        """
        self.formats.update(each.format.label(each.quantizes_x) for each in pieces if isinstance(each, Parts))
        for weight in weights:
            if isinstance(weight, PackedWeight):
                self._try(weight, engine.scheduler_config.max_num_batched_tokens, uses)
        # A graph holds descriptors as constants, and vLLM's key covers the config but not the tensors.
        facts = [(each.shape, getattr(each, "_descriptor", None)) for each in weights]
        key = engine.additional_config.get("thinmat"), _native.version, name, facts
        engine.additional_config["thinmat"] = hashlib.sha256(repr(key).encode()).hexdigest()
        self.awaited -= 1
        if not self.awaited:
            logger.info_once("%s", str(self))

    def _try(self, weight: PackedWeight, most_tokens: int, uses: int) -> None:
        if weight._descriptor not in self.tried:
            self.tried.add(weight._descriptor)
            for tokens in (1, min(64, most_tokens), most_tokens):
                self.kernels[tokens].add(kernel_for(weight, tokens * uses))

    def __str__(self) -> str:
        formats = ", ".join(f"{count} are {name}" for name, count in self.formats.most_common())
        kernels = "; ".join(f"{tokens}: {', '.join(sorted(names))}" for tokens, names in self.kernels.items())
        return (
            f"thinmat: {self.formats.total()} of {self.layers} linear layers are sparse ({formats}). "
            f"Kernels, by the number of tokens, are {kernels}"
        )
