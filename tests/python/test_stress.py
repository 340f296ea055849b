"""Long use, many threads and streams, and forked workers."""

import gc
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import thinmat
from reference import randn, two_four


def small_calls(device):
    """One call of each family, without arguments."""
    x, weight = randn(3, 64, device=device), two_four(64, 64, device)
    packed, idx = thinmat.pack(weight), torch.arange(9, device=device)
    blocks = thinmat.pack(weight, "block16")
    return {
        "linear": lambda: thinmat.linear(x, packed),
        "block linear": lambda: thinmat.linear(x, blocks),
        "gated_mlp": lambda: thinmat.gated_mlp(x, weight, weight, weight, idx),
        "threshold_linear": lambda: thinmat.threshold_linear(x, weight.t(), 0.5),
    }


def test_memory_stays_flat(device):
    def refused():
        with pytest.raises(ValueError):  # noqa: PT011
            thinmat.pack(torch.ones(4, 8, dtype=torch.float16, device=device))

    def in_use():
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated() if device.type == "cuda" else 0

    for name, call in (small_calls(device) | {"refused": refused}).items():
        for _ in range(200):
            call()
        blocks, gpu_bytes = in_use()
        for _ in range(3000):
            call()
        blocks_after, gpu_bytes_after = in_use()
        assert (blocks_after - blocks < 1000, gpu_bytes_after) == (True, gpu_bytes), name


def test_threads_with_their_own_streams_get_the_same_bits(device):
    calls = small_calls(device).values()
    expected = [call().cpu() for call in calls]

    def agrees(_):
        with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext():
            rounds = [[call() for call in calls] for _ in range(50)]
            return all(
                torch.equal(got.cpu(), want)
                for each in rounds
                for got, want in zip(each, expected, strict=True)
            )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_compute():
    calls = small_calls("cpu").values()
    expected = [call() for call in calls]

    def work():
        torch.set_num_threads(1)  # as DataLoader does, since PyTorch's own threads do not survive a fork
        assert all(torch.equal(call(), want) for call, want in zip(calls, expected, strict=True))

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_pytorchs_threads_change_no_bit():
    x, packed, threads = randn(70, 256), thinmat.pack(two_four(600, 256)), torch.get_num_threads()
    expected = thinmat.linear(x, packed)
    torch.set_num_threads(threads + 2)
    try:
        assert torch.equal(thinmat.linear(x, packed), expected)
    finally:
        torch.set_num_threads(threads)
