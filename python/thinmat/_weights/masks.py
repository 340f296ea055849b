"""The rules that every mask of blocks follows."""

import operator

import torch
from torch import Tensor

BLOCK_SIZES = (16, 32, 64, 128)


def check_block(block: int) -> None:
    if block not in BLOCK_SIZES:
        raise ValueError(f"the block size is {block!r}; expected 16, 32, 64 or 128")


def places_of_bsr(crow_indices: torch.Tensor, col_indices: torch.Tensor, columns: int) -> torch.Tensor:
    """Validates one matrix's BSR arrays, and gives row * columns + column for each block."""
    for indices in crow_indices, col_indices:
        if indices.dim() != 1 or indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(
                f"BSR indices are {indices.dtype} {list(indices.shape)}; expected a vector of int32 or int64"
            )
    counts = crow_indices.diff()
    if not len(counts) or crow_indices[0] != 0 or crow_indices[-1] != len(col_indices) or (counts < 0).any():
        raise ValueError(f"crow_indices must rise from 0 to the number of blocks, {len(col_indices)}")
    places = torch.repeat_interleave(counts.long()) * columns + col_indices
    if ((col_indices < 0) | (col_indices >= columns)).any() or (places.diff() <= 0).any():
        raise ValueError(f"each row's col_indices must rise strictly, from 0 up to {columns - 1}")
    return places


def mask_of_bsr(crow_indices: Tensor, col_indices: Tensor, columns: int) -> Tensor:
    places = places_of_bsr(crow_indices, col_indices, columns)
    mask = torch.zeros(len(crow_indices) - 1, columns, dtype=torch.bool, device=places.device)
    mask.view(-1)[places] = True
    return mask


def check_key_padding_mask(mask: torch.Tensor, name: str = "key_padding_mask") -> None:
    if getattr(mask, "dtype", None) != torch.bool:
        kind = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(f"{name} is {kind}; expected a bool tensor in which False hides a token")


def diagonal_of(causal: bool, diagonal: int | None, queries: int, keys: int) -> int | None:
    """None unless the attention is causal."""
    if diagonal is None:
        return keys - queries if causal else None
    if not causal:
        raise ValueError("a diagonal is given, but the attention is not causal")
    return diagonal if isinstance(diagonal, torch.SymInt) else operator.index(diagonal)
