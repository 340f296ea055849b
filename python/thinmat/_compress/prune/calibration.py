"""Pruning a model's blocks in order, each on the output of the pruned ones before it."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from thinmat._compress.batches import real_tokens
from thinmat._compress.passes import Call, Pass
from thinmat._compress.prune.solver import Recipe, Solver
from thinmat._compress.prune.statistics import Statistics
from thinmat._compress.replay import Enough, intercepted, visiting
from thinmat._compress.schedule import Schedule, gathered
from thinmat._nn.kinds import dense_weight_of
from thinmat._nn.sparse import frozen

Layers = Mapping[str, nn.Module]
UNREACHED = "it saw no input during calibration"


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
        statistics = self._gather(calls, {names[0]: layers[names[0]] for names in layout.families})
        outcomes: dict[str, Outcome] = {}
        for names in layout.families:
            outcomes |= self._solve({name: layers[name] for name in names}, statistics.pop(names[0]))
        return outcomes

    def _layout(self, call: Call, layers: Layers) -> Layout:
        inputs: dict[str, list[torch.Tensor]] = defaultdict(list)
        with watching(layers, lambda name, x: inputs[name].append(x)):
            outputs = self.repeat(call)
        sharing: dict[object, list[str]] = defaultdict(list)
        for name, seen in inputs.items():
            sharing[tuple(map(id, seen))].append(name)
        families = [*sharing.values(), *([name] for name in layers if name not in inputs)]
        run_once = {name for name, seen in inputs.items() if len(seen) == 1}
        last, *others = families[-1]
        may_add = self.recipe.method == "refit" and last in run_once and not others
        return Layout(families, run_once, self._residual(call, layers[last], outputs) if may_add else None)

    def _new_statistics(self, layer: nn.Module, drift_rows: int = 0) -> Statistics:
        weight = weight_of(layer)
        return Statistics(
            weight.shape[1], weight.device, has_hessian=self.recipe.needs_hessian, drift_rows=drift_rows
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

    def _refit_block(self, block: nn.Module, layers: Layers, layout: Layout) -> dict[str, Outcome]:
        pairs: list[tuple[Call, Call]] = []
        for ours, dense in zip(self.passes, self.dense_passes, strict=True) if layers else ():
            calls, twins = ours.calls_of(block), dense.calls_of(block)
            pairs += zip(calls, twins if len(twins) == len(calls) else calls, strict=True)
        outcomes: dict[str, Outcome] = {}
        for names in layout.families:
            family, first = {name: layers[name] for name in names}, names[0]
            if first not in layout.run_once:  # its inputs in the two models cannot be paired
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
