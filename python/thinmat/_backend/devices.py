"""Where a model runs, and in which type."""

from collections.abc import Sequence

import torch
from torch import nn

from thinmat._backend import _native
from thinmat._backend.runtime import context_of

# Of a GPU's free memory, what weights may take. The rest is for activations and logits.
WEIGHTS_SHARE = 0.85


def describe_device(device: torch.device) -> str:
    threads = f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    return _native.describe(context_of(device)) + threads


def working_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """Most CPUs are slow at dense 16-bit products, and a GPU has no 2:4 kernel for fp32."""
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if stored == torch.float32 else stored


def fit_on(device: torch.device, models: Sequence[nn.Module]) -> bool:
    if device.type == "cpu":
        return True
    torch.cuda.empty_cache()
    needed = sum(
        weight.nbytes for model in models for weight in model.parameters() if weight.device != device
    )
    return needed <= WEIGHTS_SHARE * torch.cuda.mem_get_info(device)[0]
