"""The 2:4 linear layer, beside F.linear, cuSPARSELt and PyTorch's own 2:4."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

import thinmat
from thinmat._bench.case import Case, Contest, product_error
from thinmat._bench.timing import Calls


def cusparselt_calls(
    x: torch.Tensor, weight: torch.Tensor, count: int, out_dtype: torch.dtype | None = None
) -> dict[str, Calls]:
    # cuSPARSELt gets its best case: padded tokens for free, and a transposed result.
    columns = torch.cat([x, x.new_zeros(-len(x) % (16 // x.element_size()), x.shape[1])]).t()
    copies = [torch._cslt_compress(weight) for _ in range(count)]
    search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
    algorithm, splits, mode, _ = search(copies[0], columns, None, None, out_dtype, False)
    searched = {"alg_id": algorithm, "split_k": splits, "split_k_mode": mode}
    multiply = partial(torch._cslt_sparse_mm, out_dtype=out_dtype)
    return {
        "cuSPARSELt": [partial(multiply, copy, columns) for copy in copies],
        "cuSPARSELt searched": [partial(multiply, copy, columns, **searched) for copy in copies],
    }


@contextlib.contextmanager
def trying_a_peer(case: Case) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (AttributeError, RuntimeError) as error:
        print(f"a peer cannot run {case.out} x {case.inputs}: {str(error).splitlines()[0]}", file=sys.stderr)


def _add_peers(contest: Contest, x: torch.Tensor, weight: torch.Tensor) -> None:
    contest.peers = cusparselt_calls(x, weight, len(contest.sparse))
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
        with trying_a_peer(case):
            _add_peers(contest, x, weight)
    return contest
