"""Results in fp64 and their bounds, for tests and benchmarks. Nothing here uses a kernel of ours.

An error is a share of its bound, so a result is right if its error is at most 1.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Of the sum of the terms' magnitudes, what adding them in fp32 may lose.
SUM_ERROR = 32 * 2.0**-24
# How many times more a GPU's product of two fp8 operands may lose, as in reference/numbers.h.
FP8_SUM_LOOSENESS = 512


def ulp(expected: Tensor, dtype: torch.dtype) -> Tensor:
    numbers = torch.finfo(dtype)
    return numbers.eps * expected.abs().clamp(min=numbers.tiny).log2().floor().exp2()


def errors_of(got: Tensor, expected: Tensor, magnitude: Tensor | float) -> Tensor:
    """Of each element, whose bound is ulp(expected) + SUM_ERROR * magnitude."""
    return (got - expected).abs() / (ulp(expected, got.dtype) + SUM_ERROR * magnitude)


def product_error(y: Tensor, x: Tensor, weight: Tensor, looseness: float = 1) -> float:
    """The worst error of y = x @ weight.T in fp64. The magnitude is sum |w * x|.

    Small products are checked whole. Large ones are checked at sampled rows, and by a random projection.
    `looseness` multiplies the second term, for sums that keep fewer bits than fp32.
    """
    numbers, allowance = torch.finfo(y.dtype), SUM_ERROR * looseness
    rows = torch.randperm(len(weight), device=y.device)[: max(32, 2**30 // x.numel())]
    wide_x, sampled = x.double(), weight[rows].double()
    expected = wide_x @ sampled.T
    magnitudes = wide_x.abs() @ sampled.abs().T
    errors = errors_of(y[:, rows], expected, looseness * magnitudes)

    signs = torch.randn(len(weight), dtype=torch.float64, device=y.device).sign()
    parts = (part @ block.double() for part, block in zip(signs.split(4096), weight.split(4096), strict=True))
    projected, wide_y = torch.stack(list(parts)).sum(0), y.double()
    bound = 2 * numbers.eps * wide_y.norm(dim=1) + math.sqrt(len(weight)) * allowance * x.shape[1]
    return torch.maximum(errors.max(), ((wide_y @ signs - wide_x @ projected).abs() / bound).max()).item()


def greedy_mask(matrix: Tensor) -> Tensor:
    """The mask that pruning in 4x4 tiles must choose, by plain PyTorch."""
    rows, columns = matrix.shape
    padded = F.pad(matrix.detach().abs(), (0, -columns % 4, 0, -rows % 4))
    down, across = padded.shape[0] // 4, padded.shape[1] // 4
    tiles = padded.view(down, 4, across, 4).transpose(1, 2).reshape(down, across, 16)
    kept = torch.zeros_like(tiles, dtype=torch.bool)
    in_row, in_column = torch.zeros(2, down, across, 4, dtype=torch.int32, device=matrix.device)
    for cell in tiles.argsort(dim=2, descending=True, stable=True).split(1, dim=2):
        fits = (in_row.gather(2, cell // 4) < 2) & (in_column.gather(2, cell % 4) < 2)
        kept.scatter_(2, cell, fits)
        in_row.scatter_add_(2, cell // 4, fits.int())
        in_column.scatter_add_(2, cell % 4, fits.int())
    return kept.view(down, across, 4, 4).transpose(1, 2).reshape(padded.shape)[:rows, :columns]


def pruned_by_token(x: Tensor, importance: Tensor | None = None) -> Tensor:
    """x with the best two of each four inputs, by plain PyTorch."""
    scores = (x.detach().float() * (1 if importance is None else importance)).abs()
    groups = F.pad(scores, (0, -x.shape[-1] % 4)).unflatten(-1, (-1, 4))
    dropped = groups.argsort(dim=-1, descending=True, stable=True)[..., 2:]
    mask = torch.zeros_like(groups, dtype=torch.bool).scatter_(-1, dropped, True)
    return x.masked_fill(mask.flatten(-2)[..., : x.shape[-1]], 0)


def softmax_error(got: Tensor, x: Tensor, grad: Tensor | None) -> Tensor:
    """With a gradient, x is the result of the forward pass."""
    if grad is None:
        expected = magnitude = x.double().softmax(1)
    else:
        terms = x.double() * grad
        expected = terms - x * terms.sum(1, keepdim=True)
        magnitude = terms.abs() + x * terms.abs().sum(1, keepdim=True)
    return errors_of(got, expected, magnitude).max()


def mlp_error(y: Tensor, x: Tensor, weights: Tensor, threshold: float) -> float:
    """As product_error. The hidden values' rounding errors are independent, so they add as a square root."""
    gate, up, down = (each.double() for each in weights)
    active, opened = F.silu(x.double() @ gate.T), x.double() @ up.T
    hidden, eps = active * opened, max(torch.finfo(y.dtype).eps, SUM_ERROR)
    is_borderline = (active.abs() - threshold).abs() <= 4 * eps * threshold  # it may mask either way
    unsure = hidden.abs() * is_borderline
    hidden *= active.abs() > threshold
    expected = hidden @ down
    doubt = eps * (hidden.abs() + active.abs() + opened.abs())
    bound = eps * expected.abs() + 4 * (doubt.square() @ down.square()).sqrt() + unsure @ down.abs()
    return float(((y - expected).abs() / (bound + torch.finfo(y.dtype).tiny)).max())


def attention_error(
    results: tuple[Tensor, ...],
    operands: list[Tensor],
    grad: Tensor | None,
    mask: Tensor,
    block: int,
    causal: bool,
) -> float:
    """The last head against fp64, as a share of ulp(y) + (epsilon + 2^-18) * the terms' magnitudes."""
    q, k, v = (each[0, -1].double() for each in operands)
    numbers, scale = torch.finfo(results[0].dtype), q.shape[1] ** -0.5
    sums = q.new_zeros(len(results), 2, *q.shape)  # each result, and its magnitudes

    def add(to: Tensor, weights: Tensor, tokens: Tensor) -> None:
        to += torch.stack([weights @ tokens, (weights.abs() + numbers.tiny * (weights != 0)) @ tokens.abs()])

    for start in range(0, len(q), 1024):
        rows = slice(start, start + 1024)
        seen = (
            mask[start // block : rows.stop // block].repeat_interleave(block, 0).repeat_interleave(block, 1)
        )[: len(q[rows]), : len(k)]
        seen = seen.tril(start) if causal else seen
        weights = (scale * q[rows] @ k.T).masked_fill(~seen, -math.inf).softmax(1)
        add(sums[0, :, rows], weights, v)
        if grad is not None:
            d_o = grad[0, -1, rows].double()
            slopes = weights * (d_o @ v.T - (d_o * results[0][0, -1, rows]).sum(1, keepdim=True))
            add(sums[1, :, rows], slopes, scale * k)
            add(sums[2], slopes.T, scale * q[rows])
            add(sums[3], weights.T, d_o)
    expected, magnitudes = sums.unbind(1)
    bounds = ulp(expected, results[0].dtype) + (numbers.eps / 2 + 2.0**-18) * magnitudes
    errors = (torch.stack([each[0, -1] for each in results]) - expected).abs()
    return (errors / bounds).max().item()
