"""The 2:4 linear layer, beside F.linear, cuSPARSELt and PyTorch's own 2:4."""

import sys
import warnings
from functools import partial

import torch
import torch.nn.functional as F

import thinmat
from thinmat._bench.case import Case, Contest, product_error


def _add_peers(contest: Contest, case: Case, x: torch.Tensor, weight: torch.Tensor) -> None:
    # cuSPARSELt gets its best case: padded tokens for free, and a transposed result.
    columns = F.pad(x, (0, 0, 0, -len(x) % 8)).t()
    copies = [torch._cslt_compress(weight) for _ in contest.sparse]
    algorithm, splits, mode, _ = torch._C._cusparselt.mm_search(copies[0], columns, None, None, None, False)  # type: ignore[attr-defined]
    searched = {"alg_id": algorithm, "split_k": splits, "split_k_mode": mode}
    contest.peers = {
        "cuSPARSELt": [partial(torch._cslt_sparse_mm, copy, columns) for copy in copies],
        "cuSPARSELt searched": [partial(torch._cslt_sparse_mm, copy, columns, **searched) for copy in copies],
    }
    theirs = [torch.sparse.to_sparse_semi_structured(weight) for _ in contest.sparse]
    F.linear(x, theirs[0])
    contest.torch_sparse = [partial(F.linear, x, copy) for copy in theirs]


def prepare(case: Case) -> Contest:
    x, weight = case.randn(case.tokens, case.inputs), thinmat.prune(case.randn(case.out, case.inputs))
    packed = thinmat.pack(weight)
    with thinmat.record_kernels() as kernels:
        y = thinmat.linear(x, packed, kernel=case.kernel)
    contest = Contest(
        kernel=kernels[-1],
        error=product_error(y, x, weight),
        bytes=packed.nbytes + x.nbytes + y.nbytes,
        multiply_adds=case.tokens * weight.numel() / 2,
        sparse=[
            partial(thinmat.linear, x, thinmat.pack(weight), kernel=case.kernel)
            for _ in case.cold_copies(packed.nbytes)
        ],
        dense=[partial(F.linear, x, weight.clone()) for _ in case.cold_copies(weight.nbytes)],
    )
    if case.with_peers and case.device.type == "cuda":
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _add_peers(contest, case, x, weight)
        except (AttributeError, RuntimeError) as error:
            print(
                f"a peer cannot run {case.out} x {case.inputs}: {str(error).splitlines()[0]}", file=sys.stderr
            )
    return contest
