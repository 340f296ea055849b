"""Pruning the experts of one layer, each on the tokens that are routed to it.

The layer's tokens are kept, and the experts go a few at a time, so memory does not grow with their number.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from thinmat._compress.prune.outcome import UNREACHED, Outcome, naming, overwrite, weight_of
from thinmat._compress.prune.solver import Recipe, Solver, agreed
from thinmat._compress.prune.statistics import TOKENS_AT_ONCE, Statistics, stacked
from thinmat._compress.text import spread
from thinmat._nn.stacks import DenseStack, activated, bias_of, layer_at, stack_names

# Each expert also learns from a sample of all the layer's tokens. Per column of its input, this is the size
# of that sample, and how many of the expert's own tokens the whole sample weighs as much as.
SHARED_TOKENS, SHARED_WORTH = 2, 0.25

# Small experts are solved together, since each solve waits for the device. This many values in their weights
# or Hessians take about 2 GB to solve.
VALUES_AT_ONCE = 2**25


class Routed(NamedTuple):
    """A call of the experts: x is [tokens, hidden], and the others are [tokens, experts for each token]."""

    x: torch.Tensor
    expert_ids: torch.Tensor
    gates: torch.Tensor


class Lesson(NamedTuple):
    """What one expert learns from. A token's error counts by its `weight`, as it does in the layer's sum."""

    tokens: torch.Tensor
    weights: torch.Tensor
    own: float  # how many tokens of equal weight those routed to it are worth: Kish's effective sample size

    def parts(self, x: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        pieces = self.tokens.split(TOKENS_AT_ONCE), self.weights.split(TOKENS_AT_ONCE)
        for tokens, weights in zip(*pieces, strict=True):
            yield x[tokens], weights.to(x.dtype)[:, None]


class ExpertPruning:
    """`stacks` are one or both of a module's, by their full names. `add` its calls, and then `run`."""

    def __init__(
        self, stacks: Mapping[str, DenseStack], recipe: Recipe, group: "dist.ProcessGroup | None"
    ) -> None:
        self.stacks, self.recipe, self.group = stacks, recipe, group
        self.module = next(iter(stacks.values())).experts
        self.up, self.down = stack_names(self.module)
        self.names = {stack.attribute: name for name, stack in stacks.items()}
        self.scales: dict[str, list[torch.Tensor]] = {name: [] for name in stacks}
        up = layer_at(self.module, self.up)
        self.up_weights = weight_of(up) if isinstance(up, DenseStack) else up.weight.unpack()
        self.count: int = self.up_weights.shape[0]
        self.columns: int = self.up_weights.shape[2]
        self.calls: list[Routed] = []
        self.notes: dict[str, str] = {}
        self.shared = self._new_statistics(self.columns, has_drift=True)

    def _new_statistics(self, columns: int, has_drift: bool) -> Statistics:
        drift_rows = columns if has_drift and self.recipe.method == "refit" else 0
        device = self.up_weights.device
        return Statistics(columns, device, has_hessian=self.recipe.needs_hessian, drift_rows=drift_rows)

    def add(self, call: Routed, dense: Routed | None) -> None:
        """`dense` is the same call in the dense model, at whose results the refit aims."""
        self.shared.add(call.x, dense.x - call.x if dense and dense.x.shape == call.x.shape else None)
        self.calls.append(call)

    def run(self) -> dict[str, Outcome]:
        shared, nothing = self.shared, self.up_weights.new_empty(0, 1)
        shared.finish(self.group)
        if shared.is_blank:
            return dict.fromkeys(self.stacks, Outcome(reason=UNREACHED))
        with naming(next(iter(self.stacks))):
            solver = Solver(self.recipe, shared)
        # A few hundred tokens would be learnt by heart, so all experts correct their input by the same map.
        correction = solver.correction(shared.drift) if len(shared.drift) else None
        self.calls = self.calls or [Routed(nothing.expand(0, self.columns), nothing.long(), nothing)]
        self.routed = Routed(*(torch.cat(each).to(nothing.device) for each in zip(*self.calls, strict=True)))
        self.calls.clear()
        worth = SHARED_WORTH * self.columns
        lessons = self._lessons(worth)
        step = max(1, VALUES_AT_ONCE // max(self.up_weights.shape[1:]) ** 2)
        for first in range(0, self.count, step):
            self._prune(experts := slice(first, first + step), lessons[experts], correction)
        thin = sum(each.own < worth for each in lessons)
        note = f"{thin} of its {self.count} experts saw few tokens, and lean on the layer's shared statistics"
        return {
            name: Outcome(
                note=note if thin else self.notes.get(name), scale=torch.cat(scales) if scales else None
            )
            for name, scales in self.scales.items()
        }

    def _lessons(self, worth: float) -> list[Lesson]:
        """Each expert's tokens, and then the shared sample, which weighs as much as `worth` of them."""
        x, expert_ids, gates = self.routed
        sample = spread(torch.arange(len(x), device=x.device), min(len(x), SHARED_TOKENS * self.columns))
        ids, order = expert_ids.flatten().long().sort(stable=True)
        edges = torch.searchsorted(ids, torch.arange(self.count + 1, device=x.device)).tolist()
        tokens, gates = order // expert_ids.shape[1], gates.flatten()[order].double()
        shares = [slice(*each) for each in itertools.pairwise(edges)]
        sums = torch.stack([gates[share].pow(power).sum() for share in shares for power in (2, 4)])
        sums = torch.cat([sums, sums.new_full([1], len(sample))])
        if self.group is not None:
            dist.all_reduce(sums, group=self.group)
        *powers, sampled = sums.tolist()
        shared, lessons = gates.new_full(sample.shape, (worth / sampled) ** 0.5), []
        for share, squares, fourths in zip(shares, powers[::2], powers[1::2], strict=True):
            scale = squares / fourths if fourths else 0.0
            weights = torch.cat([gates[share] * scale**0.5, shared])
            lessons.append(Lesson(torch.cat([tokens[share], sample]), weights, squares * scale))
        return lessons

    def _prune(self, experts: slice, lessons: Sequence[Lesson], correction: torch.Tensor | None) -> None:
        x, pruned, biases = self.routed.x, self.up_weights[experts], bias_of(self.module, self.up)
        goals = pruned.clone() if correction is None else (pruned + pruned.float() @ correction).to(pruned)
        if self.up in self.names:
            statistics = [self._new_statistics(self.columns, has_drift=False) for _ in lessons]
            for each, lesson in zip(statistics, lessons, strict=True):
                for tokens, weights in lesson.parts(x):
                    each.add(tokens * weights)
            self._solve(self.up, experts, goals, statistics)
        if self.down not in self.names:
            return

        def hidden(tokens: torch.Tensor, stack: torch.Tensor, at: int) -> Any:
            bias = None if biases is None else biases[experts][at]
            return activated(self.module, F.linear(tokens.to(stack.dtype), stack[at], bias))

        down = weight_of(self.stacks[self.names[self.down]])[experts]
        statistics = [self._new_statistics(down.shape[2], has_drift=True) for _ in lessons]
        for at, lesson in enumerate(lessons):
            for tokens, weights in lesson.parts(x):
                given = hidden(tokens, pruned, at)
                error = None if correction is None else (hidden(tokens, goals, at) - given) * weights
                statistics[at].add(given * weights, error)
        self._solve(self.down, experts, down, statistics)

    def _solve(self, attribute: str, experts: slice, goals: torch.Tensor, sums: list[Statistics]) -> None:
        name = self.names[attribute]
        for each in sums:
            each.finish(self.group)
        statistics = stacked(sums)
        sums.clear()
        # A dead expert must have the pattern too, so every column of it counts alike.
        is_dead = (statistics.squares == 0).all(1, keepdim=True)
        statistics.squares += is_dead
        statistics.hessian.diagonal(0, 1, 2).add_(is_dead)
        with naming(name):
            pull = goals.float() @ statistics.drift if statistics.drift.numel() else None
            solver = Solver(self.recipe, statistics)
            pruned, scale = agreed(solver.prune(goals, pull), self.group)
        overwrite(self.stacks[name], pruned, experts)
        if solver.note:
            self.notes[name] = f"for some experts, {solver.note}"
        if scale is not None:
            self.scales[name].append(scale.cpu())
