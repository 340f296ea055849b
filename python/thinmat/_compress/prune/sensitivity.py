"""Finding the layers that suffer most from pruning."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from thinmat._compress.batches import real_tokens
from thinmat._compress.passes import Call, Runner
from thinmat._compress.prune.calibration import calls_of, watching
from thinmat._compress.prune.kernels import keep_largest
from thinmat._compress.prune.outcome import Layers, overwrite, weight_of
from thinmat._compress.prune.pattern import Pattern
from thinmat._compress.replay import visiting
from thinmat._compress.schedule import Schedule
from thinmat._nn.kinds import is_linear
from thinmat._nn.stacks import called_for

BATCHES = 2


def _change(call: Call, output: torch.Tensor, wanted: torch.Tensor) -> float:
    """The sum of each token's relative change."""
    if output.shape != wanted.shape or not output.dim() or not output.numel():
        return 0.0
    change, size = (each.float().square().sum(-1, keepdim=True) for each in (output - wanted, wanted))
    return float(real_tokens(change / size, call.batch).nansum())


def _harm_in_block(
    runner: Runner, calls: Sequence[Call], layers: Layers, pattern: Pattern
) -> dict[str, float]:
    """Prunes each layer in turn by Wanda, or a stack by magnitude, and sees how the outputs change."""
    linear = {name: layer for name, layer in layers.items() if is_linear(layer)}
    squares = {
        name: weight_of(layer).new_zeros(weight_of(layer).shape[1]).float() for name, layer in linear.items()
    }

    def add(name: str, x: torch.Tensor) -> None:
        squares[name] += x.reshape(-1, x.shape[-1]).float().square().sum(0).to(squares[name].device)

    with watching(linear, add):
        outputs = [runner.repeat(call) for call in calls]
    harm = {}
    for name, layer in layers.items():
        original = weight_of(layer).clone()
        try:
            norms = squares[name].sqrt() if name in squares else None
            overwrite(layer, keep_largest(original, pattern, norms))
            harm[name] = sum(
                _change(call, *pair)
                for call, wanted in zip(calls, outputs, strict=True)
                for pair in zip(runner.repeat(call), wanted, strict=True)
            )
        finally:
            overwrite(layer, original)
    return harm


def most_sensitive(
    schedule: Schedule, layers_by_block: Sequence[Layers], pattern: Pattern, share: float
) -> list[str]:
    """The layers with the most harm for their size, holding up to this share of the weights."""
    passes, harm = schedule.start(BATCHES), {}
    for index, (block, layers) in enumerate(zip(schedule.blocks, layers_by_block, strict=True)):
        with visiting(block, schedule.runner.device):
            harm.update(_harm_in_block(schedule.runner, calls_of(block, passes), layers, pattern))
            schedule.advance(passes, index)
    # A module's two stacks of experts go together, since vLLM cannot serve one packed and one dense.
    names: dict[object, list[str]] = defaultdict(list)
    sizes: Counter[object] = Counter()
    for name, layer in (each for layers in layers_by_block for each in layers.items()):
        names[called_for(layer)].append(name)
        sizes[called_for(layer)] += weight_of(layer).numel()
    chosen, room = [], math.floor(share * sizes.total())
    for each in sorted(
        sizes, key=lambda each: -sum(harm[name] for name in names[each]) / max(sizes[each], 1)
    ):
        if sizes[each] <= room:
            chosen += names[each]
            room -= sizes[each]
    return chosen
