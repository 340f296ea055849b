"""Replaying work as a CUDA graph, since a small model's kernels take less time to run than to launch."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch

from thinmat._backend.console import tell


@functools.cache
def _side_stream(device: torch.device) -> "torch.cuda.Stream":
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """PyTorch then raises before it waits for the GPU. The wait itself would spoil the stream's capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Replayed:
    """Each call does `work` once. It must read and write the same tensors every time.

    On a GPU the first call runs it and then captures it. Work that cannot be captured goes on eagerly.
    """

    def __init__(self, work: Callable[[], object], device: torch.device, what: str) -> None:
        self.work, self.device, self.what = work, device, what
        self.may_capture = device.type == "cuda"
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self.graph is not None:
            self.graph.replay()
        elif self.may_capture:
            self._run_and_capture()
        else:
            self.work()

    def _run_and_capture(self) -> None:
        torch.cuda.synchronize(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(_side_stream(self.device)):
            self.work()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # a graph has a pool of its own
            self.may_capture, graph = False, torch.cuda.CUDAGraph()
            try:
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    with _refusing_to_wait():
                        self.work()
                finally:
                    graph.capture_end()
                self.graph = graph
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                tell(f"{self.what} runs without a CUDA graph, and so more slowly: {cause}")
