"""Taking layers in the order of their harm for their work, for as long as the measured loss fits a budget."""

import bisect
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from thinmat._compress.batches import calibrating, tensors_of
from thinmat._compress.inputs.harm import estimate
from thinmat._compress.inputs.samples import Sample
from thinmat._compress.quality import score
from thinmat._models.roles import linear_roles
from thinmat._models.sparse_inputs import Setting, set_choice
from thinmat._nn.stacks import stacks_in

KL_BUDGET, ERROR_BUDGET = 0.01, 0.05
AIM, NEAR_ENOUGH = 0.96, 0.9  # shares of the budget
GUIDED_TRIES = 3  # after these, the search halves its range


class Choice(NamedTuple):
    reasons: dict[str, str | None]  # for each layer, why it stays dense
    share: float
    is_kl: bool
    loss: float
    prompt_loss: float | None


def dense_twin(model: nn.Module) -> nn.Module:
    """It shares the model's memory, but no layer of it prunes its inputs, and its parameters are frozen."""
    twins = {}
    for tensor in tensors_of(model):
        if tensor.is_meta:
            raise ValueError(
                "some of the model's weights are offloaded; load it whole, on the CPU if need be"
            )
        twins[id(tensor)] = values = tensor.clone() if tensor.is_inference() else tensor
        if type(tensor) is nn.Parameter:
            twins[id(tensor)] = nn.Parameter(values.detach(), requires_grad=False)
    set_choice(twin := copy.deepcopy(model, twins), {})
    return twin


def _loss(trial: nn.Module, dense: nn.Module, names: Iterable[str], samples: Sequence[Sample]) -> float:
    """Samples of one length have the same ends, and are scored together."""
    total = weights = 0.0
    for ends, alike in itertools.groupby(sorted(samples, key=lambda each: each[1:]), lambda each: each[1]):
        set_choice(trial, dict.fromkeys(names, Setting(1, ends)))
        some = list(alike)
        scores = score(trial, dense, [each.batch for each in some], None)["model"]
        weight = sum(each.scored or 1 for each in some)
        total += weight * scores.get("kl_divergence", scores.get("relative_error", math.nan))
        weights += weight
    return total / weights


def _most_within(budget: float, estimates: Sequence[float], measure: Callable[[int], float]) -> int:
    """How many layers fit. `estimates` has the loss of each number of them, but only up to a factor."""
    fits, too_many, factor = 0, len(estimates), 1.0
    for tries in itertools.count():
        if too_many - fits < 2:
            break
        count = (fits + too_many) // 2
        if tries < GUIDED_TRIES:
            count = min(max(bisect.bisect(estimates, AIM * budget / factor) - 1, fits + 1), too_many - 1)
        loss = measure(count)
        fits, too_many = (count, too_many) if loss <= budget else (fits, count)
        if NEAR_ENOUGH * budget <= loss <= budget:
            break
        factor = loss / estimates[count] if loss and estimates[count] else factor
    return fits


def choose(
    dense: nn.Module,
    obstacles: Mapping[str, str | None],
    samples: Sequence[Sample],
    error: float | None,
    share: float | None,
) -> Choice:
    """A head's work does not count, unless it is a candidate: for a prompt it sees only the last token."""
    roles, trial = linear_roles(dense), dense_twin(dense)
    candidates = [name for name, reason in obstacles.items() if not reason]
    counted = {
        name: dense.get_submodule(name) for name in obstacles if roles[name] != "head" or name in candidates
    }
    with calibrating(dense), calibrating(trial):
        found = estimate(dense, counted, candidates, samples)
        reasons = dict(obstacles) | dict.fromkeys(stacks_in(dense), "it is a stack of experts")
        for name in candidates:
            if not math.isfinite(found.harm[name]):
                raise ValueError(f"the input of {name}, or its gradient, holds NaN or infinity")
            if not found.work[name]:
                reasons[name] = "it saw no input in the data"
            elif name in found.mixed:
                reasons[name] = "its input does not keep sequences apart, so decoding would be pruned too"
        order = sorted(
            (name for name in reasons if not reasons[name]), key=lambda at: found.harm[at] / found.work[at]
        )
        shares = [0.0, *itertools.accumulate(found.work[name] / found.work.total() for name in order)]
        harms = [0.0, *itertools.accumulate(found.harm[name] for name in order)]

        @functools.cache
        def measure(count: int) -> float:
            return _loss(trial, dense, order[:count], samples) if count else 0.0

        if share is None:
            budget = (KL_BUDGET if found.is_kl else ERROR_BUDGET) if error is None else error
            count = _most_within(budget, harms if found.is_kl else [each**0.5 for each in harms], measure)
        else:
            count = min(bisect.bisect_left(shares, share - 1e-9), len(order))
        reasons |= dict.fromkeys(order[count:], "it would cost more than those that were chosen")
        prompt_loss = None
        if (first := samples[0]).scored:
            unscored = {name: each for name, each in first.batch.items() if name != "labels"}  # type: ignore[union-attr]
            ends = first.dense_tokens[0], first.dense_tokens[1] - first.scored
            prompt_loss = _loss(trial, dense, order[:count], [Sample(unscored, ends)])
        return Choice(reasons, shares[count], found.is_kl, measure(count), prompt_loss)
