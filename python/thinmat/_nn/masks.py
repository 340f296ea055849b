"""Masks of weights, which FSDP may have cut into shards."""

import sys
from typing import Any

import torch

from thinmat._weights.break_even import best_block_pattern

# A dense weight has next to no exact zeros, so one with this share of them was pruned.
_PRUNED = 0.05
_BITS = {2: torch.int16, 4: torch.int32}


def is_sharded(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: Any) -> torch.Tensor:
    """For a sharded tensor, every process must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()  # type: ignore[no-any-return]


def placed_like(values: torch.Tensor, tensor: Any) -> torch.Tensor:
    """This process's share of `values`, if `tensor` is sharded."""
    if not is_sharded(tensor):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)


def clear(values: torch.Tensor, places: torch.Tensor) -> None:
    """In place. Multiplying the bits clears a NaN too, and on a CPU is far faster than masked_fill_."""
    if values.is_cpu and not is_sharded(values) and (bits := _BITS.get(values.element_size())):
        values.view(bits).mul_((~places).view(torch.uint8))
    else:
        values.masked_fill_(places, 0)


def is_pruned(weight: torch.Tensor) -> bool:
    """To any pattern. A weight that starts as zeros or as the identity was not."""
    if weight.is_meta or isinstance(weight, torch.nn.UninitializedParameter):
        return False
    return max(weight.shape) < int(whole(weight).count_nonzero()) <= (1 - _PRUNED) * weight.numel()


def groups_of_four(matrix: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(torch.nn.functional.pad(matrix, (0, -matrix.shape[-1] % 4)), -1, (-1, 4))


def pattern_of(weight: torch.Tensor) -> str | None:
    """The pattern that an [out, in] weight can be packed in, if any."""
    kept = groups_of_four(weight != 0)
    return best_block_pattern(weight) if (kept.sum(2, dtype=torch.uint8) > 2).any() else "2:4"
