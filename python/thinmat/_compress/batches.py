"""Running a model on a user's data."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from thinmat._backend.private import tree_map_only

# Token ids [batch, tokens], or any other first argument of the model, or a mapping of keyword arguments.
Batch = torch.Tensor | Mapping[str, Any]


def batches_of(data: Iterable[Batch]) -> list[Batch]:
    batches = [data] if isinstance(data, torch.Tensor | Mapping) else list(data)
    if not batches:
        raise ValueError("there are no batches")
    for batch in batches:
        if not isinstance(batch, torch.Tensor | Mapping):
            raise TypeError(
                f"a batch is a {type(batch).__name__}; expected token ids or another tensor, "
                "or a dict of the model's arguments"
            )
    return batches


def device_of(module: nn.Module) -> torch.device:
    return next(itertools.chain(module.parameters(), module.buffers(), [torch.empty(0)])).device


def moved(tree: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


@contextlib.contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def run_batch(model: nn.Module, batch: Batch, **options: Any) -> Any:
    given = moved(dict(batch) if isinstance(batch, Mapping) else batch, device_of(model))
    return model(**given | options) if isinstance(given, dict) else model(given, **options)


def real_tokens(x: torch.Tensor, batch: Batch) -> torch.Tensor:
    """x as [tokens, channels], without the padding that the batch's attention mask marks."""
    x = x.reshape(-1, x.shape[-1])
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if mask is None or mask.dim() != 2 or mask.numel() != len(x):
        return x
    return x[mask.flatten().bool().to(x.device)]
