"""Pruning a model's blocks in order, each on the output of the pruned ones before it."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from thinmat._compress.prune.solver import Recipe, Solver
from thinmat._compress.prune.statistics import Statistics
from thinmat._compress.replay import Enough, Replay, intercepted
from thinmat._nn.sparse import dense_weight_of

Layers = Mapping[str, nn.Module]


@dataclass(frozen=True)
class Outcome:
    """What became of one layer."""

    reason: str | None = None  # why it stayed dense
    note: str | None = None
    scale: torch.Tensor | None = None


def weight_of(layer: nn.Module) -> torch.Tensor:
    weight = dense_weight_of(layer)
    assert weight is not None
    return weight


def overwrite(layer: nn.Module, values: torch.Tensor) -> None:
    weight = weight_of(layer)
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.copy_(values)


@contextlib.contextmanager
def watching(layers: Layers, see: Callable[[str, torch.Tensor], None]) -> Iterator[None]:
    """Shows each layer's name and input to `see`, which may end the pass by raising Enough."""
    names = list(layers)

    def watch(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        see(names[index], args[0] if args else next(iter(kwargs.values())))
        return forward(*args, **kwargs)

    with intercepted(layers.values(), watch), contextlib.suppress(Enough):
        yield


class Calibration:
    """Holds each batch's state between blocks: the pruned model's, and for the refit the dense one's."""

    def __init__(self, replay: Replay, recipe: Recipe, group: "dist.ProcessGroup | None") -> None:
        self.replay, self.recipe, self.group = replay, recipe, group
        self.hidden = replay.inputs
        self.dense_hidden = list(replay.inputs) if recipe.method == "refit" else []
        self._calls: dict[str, int] = {}  # of each layer of the present block, in one pass

    def prune_block(self, index: int, layers: Layers) -> dict[str, Outcome]:
        """The block is on its device."""
        families = self._families(index, layers)
        outcomes: dict[str, Outcome] = {}
        if self.recipe.method == "refit":
            outcomes = self._refit_block(index, layers, families)
        else:
            gathered = self._gather(index, {names[0]: layers[names[0]] for names in families})
            for names in families:
                outcomes |= self._solve({name: layers[name] for name in names}, gathered.pop(names[0]))
        self.advance(index, self.hidden)
        return outcomes

    def advance(self, index: int, hidden: list[torch.Tensor], block: nn.Module | None = None) -> None:
        if index + 1 < len(self.replay.blocks):
            for batch, each in enumerate(hidden):
                hidden[batch] = self.replay.run(index, batch, each, block)

    def _families(self, index: int, layers: Layers) -> list[list[str]]:
        """The layers that are given the very same tensors, in the order in which they run."""
        inputs: dict[str, list[torch.Tensor]] = defaultdict(list)
        with watching(layers, lambda name, x: inputs[name].append(x)):
            self.replay.run(index, 0, self.hidden[0])
        families: dict[object, list[str]] = defaultdict(list)
        for name, seen in inputs.items():
            families[tuple(map(id, seen))].append(name)
        self._calls = {name: len(seen) for name, seen in inputs.items()}
        return [*families.values(), *([name] for name in layers if name not in inputs)]

    def _new_statistics(self, layer: nn.Module, drift_rows: int = 0) -> Statistics:
        weight = weight_of(layer)
        return Statistics(
            weight.shape[1], weight.device, has_hessian=self.recipe.needs_hessian, drift_rows=drift_rows
        )

    def _gather(self, index: int, layers: Layers) -> dict[str, Statistics]:
        gathered = {name: self._new_statistics(layer) for name, layer in layers.items()}
        for batch, hidden in enumerate(self.hidden if layers else []):

            def add(name: str, x: torch.Tensor, batch: int = batch) -> None:
                gathered[name].add(self.replay.tokens_of(batch, x))

            with watching(layers, add):
                self.replay.run(index, batch, hidden)
        return gathered

    def _solve(
        self, layers: Layers, statistics: Statistics, drift_is_of_input: bool = False
    ) -> dict[str, Outcome]:
        statistics.finish(self.group)
        if statistics.is_blank:
            return dict.fromkeys(layers, Outcome(reason="it saw no input during calibration"))
        outcomes, name = {}, next(iter(layers))
        try:
            solver = Solver(self.recipe, statistics)
            for name, layer in layers.items():
                weight, pull = weight_of(layer), statistics.drift if len(statistics.drift) else None
                if drift_is_of_input:
                    pull = weight.float() @ statistics.drift
                pruned, scale = solver.prune(weight, pull)
                for each in (pruned, scale) if self.group is not None else ():
                    if each is not None:  # processes on unlike hardware could round apart
                        dist.broadcast(each, group=self.group, group_src=0)
                overwrite(layer, pruned)
                outcomes[name] = Outcome(note=solver.note, scale=None if scale is None else scale.cpu())
        except ValueError as error:
            raise ValueError(f"cannot prune {name}: {error}") from None
        return outcomes

    # ---- The refit: each layer aims at the dense model's result, and so repairs the layers before it ----

    def _refit_block(self, index: int, layers: Layers, families: list[list[str]]) -> dict[str, Outcome]:
        twins: dict[int, Any] = {}
        dense_block = copy.deepcopy(self.replay.blocks[index], twins)
        outcomes: dict[str, Outcome] = {}
        has_advanced = False
        for names in families:
            family, layer = {name: layers[name] for name in names}, layers[names[0]]
            if self._calls.get(names[0]) != 1:  # its inputs in the two models cannot be paired
                outcomes |= self._solve(family, self._gather(index, {names[0]: layer})[names[0]])
            elif names == families[-1][:1] and self._adds_to_output(index, layer):
                outcomes |= self._solve(family, self._output_drift(index, layer, dense_block))
                has_advanced = True
            else:
                statistics = self._input_drift(index, layer, dense_block, twins[id(layer)])
                outcomes |= self._solve(family, statistics, drift_is_of_input=True)
        if not has_advanced:
            self.advance(index, self.dense_hidden, dense_block)
        return outcomes

    def _input_of(
        self, index: int, batch: int, hidden: torch.Tensor, layer: nn.Module, block: nn.Module | None = None
    ) -> torch.Tensor | None:
        seen = []

        def stop(_: str, x: torch.Tensor) -> None:
            seen.append(self.replay.tokens_of(batch, x))
            raise Enough

        with watching({"": layer}, stop):
            self.replay.run(index, batch, hidden, block)
        return seen[0] if seen else None

    def _input_drift(
        self, index: int, layer: nn.Module, dense_block: nn.Module, twin: nn.Module
    ) -> Statistics:
        statistics = self._new_statistics(layer, weight_of(layer).shape[1])
        for batch, hidden in enumerate(self.hidden):
            x = self._input_of(index, batch, hidden, layer)
            wanted = self._input_of(index, batch, self.dense_hidden[batch], twin, dense_block)
            if x is not None:
                statistics.add(x, wanted - x if wanted is not None and wanted.shape == x.shape else None)
        return statistics

    def _adds_to_output(self, index: int, layer: nn.Module) -> bool:
        """Whether a change of the layer's output changes the block's alike, as in a residual branch."""
        plain = self.replay.run(index, 0, self.hidden[0]).float()
        if plain.shape[-1] != len(weight_of(layer)):
            return False
        nudge = plain.square().mean().sqrt() * torch.arange(plain.shape[-1], device=plain.device).cos()

        def nudged(_: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return (y := forward(*args, **kwargs)) + nudge.to(y.dtype)

        with intercepted([layer], nudged):
            change = self.replay.run(index, 0, self.hidden[0]) - plain
        return bool((change - nudge).norm() < 0.05 * nudge.expand_as(change).norm())

    def _output_drift(self, index: int, layer: nn.Module, dense_block: nn.Module) -> Statistics:
        """Such a layer can make up for the whole block's error. This also moves the dense states on."""
        statistics = self._new_statistics(layer, len(weight_of(layer)))
        seen: list[torch.Tensor] = []
        for batch, hidden in enumerate(self.hidden):
            self.dense_hidden[batch] = self.replay.run(index, batch, self.dense_hidden[batch], dense_block)
            with watching({"": layer}, lambda _, x: seen.append(x)):
                error = self.dense_hidden[batch] - self.replay.run(index, batch, hidden)
            statistics.add(self.replay.tokens_of(batch, seen.pop()), self.replay.tokens_of(batch, error))
        return statistics
