"""Choosing neurons on the device."""

import operator

import torch
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.checks import check_float_tensor
from thinmat._backend.runtime import define_operation, is_plain_call, run


def select_neurons(
    scores: Tensor, *, threshold: float | None = None, top_k: int | None = None, signed: bool = False
) -> tuple[Tensor, Tensor]:
    """The neurons whose magnitude exceeds `threshold`, or the `top_k` largest, or with both at most `top_k`.

    `scores` is [..., neurons], and a neuron scores its highest over the tokens. `signed` compares the scores
    themselves, as for a predictor's logits. Returns `idx` and `count`, both int32, without waiting for a GPU.
    `idx` has `top_k` entries, or one for each neuron: the chosen in rising order, then -1.
    """
    check_float_tensor(scores, "scores")
    if not scores.dim():
        raise ValueError("scores is []; expected [..., neurons]")
    if threshold is None and top_k is None:
        raise ValueError("give a threshold, top_k or both")
    length = scores.shape[-1] if top_k is None else operator.index(top_k)
    if not 0 <= length <= scores.shape[-1]:
        raise ValueError(f"top_k is {top_k}; expected 0 to {scores.shape[-1]}")
    scores = scores.detach()
    operation = _select if is_plain_call(scores) else torch.ops.thinmat.select_neurons.default
    idx, count = operation(scores, length, threshold, bool(signed))
    return idx, count


def _allocate(scores: Tensor, length: int, *_: object) -> tuple[Tensor, Tensor]:
    return scores.new_empty(length, dtype=torch.int32), scores.new_empty(1, dtype=torch.int32)


def _select(scores: Tensor, length: int, threshold: float | None, signed: bool) -> tuple[Tensor, Tensor]:
    idx, count = _allocate(scores, length)
    run(_native.select_neurons, scores.device, scores, idx, count, threshold, signed)
    return idx, count


define_operation(
    "select_neurons(Tensor scores, SymInt length, float? threshold, bool signed) -> (Tensor, Tensor)",
    _select,
    _allocate,
)
