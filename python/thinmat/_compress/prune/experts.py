"""Pruning the experts of one layer, each on the tokens that are routed to it.

The layer's tokens are kept, and the experts go one at a time, so memory does not grow with their number.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from thinmat._compress.prune.outcome import UNREACHED, Outcome, naming, overwrite, weight_of
from thinmat._compress.prune.solver import Recipe, Solver, agreed
from thinmat._compress.prune.statistics import TOKENS_AT_ONCE, Statistics
from thinmat._compress.text import spread
from thinmat._nn.stacks import DenseStack, activated, bias_of, layer_at, stack_names

# Each expert also learns from a sample of all the layer's tokens. Per column of its input, this is the size
# of that sample, and how many of the expert's own tokens the whole sample weighs as much as.
SHARED_TOKENS, SHARED_WORTH = 2, 0.25


class Routed(NamedTuple):
    """A call of the experts: x is [tokens, hidden], and the others are [tokens, experts for each token]."""

    x: torch.Tensor
    expert_ids: torch.Tensor
    gates: torch.Tensor


class Lesson(NamedTuple):
    """What one expert learns from. A token's error counts by its `weight`, as it does in the layer's sum."""

    tokens: torch.Tensor
    weights: torch.Tensor

    def parts(self, x: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for tokens, weights in zip(*(each.split(TOKENS_AT_ONCE) for each in self), strict=True):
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
        self.count, _, self.columns = self.up_weights.shape
        self.calls: list[Routed] = []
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
        worth, thin = SHARED_WORTH * self.columns, 0
        sample = torch.arange(len(self.routed.x), device=self.routed.x.device)
        sample = spread(sample, min(len(sample), SHARED_TOKENS * self.columns))
        for expert in range(self.count):
            lesson, own = self._lesson(expert, sample, worth)
            thin += own < worth
            self._prune_expert(expert, lesson, correction)
        note = f"{thin} of its {self.count} experts saw few tokens, and lean on the layer's shared statistics"
        return {
            name: Outcome(note=note if thin else None, scale=torch.stack(scales) if scales else None)
            for name, scales in self.scales.items()
        }

    def _lesson(self, expert: int, sample: torch.Tensor, worth: float) -> tuple[Lesson, float]:
        """Also how many tokens of equal weight its own are worth, which is Kish's effective sample size."""
        tokens, choices = (self.routed.expert_ids == expert).nonzero().unbind(1)
        gates = self.routed.gates[tokens, choices].double()
        sums = torch.stack([gates.square().sum(), gates.pow(4).sum(), gates.new_tensor(len(sample))])
        if self.group is not None:
            dist.all_reduce(sums, group=self.group)
        squares, fourths, sampled = sums.tolist()
        scale = squares / fourths if fourths else 0.0
        weights = gates * scale**0.5, gates.new_full(sample.shape, (worth / sampled) ** 0.5)
        return Lesson(torch.cat([tokens, sample]), torch.cat(weights)), squares * scale

    def _prune_expert(self, expert: int, lesson: Lesson, correction: torch.Tensor | None) -> None:
        x, pruned, bias = self.routed.x, self.up_weights[expert], bias_of(self.module, self.up)
        goal = pruned.clone() if correction is None else pruned.float().addmm(pruned.float(), correction)
        goal = goal.to(pruned.dtype)
        if self.up in self.names:
            statistics = self._new_statistics(self.columns, has_drift=False)
            for tokens, weights in lesson.parts(x):
                statistics.add(tokens * weights)
            self._solve(self.up, expert, goal, statistics)
        if self.down not in self.names:
            return

        def hidden(tokens: torch.Tensor, weight: torch.Tensor) -> Any:
            projected = F.linear(tokens.to(weight.dtype), weight, None if bias is None else bias[expert])
            return activated(self.module, projected)

        down = weight_of(self.stacks[self.names[self.down]])[expert]
        statistics = self._new_statistics(down.shape[1], has_drift=True)
        for tokens, weights in lesson.parts(x):
            given = hidden(tokens, pruned)
            error = None if correction is None else (hidden(tokens, goal) - given) * weights
            statistics.add(given * weights, error)
        self._solve(self.down, expert, down, statistics)

    def _solve(self, attribute: str, expert: int, goal: torch.Tensor, statistics: Statistics) -> None:
        name = self.names[attribute]
        statistics.finish(self.group)
        if statistics.is_blank:  # a dead expert must have the pattern too, so every column counts alike
            statistics.squares += 1
            statistics.hessian.diagonal().add_(1)
        with naming(f"expert {expert} of {name}"):
            pull = goal.float() @ statistics.drift if len(statistics.drift) else None
            pruned, scale = agreed(Solver(self.recipe, statistics).prune(goal, pull), self.group)
        overwrite(self.stacks[name], pruned, expert)
        if scale is not None:
            self.scales[name].append(scale.cpu())
