"""What an operation's benchmark is given, and what it gives back."""

import contextlib
import math
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

from thinmat._bench.timing import Calls

MOST_COPIES = 256


def cold_copies(size: int, cache_bytes: int) -> range:
    """How many copies of `size` bytes must take turns, so that none is still in the cache."""
    return range(min(math.ceil(4 * cache_bytes / size), MOST_COPIES))


@dataclass(frozen=True)
class Case:
    out: int
    inputs: int
    tokens: int
    density: float
    dtype: torch.dtype
    device: torch.device
    cache_bytes: int
    kernel: str | None
    with_peers: bool

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def cold_copies(self, size: int) -> range:
        return cold_copies(size, self.cache_bytes)

    def dense_linear(self, x: torch.Tensor, weight: torch.Tensor) -> Calls:
        return [partial(F.linear, x, weight.clone()) for _ in self.cold_copies(weight.nbytes)]


@dataclass
class Contest:
    kernel: str
    error: float  # as a share of its bound
    bytes: float  # this and the next are the least that the case needs
    multiply_adds: float
    sparse: Calls
    dense: Calls  # empty for work that has no dense counterpart
    peers: dict[str, Calls] = field(default_factory=dict)  # timed like `sparse`; the fastest is reported
    torch_sparse: Calls = ()  # PyTorch's own way to do it, timed eagerly
    dense_fp8: Calls = ()


@contextlib.contextmanager
def trying_a_peer(name: str) -> Iterator[None]:
    """Peers refuse many shapes and types, and the case is then timed without them."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (AssertionError, AttributeError, ImportError, RuntimeError, ValueError) as error:
        print(f"{name} cannot run this case:", *str(error).splitlines()[:1], file=sys.stderr)
