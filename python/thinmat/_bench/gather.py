"""Activation sparsity, beside dense products with the whole weights, and beside `index_select`."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import thinmat
from thinmat._bench.case import Case, Contest
from thinmat._ops.gather.dense import is_dropped
from thinmat._reference import mlp_error, product_error


def _index_turns(case: Case, neurons: int, row_bytes: int) -> tuple[list[tuple[int, Tensor]], int]:
    """Pairs of a copy of the weights and random indices, which share no row, so that each call's are cold."""
    kept = max(1, round(case.density * neurons))
    runs = torch.randperm(neurons, device=case.device).split(kept)[: neurons // kept]
    copies = case.cold_copies(neurons * row_bytes)
    turns = [(copy, idx) for idx in runs for copy in copies]
    return turns[: len(case.cold_copies(kept * row_bytes))], len(copies)


def _threshold_for(values: Tensor, density: float) -> float:
    return float(values.abs().flatten()[: 1 << 20].float().quantile(1 - density))


def _contest(
    sparse: list[partial[Tensor]],
    dense: list[partial[Tensor]],
    weights: int,
    error_of: Callable[[Tensor], float],
) -> Contest:
    """`weights` is how many of them the case needs."""
    with thinmat.record_kernels() as kernels:
        y = sparse[0]()
    tokens = y.shape[0]
    return Contest(kernels[-1], error_of(y), weights * y.element_size(), tokens * weights, sparse, dense)


def gemv(case: Case) -> Contest:
    x = case.randn(case.tokens, case.inputs)
    turns, copies = _index_turns(case, case.out, case.inputs * x.element_size())
    weights, first = [case.randn(case.out, case.inputs) for _ in range(copies)], turns[0][1]
    contest = _contest(
        [partial(thinmat.gather_gemv, x, weights[copy], idx, kernel=case.kernel) for copy, idx in turns],
        [partial(F.linear, x, weight) for weight in weights],
        len(first) * case.inputs,
        lambda y: product_error(y, x, weights[0][first]),
    )
    contest.torch_sparse = [partial(_project, x, weights[copy], idx) for copy, idx in turns]
    return contest


def transposed_gemv(case: Case) -> Contest:
    whole = case.randn(case.tokens, case.inputs)
    turns, copies = _index_turns(case, case.inputs, case.out * whole.element_size())
    weights, first = [case.randn(case.inputs, case.out) for _ in range(copies)], turns[0][1]
    x = whole[:, first]
    contest = _contest(
        [
            partial(thinmat.gather_transposed_gemv, x, weights[copy], idx, kernel=case.kernel)
            for copy, idx in turns
        ],
        [partial(F.linear, whole, weight.view(case.out, case.inputs)) for weight in weights],
        len(first) * case.out,
        lambda y: product_error(y, x, weights[0][first].t()),
    )
    contest.torch_sparse = [partial(_combine, x, weights[copy], idx) for copy, idx in turns]
    return contest


def threshold_linear(case: Case) -> Contest:
    x = case.randn(case.tokens, case.inputs)
    threshold = _threshold_for(x, case.density)
    dropped = is_dropped(x, threshold)
    needed = int((~dropped).any(0).sum()) * case.out
    weights = [
        case.randn(case.inputs, case.out).t() for _ in case.cold_copies(max(1, needed) * x.element_size())
    ]
    return _contest(
        [partial(thinmat.threshold_linear, x, weight, threshold, kernel=case.kernel) for weight in weights],
        [partial(F.linear, x, weight.t().view(case.out, case.inputs)) for weight in weights],
        needed,
        lambda y: product_error(y, x.masked_fill(dropped, 0), weights[0]),
    )


def _project(x: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    return F.linear(x, weight.index_select(0, idx))


def _combine(x: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    return x @ weight.index_select(0, idx)


def _parts(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return weights[0], weights[1], weights[2]


def _selected_mlp(x: Tensor, weights: Tensor, idx: Tensor) -> Tensor:
    return _combine(F.silu(_project(x, weights[0], idx)) * _project(x, weights[1], idx), weights[2], idx)


def _dense_mlp(x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
    gate, up = F.linear(x, gate_and_up).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


def _dense_turns(x: Tensor, copies: list[Tensor]) -> list[partial[Tensor]]:
    return [partial(_dense_mlp, x, each[:2].flatten(0, 1), each[2].view(x.shape[1], -1)) for each in copies]


def gated_mlp(case: Case) -> Contest:
    x = case.randn(case.tokens, case.inputs) / math.sqrt(case.inputs)  # so that the values stay within fp16
    turns, copies = _index_turns(case, case.out, 3 * case.inputs * x.element_size())
    weights, first = [case.randn(3, case.out, case.inputs) for _ in range(copies)], turns[0][1]
    contest = _contest(
        [
            partial(thinmat.gated_mlp, x, *_parts(weights[copy]), idx, kernel=case.kernel)
            for copy, idx in turns
        ],
        _dense_turns(x, weights),
        3 * len(first) * case.inputs,
        lambda y: mlp_error(y, x, weights[0][:, first], 0),
    )
    contest.torch_sparse = [partial(_selected_mlp, x, weights[copy], idx) for copy, idx in turns]
    return contest


def threshold_mlp(case: Case) -> Contest:
    x = case.randn(case.tokens, case.inputs) / math.sqrt(case.inputs)
    weights = [
        case.randn(3, case.out, case.inputs)
        for _ in case.cold_copies(case.out * case.inputs * x.element_size())
    ]
    active = F.silu(F.linear(x, weights[0][0]))
    threshold = _threshold_for(active, case.density)
    passing = int((active.abs() > threshold).any(0).sum())
    return _contest(
        [partial(thinmat.threshold_mlp, x, *_parts(each), threshold, kernel=case.kernel) for each in weights],
        _dense_turns(x, weights),
        (case.out + 2 * passing) * case.inputs,
        lambda y: mlp_error(y, x, weights[0], threshold),
    )


OPERATIONS: dict[str, Callable[[Case], Contest]] = {
    "gather_gemv": gemv,
    "gather_transposed_gemv": transposed_gemv,
    "gated_mlp": gated_mlp,
    "threshold_linear": threshold_linear,
    "threshold_mlp": threshold_mlp,
}
