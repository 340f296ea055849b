"""Reading a layer's weight, pruning it, and saying what became of it."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from thinmat._nn.kinds import dense_weight_of

Layers = Mapping[str, nn.Module]
UNREACHED = "it saw no input during calibration"


@dataclass(frozen=True)
class Outcome:
    """What became of one layer."""

    reason: str | None = None  # why it stayed dense
    note: str | None = None
    scale: torch.Tensor | None = None


def weight_of(layer: nn.Module) -> torch.Tensor:
    weight = dense_weight_of(layer)
    assert weight is not None
    return weight


def changing_parts(layer: nn.Module) -> dict[str, nn.Parameter]:
    """What pruning may write to. A bias moves when neurons are reordered."""
    parts = {name: getattr(layer, name, None) for name in ("weight", "bias")}
    return {name: each for name, each in parts.items() if isinstance(each, nn.Parameter)}


def overwrite(layer: nn.Module, values: torch.Tensor, experts: slice = slice(None)) -> None:
    weight = weight_of(layer)
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight[experts].copy_(values)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot prune {name}: {error}") from None
