import pytest
import torch

import thinmat
from reference import ACTIVATIONS, assert_linear, randn, two_four

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


@hypothesis.settings(
    max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(
    rows=st.integers(0, 200),
    columns=st.integers(0, 200),
    batch=st.lists(st.integers(0, 9), max_size=3),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    has_bias=st.booleans(),
    activation=st.sampled_from(list(ACTIVATIONS)),
)
def test_any_shape(device, rows, columns, batch, dtype, has_bias, activation):
    dtype = torch.bfloat16 if (device.type, dtype) == ("cuda", torch.float32) else dtype
    weight, x = two_four(rows, columns, device, dtype), randn(*batch, columns, device=device, dtype=dtype)
    bias = randn(rows, device=device, dtype=dtype) if has_bias else None
    y = thinmat.linear(x, thinmat.pack(weight), bias, activation=activation)
    assert (y.dtype, y.device, y.is_contiguous()) == (dtype, device, True)
    assert_linear(y, x, weight, bias, activation)
