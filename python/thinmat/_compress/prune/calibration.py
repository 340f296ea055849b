"""Pruning a model's blocks in order, each on the output of the pruned ones before it."""

import contextlib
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
from thinmat._compress.prune.outcome import UNREACHED, Layers, Outcome, naming, overwrite, weight_of
from thinmat._compress.prune.solver import Recipe, Solver, agreed
from thinmat._compress.prune.statistics import Statistics
from thinmat._compress.replay import Enough, intercepted, visiting
from thinmat._compress.schedule import Schedule, gathered
from thinmat._nn.kinds import is_linear
from thinmat._nn.sparse import frozen
from thinmat._nn.stacks import called_for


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


class Calibration:
    """Holds each batch's pass between blocks: the pruned model's, and for the refit the dense one's."""

    def __init__(self, schedule: Schedule, recipe: Recipe, group: "dist.ProcessGroup | None") -> None:
        self.schedule, self.recipe, self.group = schedule, recipe, group
        self.repeat = schedule.runner.repeat
        self.passes = schedule.start()
        self.dense_passes = [each.fork() for each in self.passes] if recipe.method == "refit" else []
        self._dense_weights: dict[nn.Module, nn.Parameter] = {}

    @contextlib.contextmanager
    def working_on(self, index: int, layers: Layers) -> Iterator[None]:
        """The block is on its device while the body prunes it. The passes then go through it."""
        with visiting(self.schedule.blocks[index], self.schedule.runner.device):
            self._dense_weights = {
                layer: frozen(layer.get_parameter("weight").detach().clone())
                for layer in (layers.values() if self.dense_passes else ())
            }
            yield
            self.schedule.advance(self.passes, index)
            with self._as_dense():
                self.schedule.advance(self.dense_passes, index)
        self._dense_weights = {}

    @contextlib.contextmanager
    def _as_dense(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for layer, weight in self._dense_weights.items():
                undo.callback(setattr, layer, "weight", layer.weight)
                layer.weight = weight
            yield

    def prune_block(self, index: int, layers: Layers) -> dict[str, Outcome]:
        block = self.schedule.blocks[index]
        calls = calls_of(block, self.passes) if layers else []
        layouts = gathered(self._layout(calls[0], layers) if calls else None, self.group)
        layout = next(filter(None, layouts), Layout([[name] for name in layers], set(), None))
        if self.recipe.method == "refit":
            return self._refit_block(block, layers, layout)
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
        return Layout(families, run_once, self._residual(call, layers[last], outputs) if may_add else None)

    def _new_statistics(self, layer: nn.Module, drift_rows: int = 0) -> Statistics:
        weight = weight_of(layer)
        return Statistics(
            weight.shape[-1], weight.device, has_hessian=self.recipe.needs_hessian, drift_rows=drift_rows
        )

    def _gather(self, calls: Sequence[Call], layers: Layers) -> dict[str, Statistics]:
        statistics = {name: self._new_statistics(layer) for name, layer in layers.items()}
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
