"""The methods, for layers whose input is known."""

from dataclasses import dataclass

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
    lower, failure = torch.linalg.cholesky_ex(hessian.flip(0, 1))
    if failure:
        return None
    identity = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
    factor: torch.Tensor = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True).contiguous()
    return factor if factor.isfinite().all() else None


def agreed(result: Pruned, group: "dist.ProcessGroup | None") -> Pruned:
    """The first process's, since processes on unlike hardware could round apart."""
    for each in result if group is not None else ():
        if each is not None:
            dist.broadcast(each, group=group, group_src=0)
    return result


class Solver:
    """Prunes the layers that share one input. `note` says what was unusual about it."""

    def __init__(self, recipe: Recipe, statistics: Statistics) -> None:
        if not statistics.is_finite:
            raise ValueError("its inputs hold NaN or Inf, or are too large to square in fp32")
        self.recipe, self.statistics = recipe, statistics
        self.note: str | None = None
        self.is_idle = statistics.squares == 0
        self.squares = statistics.squares.masked_fill(self.is_idle, 1)
        if recipe.needs_hessian:
            self._damp()

    def _damp(self) -> None:
        tokens, columns = self.statistics.tokens, len(self.squares)
        self.hessian = self.statistics.hessian.clone()
        unit = self.squares if self.recipe.method == "refit" else self.statistics.squares.mean()
        # The refit is freer to learn a short text by heart, so it is then held closer to the weight.
        least = (
            max(DAMPINGS[0], min(columns / tokens / 4, DAMPINGS[1])) if self.recipe.method == "refit" else 0
        )
        for damping in DAMPINGS[tokens < columns :]:
            self.hessian.diagonal().copy_(self.squares + max(damping, least) * unit)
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
        return pull @ self.factor.T @ self.factor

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
        dtype, scale = recipe.dtype or weight.dtype, None
        if recipe.rounding and recipe.rounding.group_size:
            scale = sweep_to_int4(result, self.factor, recipe.pattern, recipe.rounding, weight.dtype)
        elif recipe.rounding:
            scale = result.abs().amax(1).clamp(min=2.0**-100) / recipe.rounding.sweep_peak
            sweep(result, self.factor, recipe.pattern, dtype, scale)
        elif recipe.method == "sparsegpt":
            sweep(result, self.factor, recipe.pattern, dtype)
        result = result.to(weight.dtype)
        if not result.isfinite().all():
            raise ValueError(f"its pruned weight overflows {weight.dtype}")
        return result, scale
