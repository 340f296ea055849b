"""Pruning a model's blocks in order, each on the output of the pruned ones before it."""

import contextlib
import dataclasses
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from thinmat._compress.batches import real_tokens
from thinmat._compress.passes import Call, Pass
from thinmat._compress.prune.experts import ExpertPruning, Routed
from thinmat._compress.prune.outcome import (
    UNREACHED,
    Layers,
    Outcome,
    changing_parts,
    naming,
    overwrite,
    weight_of,
)
from thinmat._compress.prune.permutation import PERMUTED, Mlp, find_mlps, order_for, reorder
from thinmat._compress.prune.solver import Recipe, Solver, agreed
from thinmat._compress.prune.statistics import Statistics
from thinmat._compress.replay import Enough, intercepted, visiting
from thinmat._compress.schedule import Schedule, gathered
from thinmat._nn.kinds import is_linear
from thinmat._nn.packed import frozen
from thinmat._nn.stacks import called_for

Parts = dict[tuple[nn.Module, str], nn.Parameter]


@contextlib.contextmanager
def watching(layers: Layers, see: Callable[[str, torch.Tensor], None]) -> Iterator[None]:
    """Shows each layer's name and input to `see`, which may end the pass by raising Enough."""
    names = list(layers)

    def watch(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        see(names[index], args[0] if args else next(iter(kwargs.values())))
        return forward(*args, **kwargs)

    with intercepted(map(called_for, layers.values()), watch), contextlib.suppress(Enough):
        yield


def calls_of(block: nn.Module, passes: Sequence[Pass]) -> list[Call]:
    return [call for each in passes for call in each.calls_of(block)]


class Layout(NamedTuple):
    """How a block uses its layers."""

    families: list[list[str]]  # the layers that are given the very same tensors, in the order that they run
    run_once: set[str]
    residual: int | None  # the block's output, if any, that the last layer's is simply added to
    mlps: tuple[Mlp, ...] = ()  # whose neurons are to be reordered


class Calibration:
    """Holds each batch's pass between blocks: the pruned model's, and for the refit the dense one's."""

    def __init__(self, schedule: Schedule, recipe: Recipe, group: "dist.ProcessGroup | None") -> None:
        self.schedule, self.recipe, self.group = schedule, recipe, group
        self.repeat = schedule.runner.repeat
        self.passes = schedule.start()
        self.dense_passes = [each.fork() for each in self.passes] if recipe.method == "refit" else []
        self._dense: Parts = {}

    @contextlib.contextmanager
    def working_on(self, index: int, layers: Layers) -> Iterator[None]:
        """The block is on its device while the body prunes it. The passes then go through it."""
        with visiting(self.schedule.blocks[index], self.schedule.runner.device):
            self._dense = original = self._dense_copies(layers)
            yield
            self._dense = original  # in their first order, which is all that a resumed run has
            self.schedule.advance(self.passes, index)
            with self._as_dense():
                self.schedule.advance(self.dense_passes, index)
        self._dense = {}

    def _dense_copies(self, layers: Layers) -> Parts:
        return {
            (layer, part): frozen(values.detach().clone())
            for layer in (layers.values() if self.dense_passes else ())
            for part, values in changing_parts(layer).items()
        }

    @contextlib.contextmanager
    def _as_dense(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for (layer, part), values in self._dense.items():
                undo.callback(setattr, layer, part, getattr(layer, part))
                setattr(layer, part, values)
            yield

    def prune_block(self, index: int, layers: Layers) -> dict[str, Outcome]:
        block = self.schedule.blocks[index]
        calls = calls_of(block, self.passes) if layers else []
        layouts = gathered(self._layout(calls[0], layers) if calls else None, self.group)
        layout = next(filter(None, layouts), Layout([[name] for name in layers], set(), None))
        permuted = self._permute(calls, layers, layout.mlps)
        if self.recipe.method == "refit":
            outcomes = self._refit_block(block, layers, layout)
        else:
            outcomes = self._sweep_block(calls, layers, layout)
        for name in permuted:
            note = "; ".join(filter(None, [outcomes[name].note, PERMUTED]))
            outcomes[name] = dataclasses.replace(outcomes[name], note=note)
        return outcomes

    def _permute(self, calls: Sequence[Call], layers: Layers, mlps: Sequence[Mlp]) -> set[str]:
        """Returns the names of the layers that it changed."""
        if not mlps:
            return set()
        inputs = self._gather(calls, {each.down: layers[each.down] for each in mlps}, only_squares=True)
        for ups, down in mlps:
            inputs[down].finish(self.group)
            order, _ = agreed((order_for(layers[down], inputs.pop(down).squares), None), self.group)
            reorder([layers[name] for name in ups], layers[down], order)
        changed = {name: layers[name] for ups, down in mlps for name in (*ups, down)}
        self._dense = self._dense | self._dense_copies(changed)
        return set(changed)

    def _sweep_block(self, calls: Sequence[Call], layers: Layers, layout: Layout) -> dict[str, Outcome]:
        firsts = {names[0]: layers[names[0]] for names in layout.families}
        statistics = self._gather(calls, {name: each for name, each in firsts.items() if is_linear(each)})
        outcomes: dict[str, Outcome] = {}
        for names in layout.families:
            family = {name: layers[name] for name in names}
            if names[0] in statistics:
                outcomes |= self._solve(family, statistics.pop(names[0]))
            else:
                outcomes |= self._prune_experts(family, [(call, None) for call in calls], layout)
        return outcomes

    def _layout(self, call: Call, layers: Layers) -> Layout:
        inputs: dict[str, list[torch.Tensor]] = defaultdict(list)
        with watching(layers, lambda name, x: inputs[name].append(x)):
            outputs = self.repeat(call)
        sharing: dict[object, list[str]] = defaultdict(list)
        for name, seen in inputs.items():
            experts = None if is_linear(layers[name]) else called_for(layers[name])
            sharing[(experts, *map(id, seen))].append(name)
        families = [*sharing.values(), *([name] for name in layers if name not in inputs)]
        run_once = {name for name, seen in inputs.items() if len(seen) == 1}
        last, *others = families[-1]
        may_add = (
            self.recipe.method == "refit" and last in run_once and not others and is_linear(layers[last])
        )
        residual = self._residual(call, layers[last], outputs) if may_add else None
        if not self.recipe.permutes:
            return Layout(families, run_once, residual)
        blocks = (each for each in self.schedule.blocks if each is not call.key[0])
        shared = {each for block in blocks for each in block.modules()}
        own = {
            name: layers[name] for name in run_once if is_linear(layers[name]) and layers[name] not in shared
        }
        return Layout(families, run_once, residual, (*find_mlps(lambda: self.repeat(call), own, families),))

    def _new_statistics(
        self, layer: nn.Module, drift_rows: int = 0, only_squares: bool = False
    ) -> Statistics:
        weight, has_hessian = weight_of(layer), self.recipe.needs_hessian and not only_squares
        return Statistics(weight.shape[-1], weight.device, has_hessian=has_hessian, drift_rows=drift_rows)

    def _gather(
        self, calls: Sequence[Call], layers: Layers, only_squares: bool = False
    ) -> dict[str, Statistics]:
        statistics = {name: self._new_statistics(layer, 0, only_squares) for name, layer in layers.items()}
        for call in calls:

            def add(name: str, x: torch.Tensor, call: Call = call) -> None:
                statistics[name].add(real_tokens(x, call.batch))

            with watching(layers, add):
                self.repeat(call)
        return statistics

    def _solve(
        self, layers: Layers, statistics: Statistics, drift_is_of_input: bool = False
    ) -> dict[str, Outcome]:
        statistics.finish(self.group)
        if statistics.is_blank:
            return dict.fromkeys(layers, Outcome(reason=UNREACHED))
        with naming(next(iter(layers))):
            solver = Solver(self.recipe, statistics)
        outcomes = {}
        for name, layer in layers.items():
            weight, pull = weight_of(layer), statistics.drift if len(statistics.drift) else None
            if drift_is_of_input:
                pull = weight.float() @ statistics.drift
            with naming(name):
                pruned, scale = agreed(solver.prune(weight, pull), self.group)
            overwrite(layer, pruned)
            outcomes[name] = Outcome(note=solver.note, scale=None if scale is None else scale.cpu())
        return outcomes

    def _prune_experts(
        self, stacks: Any, pairs: Sequence[tuple[Call, Call | None]], layout: Layout
    ) -> dict[str, Outcome]:
        """For the refit, each call comes with the dense model's."""
        module = called_for(next(iter(stacks.values())))
        runs_once = layout.run_once >= stacks.keys()
        pruning = ExpertPruning(stacks, self.recipe, self.group)
        for call, twin in pairs:
            ours = self._routed(call, module, runs_once)
            with self._as_dense():
                dense = self._routed(twin, module, runs_once) if twin else []
            for each, wanted in itertools.zip_longest(ours, dense[: len(ours)]):
                pruning.add(each, wanted)
        return pruning.run()

    def _routed(self, call: Call, experts: nn.Module, runs_once: bool) -> list[Routed]:
        seen = []

        def note(_: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(forward).bind(*args, **kwargs).args
            seen.append(Routed(*(real_tokens(each, call.batch).clone() for each in given)))
            if runs_once:
                raise Enough
            return forward(*args, **kwargs)

        with intercepted([experts], note), contextlib.suppress(Enough):
            self.repeat(call)
        return seen

    # ---- The refit: each layer aims at the dense model's result, and so repairs the layers before it ----

    def _refit_block(self, block: nn.Module, layers: Layers, layout: Layout) -> dict[str, Outcome]:
        pairs: list[tuple[Call, Call]] = []
        for ours, dense in zip(self.passes, self.dense_passes, strict=True) if layers else ():
            calls, twins = ours.calls_of(block), dense.calls_of(block)
            pairs += zip(calls, twins if len(twins) == len(calls) else calls, strict=True)
        outcomes: dict[str, Outcome] = {}
        for names in layout.families:
            family, first = {name: layers[name] for name in names}, names[0]
            if not is_linear(layers[first]):
                outcomes |= self._prune_experts(family, pairs, layout)
            elif first not in layout.run_once:  # its inputs in the two models cannot be paired
                statistics = self._gather([call for call, _ in pairs], {first: layers[first]})
                outcomes |= self._solve(family, statistics[first])
            elif names is layout.families[-1] and layout.residual is not None:
                outcomes |= self._solve(family, self._output_drift(pairs, layers[first], layout.residual))
            else:
                outcomes |= self._solve(
                    family, self._input_drift(pairs, layers[first]), drift_is_of_input=True
                )
        return outcomes

    def _input_of(self, call: Call, layer: nn.Module) -> torch.Tensor | None:
        seen = []

        def stop(_: str, x: torch.Tensor) -> None:
            seen.append(real_tokens(x, call.batch))
            raise Enough

        with watching({"": layer}, stop):
            self.repeat(call)
        return seen[0] if seen else None

    def _input_drift(self, pairs: Sequence[tuple[Call, Call]], layer: nn.Module) -> Statistics:
        statistics, is_routed = self._new_statistics(layer, weight_of(layer).shape[1]), False
        for call, twin in pairs:
            x = self._input_of(call, layer)
            with self._as_dense():
                wanted = self._input_of(twin, layer)
            if x is not None and wanted is not None and wanted.shape == x.shape:
                statistics.add(x, wanted - x)
            elif x is not None:
                statistics.add(x)
                is_routed = True
        if is_routed:  # an expert gets other tokens in the two models, even where it gets as many
            statistics.drift.zero_()
        return statistics

    def _residual(self, call: Call, layer: nn.Module, plain: Sequence[torch.Tensor]) -> int | None:
        """The output that changes just as the layer's is changed, token by token."""
        for at, output in enumerate(plain):
            if output.shape[-1:] != weight_of(layer).shape[:1]:
                continue
            ripple = torch.arange(output.numel(), device=output.device).remainder(1009).cos()
            nudge = output.float().square().mean().sqrt() * ripple.view(output.shape)

            def nudged(_: int, forward: Any, /, *args: Any, by: torch.Tensor = nudge, **kwargs: Any) -> Any:
                y = forward(*args, **kwargs)
                return y + by.view(y.shape).to(y) if y.numel() == by.numel() else y

            with intercepted([layer], nudged):
                changed = self.repeat(call)[at]
            if (
                changed.shape == output.shape
                and (changed.float() - output - nudge).norm() < 0.05 * nudge.norm()
            ):
                return at
        return None

    def _output_drift(self, pairs: Sequence[tuple[Call, Call]], layer: nn.Module, at: int) -> Statistics:
        """Such a layer can make up for the whole block's error."""
        statistics = self._new_statistics(layer, len(weight_of(layer)))
        seen: list[torch.Tensor] = []
        for call, twin in pairs:
            with self._as_dense():
                wanted = self.repeat(twin)[at]
            with watching({"": layer}, lambda _, x: seen.append(x)):
                output = self.repeat(call)[at]
            while seen:
                x, error = seen.pop(), None
                if wanted.shape == output.shape and x.shape[:-1].numel() == output.shape[:-1].numel():
                    error = real_tokens((wanted - output).reshape(*x.shape[:-1], -1), call.batch)
                statistics.add(real_tokens(x, call.batch), error)
        return statistics
