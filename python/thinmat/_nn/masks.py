"""Masks of weights, which FSDP may have cut into shards."""

import sys
from typing import Any

import torch

from thinmat._backend import _native
from thinmat._backend.runtime import FLOAT_DTYPES, is_plain_call, run
from thinmat._weights.break_even import best_block_pattern

# A dense weight has next to no exact zeros, so one with this share of them was pruned.
_PRUNED = 0.05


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


def to_bits(kept: torch.Tensor) -> torch.Tensor:
    """Eight columns to a byte, lowest bit first."""
    eights = torch.unflatten(torch.nn.functional.pad(kept, (0, -kept.shape[1] % 8)), 1, (-1, 8))
    return (eights.to(torch.uint8) << _places(kept)).sum(2, dtype=torch.uint8)


def from_bits(bits: torch.Tensor, columns: int) -> torch.Tensor:
    return (bits[..., None] >> _places(bits) & 1).flatten(1)[:, :columns].bool()


def _places(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


def apply_mask(values: Any, bits: torch.Tensor) -> None:
    """Zeroes, in place, each value whose bit is clear."""
    if is_sharded(values) and all(each.is_replicate() or each.is_shard(0) for each in values.placements):
        values, bits = values.to_local(), placed_like(bits, values).to_local()  # type: ignore[attr-defined]
    has_kernel = values.dtype in FLOAT_DTYPES and (values.is_cuda or values.is_cpu) and is_plain_call(values)
    if has_kernel and values.data_ptr() % values.element_size() == 0:  # or the kernel would get a copy
        run(_native.apply_mask, values.device, values, bits)
    else:
        values.masked_fill_(placed_like(~from_bits(bits, values.shape[1]), values), 0)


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
