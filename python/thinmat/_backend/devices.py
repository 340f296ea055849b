"""Where a model runs, and in which type."""

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import nn

from thinmat._backend import _native
from thinmat._backend.runtime import context_of

# Of a GPU's free memory, what weights may take. The rest is for activations and logits.
WEIGHTS_SHARE = 0.85


def describe_device(device: torch.device) -> str:
    count = torch.get_num_threads()
    threads = f", {count} thread{'s' * (count > 1)}" if device.type == "cpu" else ""
    return _native.describe(context_of(device)) + threads


def working_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """Most CPUs are slow at dense 16-bit products, and a GPU has no 2:4 kernel for fp32."""
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if stored == torch.float32 else stored


def free_bytes(device: torch.device) -> float:
    """What this process may still take of a GPU. The host's memory is not measured."""
    if device.type != "cuda":
        return math.inf
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    allowed = torch.cuda.get_per_process_memory_fraction(index) * total
    return float(min(free, allowed - torch.cuda.memory_reserved(index)))


def fit_on(device: torch.device, models: Sequence[nn.Module]) -> bool:
    needed = sum(
        weight.nbytes for model in models for weight in model.parameters() if weight.device != device
    )
    return needed <= WEIGHTS_SHARE * free_bytes(device)


def keeping_random_state(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Of the CPU and of the device."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")
