"""Weights and fp64 results that owe nothing to thinmat."""

import torch
import torch.nn.functional as F

from thinmat._reference import errors_of

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
    "squared_relu": lambda z: F.relu(z) ** 2,
}


def randn(*shape, device="cpu", dtype=torch.float16):
    return torch.randn(shape).to(device, dtype)


def two_four(rows, columns, device="cpu", dtype=torch.float16):
    """Masked by multiplication, so that half of its zeros are -0.0."""
    mask = (torch.rand(rows, -(-columns // 4), 4).argsort(-1) < 2).flatten(1)[:, :columns]
    return (torch.randn(rows, columns) * mask / max(columns, 1) ** 0.5).to(device, dtype)


def assert_within_bound(got, expected, magnitude):
    """Each element within ulp(y) + 32 * 2^-24 * magnitude."""
    assert got.shape == expected.shape
    excess = errors_of(got, expected, magnitude)
    assert (excess <= 1).all(), f"the worst error is {excess.max():.3g} times the bound"


def assert_linear(y, x, weight, bias=None, activation=None):
    x, weight, bias = (None if each is None else each.detach().double() for each in (x, weight, bias))
    sums = F.linear(x, weight, bias)
    magnitude = F.linear(x.abs(), weight.abs(), None if bias is None else bias.abs())
    slope = 2 * sums.abs() + 1e-3 if activation == "squared_relu" else 1
    assert_within_bound(y.detach(), ACTIVATIONS[activation](sums), magnitude * slope)
