"""A whole layer of experts, after its router."""

from collections.abc import Callable

import torch
from torch import Tensor

from thinmat._backend.autocast import autocast_dtype, cast
from thinmat._backend.calls import is_exporting
from thinmat._backend.checks import check_float_tensor
from thinmat._ops.fused import named, rounded_dtype
from thinmat._ops.grouped import Fields, check_stack_operands, grouped_of_fields, under_autocast
from thinmat._ops.linear import needs_gradient
from thinmat._ops.quantize import quantize
from thinmat._ops.routing import combine_tokens, sort_scaled_tokens, sort_tokens
from thinmat._ops.transposable import as_matrix
from thinmat._weights.packed import PackedWeight

Activation = str | Callable[[Tensor], Tensor] | None


def expert_mlp(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    up: PackedWeight,
    down: PackedWeight,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: Activation = "silu",
    gated: bool = True,
) -> Tensor:
    """Runs each token of x [..., in] through its chosen experts' MLPs, and gives their weighted sum.

    `expert_ids` [..., k], int32 or int64, are the router's choices, and `routing_weights` [..., k] their
    weights. An id that names no expert, such as -1, adds nothing. The sum is taken in fp32, in the order of
    the choices. A call never waits for the device, so a CUDA graph can replay it with other choices.

    `up` and `down` are stacks from `pack`, and each bias is [experts, out]. If `gated`, an expert of `up` has
    its gate's rows first and then as many more. `activation` is a name that `linear` takes, or a function
    from all outputs of `up` [rows, out] to the inputs of `down`, which then does any gating itself.

    Gradients reach x, the routing weights and the biases.
    """
    check_stack_operands(x, up, up_bias, None)
    check_stack_operands(x, down, down_bias, None)
    weights = (up._data, up._descriptor), (down._data, down._descriptor)
    return expert_mlp_of_fields(
        x, expert_ids, routing_weights, *weights, up_bias, down_bias, activation, gated
    )


def expert_mlp_of_fields(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    up: Fields,
    down: Fields,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
    is_gated: bool,
) -> Tensor:
    _check_routing(x, expert_ids, routing_weights)
    if autocast := autocast_dtype(x):
        up, down = under_autocast(up, autocast), under_autocast(down, autocast)
        dtype = named(up[1]).dtype
        x = cast(x, dtype)
        up_bias, down_bias = [None if each is None else cast(each, dtype) for each in (up_bias, down_bias)]
    first, second = named(up[1]), named(down[1])
    if first.experts != second.experts:
        raise ValueError(f"up has {first.experts} experts, and down has {second.experts}")
    if x.dtype != first.dtype:
        raise TypeError(f"x is {x.dtype}, and the weight is {first.dtype}")

    tokens, ids, scale = as_matrix(x), as_matrix(expert_ids), None
    if first.quantizes_x and not (needs_gradient(x) or is_exporting()):  # once a token, and not once a choice
        values, token_scale = quantize(tokens, rounded_dtype(first))
        rows, offsets, places, scale = sort_scaled_tokens(values, token_scale, ids, first.experts)
    else:
        rows, offsets, places = sort_tokens(tokens, ids, first.experts)
    if callable(activation):
        rows = cast(
            activation(grouped_of_fields(rows, up, offsets, up_bias, None, False, scale)), first.dtype
        )
    else:
        rows = grouped_of_fields(rows, up, offsets, up_bias, activation, is_gated, scale)
    if rows.shape[-1] != second.columns:
        raise ValueError(
            f"up and the activation give {rows.shape[-1]} columns, and down takes {second.columns}"
        )
    rows = grouped_of_fields(rows, down, offsets, down_bias, None, False)
    y = combine_tokens(rows, places, as_matrix(routing_weights))
    return cast(y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1]), autocast)


def _check_routing(x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> None:
    check_float_tensor(routing_weights, "routing_weights")
    if not isinstance(expert_ids, Tensor) or expert_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError("expert_ids must be a tensor of int32 or int64")
    if not x.dim() or expert_ids.dim() != x.dim() or expert_ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"expert_ids is {list(expert_ids.shape)}; expected [..., k] to go with x, {list(x.shape)}"
        )
    if routing_weights.shape != expert_ids.shape:
        raise ValueError(
            f"routing_weights is {list(routing_weights.shape)}; expected {list(expert_ids.shape)}"
        )
