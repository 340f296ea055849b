"""Runs a case of a suite, and fills in its columns."""

from collections.abc import Callable
from typing import Any

import torch

from thinmat._bench import (
    attention,
    block,
    eight_bit,
    gather,
    grouped,
    inputs,
    int4,
    linear,
    output,
    training,
)
from thinmat._bench.case import Case, Contest
from thinmat._bench.timing import side_by_side
from thinmat._weights.formats import DTYPES

# By the names that thinmat-bench gives its operations.
OPERATIONS: dict[str, Callable[[Case], Contest]] = {
    **linear.OPERATIONS,
    **training.OPERATIONS,
    **eight_bit.OPERATIONS,
    **int4.OPERATIONS,
    **inputs.OPERATIONS,
    **grouped.OPERATIONS,
    **gather.OPERATIONS,
    **attention.OPERATIONS,
    **block.OPERATIONS,
}

# These follow the columns of thinmat-bench.
OWN_COLUMNS = ["peer", "peer_us", "peer_speedup", "eager_us", "dense_eager_us", "torch_eager_us"]
EAGER_SHARE = 0.25  # of the time for each contender


def _measure(
    contest: Contest, device: torch.device, milliseconds: float, limits: dict[str, Any]
) -> output.Row:
    rivals = {"sparse": contest.sparse} | ({"dense": contest.dense} if contest.dense else {})
    fp8 = {"dense fp8": contest.dense_fp8} if contest.dense_fp8 else {}
    times = side_by_side(rivals | contest.peers | fp8, device, milliseconds)
    eager = times
    if device.type == "cuda" or contest.torch_sparse:
        rivals |= {"torch": contest.torch_sparse} if contest.torch_sparse else {}
        eager = side_by_side(rivals, device, EAGER_SHARE * milliseconds, eager=True)
    sparse, dense = times["sparse"], times.get("dense")
    peer = min(contest.peers, key=lambda name: times[name].us, default=None)
    limit_us = max(
        contest.bytes / limits["bytes_per_us"], contest.multiply_adds / limits["multiply_adds_per_us"]
    )
    return {
        "kernel": contest.kernel,
        "error": contest.error,
        "sparse_us": sparse.us,
        "sparse_spread": sparse.spread,
        "dense_us": dense.us if dense else None,
        "dense_spread": dense.spread if dense else None,
        "speedup": dense.us / sparse.us if dense else None,
        "limit_share": limit_us / sparse.us,
        "dense_fp8_us": times["dense fp8"].us if fp8 else None,
        "peer": peer,
        "peer_us": times[peer].us if peer else None,
        "peer_speedup": times[peer].us / sparse.us if peer else None,
        "eager_us": eager["sparse"].us,
        "dense_eager_us": eager["dense"].us if dense else None,
        "torch_eager_us": eager["torch"].us if "torch" in eager else None,
    }


def run_case(
    each: output.Row,
    header: output.Row,
    device: torch.device,
    kernel: str | None,
    with_peers: bool,
    time_ms: int | None,
) -> output.Row:
    torch.manual_seed(1)
    case = Case(
        each["out"],
        each["in"],
        each["tokens"],
        each["density"],
        DTYPES[header["dtype"]],
        device,
        header["cache_bytes"],
        kernel,
        with_peers,
    )
    milliseconds = time_ms or (300 if device.type == "cuda" else 2000)
    measured = _measure(OPERATIONS[each["operation"]](case), device, milliseconds, header)
    return {**each, "dtype": header["dtype"], "device": header["device"], **measured}
