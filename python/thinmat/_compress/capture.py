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
def on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured, and autograd goes back to the stream where it first met a
    parameter. So whatever leads up to a capture must run here too."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        yield
    torch.cuda.synchronize(device)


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
    It shares the memory of the work `after` which it was made, and is captured only if that was.
    """

    def __init__(
        self, work: Callable[[], object], device: torch.device, what: str, after: "Replayed | None" = None
    ) -> None:
        self.work, self.device, self.what = work, device, what
        self.pool = after.graph.pool() if after and after.graph else None
        self.may_capture = device.type == "cuda" and (after is None or after.graph is not None)
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self.graph is not None:
            self.graph.replay()
        elif self.may_capture:
            self._run_and_capture()
        else:
            self.work()

    def _run_and_capture(self) -> None:
        with on_side_stream(self.device):
            self.work()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # a graph cannot use what the allocator has cached
            self.may_capture, graph = False, torch.cuda.CUDAGraph()
            try:
                graph.capture_begin(pool=self.pool, capture_error_mode="thread_local")
                try:
                    with _refusing_to_wait():
                        self.work()
                finally:
                    graph.capture_end()
                self.graph = graph
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                tell(f"{self.what} runs without a CUDA graph, and so more slowly: {cause}")
