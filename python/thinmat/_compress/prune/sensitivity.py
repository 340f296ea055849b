"""Finding the layers that suffer most from pruning."""

import math
from collections.abc import Sequence

import torch

from thinmat._compress.prune.calibration import Layers, overwrite, watching, weight_of
from thinmat._compress.prune.kernels import keep_largest
from thinmat._compress.prune.pattern import Pattern
from thinmat._compress.replay import Replay, visiting

BATCHES = 2


def _harm_in_block(
    replay: Replay, index: int, layers: Layers, pattern: Pattern, hidden: list[torch.Tensor]
) -> dict[str, float]:
    """Prunes one layer at a time by Wanda, and sums each token's relative change of the block's output."""
    squares = {
        name: weight_of(layer).new_zeros(weight_of(layer).shape[1]).float() for name, layer in layers.items()
    }

    def add(name: str, x: torch.Tensor) -> None:
        squares[name] += x.reshape(-1, x.shape[-1]).float().square().sum(0)

    with watching(layers, add):
        outputs = [replay.run(index, batch, each) for batch, each in enumerate(hidden)]
    harm = dict.fromkeys(layers, 0.0)
    for name, layer in layers.items():
        original = weight_of(layer).clone()
        try:
            overwrite(layer, keep_largest(original, pattern, squares[name].sqrt()))
            for batch, wanted in enumerate(outputs):
                change = (
                    (replay.run(index, batch, hidden[batch]) - wanted).float().square().sum(-1, keepdim=True)
                )
                share = change / wanted.float().square().sum(-1, keepdim=True)
                harm[name] += float(replay.tokens_of(batch, share).nansum())
        finally:
            overwrite(layer, original)
    hidden[:] = outputs
    return harm


def most_sensitive(
    replay: Replay, layers_by_block: Sequence[Layers], pattern: Pattern, share: float
) -> list[str]:
    """The layers with the most harm for their size, holding up to this share of the weights."""
    hidden, harm = replay.inputs[:BATCHES], {}
    for index, layers in enumerate(layers_by_block):
        with visiting(replay.blocks[index], replay.devices[index]):
            harm.update(_harm_in_block(replay, index, layers, pattern, hidden))
    sizes = {name: weight_of(layer).numel() for layers in layers_by_block for name, layer in layers.items()}
    chosen, room = [], math.floor(share * sum(sizes.values()))
    for name in sorted(sizes, key=lambda name: -harm[name] / max(sizes[name], 1)):
        if sizes[name] <= room:
            chosen.append(name)
            room -= sizes[name]
    return chosen
