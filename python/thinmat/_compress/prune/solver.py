"""The methods, for layers whose input is known."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from thinmat._backend.runtime import FLOAT_DTYPES
from thinmat._compress.prune.kernels import keep_largest, sweep, sweep_to_int4
from thinmat._compress.prune.pattern import Pattern
from thinmat._compress.prune.refit import refit
from thinmat._compress.prune.statistics import Statistics
from thinmat._weights.formats import ROUNDINGS, Rounding, check_group_size, find_format

METHODS = ("magnitude", "wanda", "sparsegpt", "refit")

# Shares of the Hessian's diagonal that are added to it. The first that gives a usable matrix is taken.
DAMPINGS = (0.01, 0.1, 1.0, 10.0)

Pruned = tuple[torch.Tensor, torch.Tensor | None]  # a weight, and its scales if it was quantised


@dataclass(frozen=True)
class Recipe:
    pattern: Pattern
    method: str
    dtype: torch.dtype | None = None  # what the kept weights are rounded to; by default, their own type
    group_size: int | None = None
    permutes: bool = False  # each MLP's neurons are reordered first

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method is {self.method!r}; expected one of {list(METHODS)}")
        if self.pattern.is_blocks and self.method != "magnitude":
            raise ValueError(
                f"{self.pattern.name} is pruned only by magnitude, and method is {self.method!r}"
            )
        if self.dtype is not None and self.dtype not in (*FLOAT_DTYPES, *ROUNDINGS):
            raise TypeError(
                f"dtype is {self.dtype}; expected float8_e4m3fn, int8, int4, float16, bfloat16 or float32"
            )
        check_group_size(self.dtype, self.group_size)
        if self.rounding and self.pattern.name != "2:4":
            raise ValueError(f"int4 and 8-bit weights must be 2:4, and the pattern is {self.pattern.name}")
        if self.permutes and not self.can_permute:
            raise ValueError(
                "permute needs the pattern 2:4 and a method that takes calibration data, "
                f"and this is {self.pattern.name} by {self.method!r}"
            )

    @property
    def can_permute(self) -> bool:
        return self.pattern.name == "2:4" and self.method != "magnitude"

    @property
    def rounding(self) -> Rounding | None:
        return (
            find_format("2:4", self.dtype, False, self.group_size).rounding
            if self.dtype in ROUNDINGS
            else None
        )

    @property
    def needs_hessian(self) -> bool:
        return self.method in ("sparsegpt", "refit")


def inverse_factor(hessian: torch.Tensor) -> torch.Tensor | None:
    """The upper triangular U for which U.T @ U is the Hessian's inverse, if it is positive definite.

    Factoring from the far corner gives U's inverse, which saves forming the Hessian's and factoring again.
    """
    lower, failure = torch.linalg.cholesky_ex(hessian.flip(-2, -1))
    if failure.any():
        return None
    identity = torch.eye(hessian.shape[-1], dtype=hessian.dtype, device=hessian.device)
    factor: torch.Tensor = torch.linalg.solve_triangular(
        lower.flip(-2, -1), identity, upper=True
    ).contiguous()
    return factor if factor.isfinite().all() else None


def agreed(result: Pruned, group: "dist.ProcessGroup | None") -> Pruned:
    """The first process's, since processes on unlike hardware could round apart."""
    for each in result if group is not None else ():
        if each is not None:
            dist.broadcast(each, group=group, group_src=0)
    return result


class Solver:
    """Prunes the layers that share one input. `note` says what was unusual about it.

    With `stacked` statistics it prunes a stack, each matrix by its own.
    """

    def __init__(self, recipe: Recipe, statistics: Statistics) -> None:
        if not statistics.is_finite:
            raise ValueError("its inputs hold NaN or Inf, or are too large to square in fp32")
        self.recipe, self.statistics = recipe, statistics
        self.note: str | None = None
        self.is_idle = (statistics.squares == 0).unsqueeze(-2)
        self.squares = statistics.squares.where(statistics.squares != 0, 1)
        if recipe.needs_hessian:
            self._damp()

    def _damp(self) -> None:
        counts, columns = torch.tensor(self.statistics.tokens).unsqueeze(-1), self.squares.shape[-1]
        self.hessian, tokens = self.statistics.hessian.clone(), int(counts.min())
        if self.recipe.method == "refit":
            # It is freer to learn a short text by heart, so it is then held closer to the weight.
            unit, least = self.squares, (columns / counts / 4).clamp(*DAMPINGS[:2]).to(self.squares)
        else:
            unit, least = self.statistics.squares.mean(-1, keepdim=True), self.squares.new_zeros(())
        for damping in DAMPINGS[tokens < columns :]:
            self.hessian.diagonal(0, -2, -1).copy_(self.squares + least.clamp(min=damping) * unit)
            if (factor := inverse_factor(self.hessian)) is not None:
                break
        else:
            raise ValueError(f"its Hessian is singular even with {DAMPINGS[-1]:.0%} damping")
        self.factor = factor
        if damping != DAMPINGS[0]:
            cause = (
                f"saw {tokens} tokens for {columns} columns" if tokens < columns else "had a singular Hessian"
            )
            self.note = f"it {cause}, so damping was raised to {damping:.0%}"

    def correction(self, pull: torch.Tensor) -> torch.Tensor:
        """The weight that gives e from x as well as any can, where `pull` is e.T @ x / tokens."""
        return pull @ self.factor.mT @ self.factor

    def prune(self, weight: torch.Tensor, pull: torch.Tensor | None = None) -> Pruned:
        """`pull`, for the refit, is e.T @ x / tokens, where e is what the layer's output should gain."""
        recipe, weight = self.recipe, weight.detach()
        if not weight.isfinite().all():
            raise ValueError("its weight holds NaN or Inf")
        if recipe.method == "wanda":
            return keep_largest(weight, recipe.pattern, self.statistics.squares.sqrt()), None
        result = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if recipe.method == "refit":
            if pull is not None:
                result += self.correction(pull)
            result = refit(result.masked_fill_(self.is_idle, 0), self.hessian, recipe.pattern)
        result.masked_fill_(self.is_idle, 0)
        if weight.dim() == 2:
            scale = self._sweep(result, self.factor, weight.dtype)
        else:
            scales: Any = [self._sweep(*each, weight.dtype) for each in zip(result, self.factor, strict=True)]
            scale = torch.stack(scales) if recipe.rounding else None
        result = result.to(weight.dtype)
        if not result.isfinite().all():
            raise ValueError(f"its pruned weight overflows {weight.dtype}")
        return result, scale

    def _sweep(self, matrix: torch.Tensor, factor: torch.Tensor, own: torch.dtype) -> torch.Tensor | None:
        """In place, where the method or the rounding needs it. Gives any scales. `own` is its type."""
        recipe = self.recipe
        dtype, scale = recipe.dtype or own, None
        if recipe.rounding and recipe.rounding.group_size:
            scale = sweep_to_int4(matrix, factor, recipe.pattern, recipe.rounding, own)
        elif recipe.rounding:
            scale = matrix.abs().amax(1).clamp(min=2.0**-100) / recipe.rounding.sweep_peak
            sweep(matrix, factor, recipe.pattern, dtype, scale)
        elif recipe.method == "sparsegpt":
            sweep(matrix, factor, recipe.pattern, dtype)
        return scale
