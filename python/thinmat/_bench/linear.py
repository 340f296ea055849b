"""The 2:4 linear layer, beside F.linear, cuSPARSELt and PyTorch's own 2:4."""

from functools import partial

import torch
import torch.nn.functional as F

import thinmat
from thinmat._backend.private import cusparselt_compress, cusparselt_product, cusparselt_search
from thinmat._bench.case import Case, Contest, trying_a_peer
from thinmat._bench.timing import Calls
from thinmat._reference import product_error


def cusparselt_calls(
    x: torch.Tensor, weight: torch.Tensor, count: int, out_dtype: torch.dtype | None = None
) -> dict[str, Calls]:
    # cuSPARSELt gets its best case: padded tokens for free, and a transposed result.
    columns = torch.cat([x, x.new_zeros(-len(x) % (16 // x.element_size()), x.shape[1])]).t()
    copies = [cusparselt_compress(weight) for _ in range(count)]
    algorithm, splits, mode, _ = cusparselt_search(copies[0], columns, None, None, out_dtype, False)
    searched = {"alg_id": algorithm, "split_k": splits, "split_k_mode": mode}
    multiply = partial(cusparselt_product, out_dtype=out_dtype)
    return {
        "cuSPARSELt": [partial(multiply, copy, columns) for copy in copies],
        "cuSPARSELt searched": [partial(multiply, copy, columns, **searched) for copy in copies],
    }


def contest_of(case: Case, x: torch.Tensor, weight: torch.Tensor, pattern: str) -> Contest:
    """A weight that has the pattern, packed and dense."""
    copies = [thinmat.pack(weight, pattern)]
    copies += [thinmat.pack(weight, pattern) for _ in case.cold_copies(copies[0].nbytes)[1:]]
    with thinmat.record_kernels() as kernels:
        y = thinmat.linear(x, copies[0], kernel=case.kernel)
    return Contest(
        kernel=kernels[-1],
        error=product_error(y, x, weight),
        bytes=copies[0].nbytes + x.nbytes + y.nbytes,
        multiply_adds=case.tokens * weight.numel() * case.density,
        sparse=[partial(thinmat.linear, x, copy, kernel=case.kernel) for copy in copies],
        dense=case.dense_linear(x, weight),
    )


def prepare(case: Case) -> Contest:
    x, weight = case.randn(case.tokens, case.inputs), thinmat.prune(case.randn(case.out, case.inputs))
    contest = contest_of(case, x, weight, "2:4")
    if case.with_peers and case.device.type == "cuda":
        with trying_a_peer("cuSPARSELt"):
            contest.peers = cusparselt_calls(x, weight, len(contest.sparse))
            theirs = [torch.sparse.to_sparse_semi_structured(weight) for _ in contest.sparse]
            F.linear(x, theirs[0])
            contest.torch_sparse = [partial(F.linear, x, copy) for copy in theirs]
    return contest


OPERATIONS = {"linear": prepare}
