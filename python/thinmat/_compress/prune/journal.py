"""What a long pruning run may keep outside memory."""

from collections.abc import Iterable, Mapping

import torch

from thinmat._compress.prune.outcome import Layers, Outcome
from thinmat._weights.packed import PackedWeight

Block = tuple[dict[str, torch.Tensor], dict[str, Outcome]]


class Journal:
    """Hears of each finished block, and may know one from an earlier run. This one remembers nothing."""

    def track(self, indices: range) -> Iterable[int]:
        """The blocks, perhaps with their progress shown."""
        return indices

    def begin(self, layers: Layers) -> None:
        """These are about to change."""

    def recall(self, index: int) -> Block | None:
        """The block's pruned parameters, by their full names, and what became of its layers."""
        return None

    def record(self, index: int, layers: Layers, outcomes: Mapping[str, Outcome]) -> None:
        pass

    def put_away(self, weight: PackedWeight) -> PackedWeight:
        """The same finished weight, perhaps in other memory."""
        return weight
