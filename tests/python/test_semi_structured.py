"""What PyTorch's semi-structured tensor offers beyond 16-bit products."""

import pickle

import pytest
import torch
import torch.nn.functional as F

from reference import two_four
from thinmat.compat.torchao import to_sparse_semi_structured


def whole_numbers(device):
    return (two_four(24, 64, device).sign() * torch.randint(1, 9, (24, 64), device=device)).float()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float16])
def test_it_gives_back_its_values_in_their_type(device, dtype):
    weight = whole_numbers(device)
    for sparse in (first := to_sparse_semi_structured(weight.to(dtype)), pickle.loads(pickle.dumps(first))):
        assert sparse.to_dense().dtype == sparse.values().dtype == dtype
        assert torch.equal(sparse.to_dense().float(), weight)
        assert torch.equal(sparse.values().float(), weight[weight != 0].view(24, 32))


@pytest.mark.parametrize(("dtype", "result"), [(torch.int8, torch.int32), (torch.float16, torch.float16)])
def test_products_of_int8_weights(device, dtype, result):
    weight, x = whole_numbers(device), torch.randint(-3, 4, (5, 64), device=device)
    sparse, expected = to_sparse_semi_structured(weight.to(torch.int8)), (x.float() @ weight.T).to(result)
    for got in (F.linear(x.to(dtype), sparse), x.to(dtype) @ sparse.t(), (sparse @ x.to(dtype).T).T):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
