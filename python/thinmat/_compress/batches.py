"""Running a model on a user's data."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from thinmat._backend.private import tree_leaves, tree_map_only

# Token ids [batch, tokens], or any other first argument of the model, or a mapping of keyword arguments.
Batch = torch.Tensor | Mapping[str, Any]
DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")
DECODED_TOKENS = 64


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
    return [dict(batch) if isinstance(batch, Mapping) else batch for batch in batches]


def batches_for(model: nn.Module, data: Iterable[Batch]) -> list[Batch]:
    """An encoder-decoder whose batch feeds only its encoder gets tokens for its decoder too."""
    batches, config = batches_of(data), getattr(model, "config", None)
    if not getattr(config, "is_encoder_decoder", False) or DECODER_INPUTS[0] not in arguments_of(model):
        return batches
    return [_with_decoder_input(model, batch) for batch in batches]


def arguments_of(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def _with_decoder_input(model: Any, batch: Batch) -> Batch:
    """Text is read again by the decoder. For sound or pictures, it reads what the model makes of them."""
    given = dict(batch) if isinstance(batch, Mapping) else {model.main_input_name: batch}
    if any(given.get(name) is not None for name in DECODER_INPUTS):
        return batch
    if (ids := given.get("input_ids")) is not None:
        ids = ids % getattr(model.config.get_text_config(decoder=True), "vocab_size", ids.max() + 1)
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        return given | {"decoder_input_ids": torch.cat([torch.full_like(ids[:, :1], start), ids[:, :-1]], 1)}
    if not model.can_generate():
        raise ValueError(f"a {type(model).__name__} cannot generate, so each batch needs decoder_input_ids")
    context = getattr(model.config, "max_target_positions", None) or 2 * DECODED_TOKENS
    with inferring(model):
        ids = model.generate(
            **moved(given, device_of(model)),
            max_new_tokens=min(DECODED_TOKENS, context // 2),
            do_sample=False,
            num_beams=1,
            return_dict_in_generate=True,
        )["sequences"]
    return given | {"decoder_input_ids": ids}


def tensors_of(module: nn.Module, recurse: bool = True) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(recurse), module.buffers(recurse))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def device_of(module: nn.Module) -> torch.device:
    """Offloaded tensors do not count."""
    return next((each.device for each in tensors_of(module) if not each.is_meta), torch.device("cpu"))


def head_of(model: nn.Module) -> nn.Module | None:
    head: nn.Module | None = getattr(model, "get_output_embeddings", lambda: None)()
    return head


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


@contextlib.contextmanager
def calibrating(model: nn.Module) -> Iterator[None]:
    """No part of the model keeps a cache, and PyTorch's encoder calls its layers instead of fusing them."""
    configs: list[Any] = [each.config for each in model.modules() if hasattr(each, "config")]
    with inferring(model), contextlib.ExitStack() as undo:
        for config in configs:
            if getattr(config, "use_cache", None) is True:
                config.use_cache = False
                undo.callback(setattr, config, "use_cache", True)
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


def run_batch(model: nn.Module, batch: Batch, device: torch.device | None = None, /, **options: Any) -> Any:
    given = moved(dict(batch) if isinstance(batch, Mapping) else batch, device or device_of(model))
    if "use_cache" in arguments_of(model) or (isinstance(given, dict) and "use_cache" in given):
        options = {"use_cache": False} | options
    return model(**given | options) if isinstance(given, dict) else model(given, **options)


def real_tokens(x: torch.Tensor, batch: Batch) -> torch.Tensor:
    """x as [tokens, channels], without the padding that the batch's masks of the same shape mark."""
    rows, kept = x.reshape(-1, x.shape[-1]), []
    for name, mask in batch.items() if isinstance(batch, Mapping) else ():
        if name.endswith(("attention_mask", "key_padding_mask")) and getattr(mask, "ndim", 0) == 2:
            is_real = mask == 0 if name.endswith("key_padding_mask") else mask != 0
            if mask.shape == x.shape[:-1] or (mask.numel(),) == x.shape[:-1]:
                kept.append(is_real.flatten().to(x.device))
            elif mask.T.shape == x.shape[:-1]:  # tokens come before sequences
                kept.append(is_real.T.flatten().to(x.device))
    return rows[torch.stack(kept).all(0)] if kept else rows
