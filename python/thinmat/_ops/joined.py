"""Several packed weights on one x, as one product wherever a kernel takes them together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from thinmat._backend.autocast import autocast_dtype, cast
from thinmat._backend.calls import is_exporting
from thinmat._ops.fused import can_fuse, named, product_of_fields
from thinmat._ops.linear import check_operands, linear, needs_gradient
from thinmat._weights.packed import PackedWeight


def joined_linear(
    x: Tensor,
    weights: Sequence[PackedWeight],
    biases: Sequence[Tensor | None] | None = None,
    *,
    activation: str | None = None,
    x_scale: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The results of `linear` with each weight, such as q, k and v, side by side along the last axis.

    It is one product for up to three 2:4 weights of one format, if all but the last have a multiple of 64
    rows and no gradient is needed. Otherwise each weight has its own. The rest is as for `linear`.
    """
    if not isinstance(weights, list | tuple) or not weights:
        raise TypeError("weights must be a list of one or more PackedWeights")
    biases = [None] * len(weights) if biases is None else biases
    if len(biases) != len(weights):
        raise ValueError(f"there are {len(weights)} weights and {len(biases)} biases")
    y = _fused(x, weights, biases, activation, False, x_scale, kernel)
    if y is not None:
        return y
    results = [
        linear(x, weight, bias, activation=activation, x_scale=x_scale, kernel=kernel)
        for weight, bias in zip(weights, biases, strict=True)
    ]
    return torch.cat(results, -1)


def gated_linear(
    x: Tensor,
    gate: PackedWeight,
    up: PackedWeight,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
    x_scale: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`linear(x, gate, activation=...) * linear(x, up)`: SwiGLU by default, and GEGLU with either GELU.

    It is one product, rounded once, for two 2:4 weights of one format, if no gradient is needed. Otherwise it
    is two. The other arguments are as for `linear`.
    """
    y = _fused(x, (gate, up), (gate_bias, up_bias), activation, True, x_scale, kernel)
    if y is not None:
        return y
    if gate.shape != up.shape:
        raise ValueError(f"gate is {list(gate.shape)}, and up is {list(up.shape)}")
    opened = linear(x, gate, gate_bias, activation=activation, x_scale=x_scale, kernel=kernel)
    return opened * linear(x, up, up_bias, x_scale=x_scale, kernel=kernel)


def _fused(
    x: Tensor,
    weights: Sequence[PackedWeight],
    biases: Sequence[Tensor | None],
    activation: str | None,
    is_gated: bool,
    x_scale: Tensor | None,
    kernel: str | None,
) -> Tensor | None:
    for weight, bias in zip(weights, biases, strict=True):
        check_operands(x, weight, bias, x_scale)
    if needs_gradient(x, *weights, *biases) or is_exporting():
        return None
    data, descriptors = [each._data for each in weights], [each._descriptor for each in weights]
    return fused_of_fields(x, data, descriptors, biases, activation, is_gated, x_scale, kernel)


def fused_of_fields(
    x: Tensor,
    data: Sequence[Tensor],
    descriptors: Sequence[Sequence[int]],
    biases: Sequence[Tensor | None],
    activation: str | None,
    is_gated: bool,
    x_scale: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor | None:
    """None unless one product does it. The caller has seen that no gradient is needed."""
    if not can_fuse(descriptors, is_gated):
        return None
    if x_scale is None and (autocast := autocast_dtype(x)):
        if autocast != named(descriptors[0]).dtype:
            return None
        x, biases = cast(x, autocast), [None if each is None else cast(each, autocast) for each in biases]
    return product_of_fields(x, data, descriptors, biases, activation, is_gated, x_scale, kernel)
