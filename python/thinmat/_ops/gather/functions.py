"""The public products of activation sparsity (docs/guides/activation-sparsity.md)."""

from torch import Tensor

from thinmat._ops.gather.operation import product


def gather_gemv(
    x: Tensor,
    weight: Tensor,
    idx: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    count: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`activation(x @ weight[idx].T + bias[idx])`, for x [..., hidden] and weight [neurons, hidden].

    `count` is an integer tensor of one element. Only that many indices are used, and later outputs are zero.
    """
    tensors = None, weight, None, idx, count, None, bias, None
    return product("gather_gemv", x, tensors, 0.0, activation, kernel)


def gather_transposed_gemv(
    x: Tensor,
    weight: Tensor,
    idx: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    count: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`activation(x @ weight[idx] + bias)`, for x [..., len(idx)] and weight [neurons, hidden]."""
    tensors = None, None, weight, idx, count, None, None, bias
    return product("gather_transposed_gemv", x, tensors, 0.0, activation, kernel)


def gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down_t: Tensor,
    idx: Tensor,
    activation: str | None = "silu",
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    count: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`(activation(x @ gate[idx].T) * (x @ up[idx].T)) @ down_t[idx]`, in two launches.

    All three weights are [neurons, hidden], so `down_t` is `down_proj.weight.t().contiguous()`.
    """
    if gate is None:
        raise TypeError("gate is None; gather_mlp is the MLP without one")
    tensors = gate, up, down_t, idx, count, gate_bias, up_bias, down_bias
    return product("gather_mlp", x, tensors, 0.0, activation, kernel)


def gather_mlp(
    x: Tensor,
    up: Tensor,
    down_t: Tensor,
    idx: Tensor,
    activation: str | None = "relu",
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    count: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`activation(x @ up[idx].T) @ down_t[idx]`, in two launches. Both weights are [neurons, hidden]."""
    tensors = None, up, down_t, idx, count, None, up_bias, down_bias
    return product("gather_mlp", x, tensors, 0.0, activation, kernel)


def threshold_linear(
    x: Tensor, weight: Tensor, threshold: float, bias: Tensor | None = None, *, kernel: str | None = None
) -> Tensor:
    """`F.linear` with every input of magnitude up to `threshold` taken as zero (TEAL).

    The weight is [out, in], and its columns are what is skipped: store it as `weight.t().contiguous().t()`.
    """
    tensors = None, None, weight, None, None, None, None, bias
    return product("threshold_linear", x, tensors, threshold, None, kernel)


def threshold_mlp(
    x: Tensor,
    gate: Tensor | None,
    up: Tensor,
    down_t: Tensor,
    threshold: float,
    activation: str | None = "silu",
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The MLP in which each token keeps the neurons whose activation exceeds `threshold` in magnitude (CATS).

    The gate is computed first, and only the rows of `up` and `down_t` that pass are read. With no gate, the
    activation is of `up`. The weights are [neurons, hidden].
    """
    tensors = gate, up, down_t, None, None, gate_bias, up_bias, down_bias
    return product("threshold_mlp", x, tensors, threshold, activation, kernel)
