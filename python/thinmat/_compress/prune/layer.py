"""Pruning one weight."""

import warnings

import torch

from thinmat._backend.checks import check_float_tensor, check_weight, holding_its_values
from thinmat._compress.prune.kernels import keep_largest
from thinmat._compress.prune.pattern import parse_pattern
from thinmat._compress.prune.solver import Recipe, Solver
from thinmat._compress.prune.statistics import TOKENS_AT_ONCE, Statistics
from thinmat._weights.packed import pack


def rounded(weight: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """To the values of a 16-bit type, where one was asked for."""
    return weight if recipe.dtype is None or recipe.rounding else weight.to(recipe.dtype).to(weight.dtype)


def _solver(weight: torch.Tensor, inputs: torch.Tensor | None, recipe: Recipe) -> Solver:
    if inputs is None:
        raise ValueError(
            f"method {recipe.method!r} needs inputs: the layer's input, [tokens, {weight.shape[1]}]"
        )
    check_float_tensor(inputs, "inputs")
    if inputs.dim() < 1 or inputs.shape[-1] != weight.shape[1]:
        raise ValueError(f"inputs is {list(inputs.shape)}; expected [..., {weight.shape[1]}]")
    statistics = Statistics(weight.shape[1], weight.device, has_hessian=recipe.needs_hessian)
    for tokens in inputs.unsqueeze(0).flatten(0, -2).split(TOKENS_AT_ONCE):
        statistics.add(tokens.to(weight.device))
    statistics.finish()
    if statistics.is_blank:
        raise ValueError("its inputs have no tokens, or only zeros")
    return Solver(recipe, statistics)


def prune(
    weight: torch.Tensor,
    pattern: str | float = "2:4",
    *,
    method: str = "magnitude",
    inputs: torch.Tensor | None = None,
    sparsity: float | None = None,
    dtype: torch.dtype | None = None,
    group_size: int | None = None,
) -> torch.Tensor:
    """Returns a dense copy of an [out, in] weight, with zeros wherever the pattern allows no more values.

    "n:m" keeps n of each m along a row, and a float is the share of all values to zero. "block16" to
    "block128" zero the share `sparsity` of the blocks: those of lowest 2-norm.

    "magnitude" keeps the largest; ties keep the earlier column, and gradients reach the non-zeros. "wanda",
    "sparsegpt" and "refit", from fastest to best, need the layer's `inputs` [..., in] and give no gradient.

    `dtype` also rounds what is kept. With float8_e4m3fn, int8 or int4 the last two methods make up for that,
    and the result has scales, so it is a PackedWeight. `group_size` is as for `pack`.
    """
    check_weight(weight)
    recipe, scale = Recipe(parse_pattern(pattern, sparsity), method, dtype, group_size), None
    if method == "magnitude":
        if inputs is not None:
            raise ValueError(
                "method 'magnitude' takes no inputs; did you mean 'wanda', 'sparsegpt' or 'refit'?"
            )
        pruned = keep_largest(weight, recipe.pattern)
    elif not weight.numel():
        pruned = weight.detach().clone()
    else:
        try:
            with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
                solver = _solver(holding_its_values(weight, "weight"), inputs, recipe)
                pruned, scale = solver.prune(weight)
        except ValueError as error:
            raise ValueError(f"cannot prune this layer: {error}") from None
        if solver.note:
            warnings.warn(f"this layer was pruned, but {solver.note}", stacklevel=2)
    return (
        pack(pruned, dtype=dtype, scale=scale, group_size=group_size)
        if recipe.rounding
        else rounded(pruned, recipe)
    )
