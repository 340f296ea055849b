"""DejaVu's gathered products. Weights are [neurons, hidden], and one `idx` serves the whole batch.

Unlike the originals these take any batch, bound their indices, and give the same bits every time.
"""

from torch import Tensor

import thinmat

__all__ = ["gather_gemv", "gather_transposed_gemv", "mlp_sparse"]

_ACTIVATIONS = {
    "id": None,
    "relu": "relu",
    "gelu": "gelu",
    "gelu_approx": "gelu_tanh",
    "squared_relu": "squared_relu",
}


def gather_gemv(
    x: Tensor, weight: Tensor, idx: Tensor, bias: Tensor | None = None, activation: str = "id"
) -> Tensor:
    """`activation(x @ weight[idx].T + bias[idx])`."""
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; expected one of {list(_ACTIVATIONS)}")
    return thinmat.gather_gemv(x, weight, idx, bias, _ACTIVATIONS[activation])


def gather_transposed_gemv(x: Tensor, weight: Tensor, idx: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight[idx] + bias`."""
    return thinmat.gather_transposed_gemv(x, weight, idx, bias)


def mlp_sparse(
    x: Tensor, W1: Tensor, W2t: Tensor, idx: Tensor, bias1: Tensor | None = None, bias2: Tensor | None = None
) -> Tensor:
    """The two in turn, with a ReLU between them."""
    return thinmat.gather_mlp(x, W1, W2t, idx, up_bias=bias1, down_bias=bias2)
