"""Teaches `save_pretrained` the checkpoint format.

Layers may be packed through any part of a model, or by hand, and only this call sees the whole of it. A model
that never met thinmat passes straight through.
"""

import copy
import functools
import inspect
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import PreTrainedModel

from thinmat._checkpoint import foreign, packed

_save_pretrained = PreTrainedModel.save_pretrained


@functools.wraps(_save_pretrained)
def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        return _save_pretrained(model, *args, **kwargs)
    layers, method = (
        packed.savable_layers(model),
        packed.method_of(vars(model.config).get("quantization_config")),
    )
    if not layers and method != packed.METHOD:
        return _save_pretrained(model, *args, **kwargs)
    foreign.check_none_left(model, method)

    saved = copy.copy(model)  # so that the model keeps its own config and quantizer
    saved.config, saved.hf_quantizer = copy.deepcopy(model.config), None
    for config in (saved.config, saved.config.get_text_config()):
        for stale in foreign.CONFIG_KEYS:
            vars(config).pop(stale, None)
    call = inspect.signature(_save_pretrained).bind(saved, *args, **kwargs)
    state = dict(call.arguments.get("state_dict") or model.state_dict())
    names = [name for name in layers if f"{name}.weight_values" in state]
    state |= {f"{name}.weight": packed.guard(layers[name].weight.dtype) for name in names}
    stems = _original_names(model, state, names) if call.arguments.get("save_original_format", True) else None
    if names:
        saved.config.quantization_config = packed.description(stems or names)
    call.arguments.update(state_dict=state, save_original_format=stems is not None)
    return _save_pretrained(*call.args, **call.kwargs)


def _original_names(model: Any, state: dict[str, torch.Tensor], layers: list[str]) -> list[str] | None:
    """What the layers are called in the architecture's first checkpoints. None if there they were joined."""
    own = {name: packed.parts_of(state, name) for name in layers}
    tensors = {f"{name}.weight_{part}": each for name in layers for part, each in own[name].items()}
    tensors |= {f"{name}.weight": state[f"{name}.weight"] for name in layers}
    try:
        renamed = revert_weight_conversion(model, tensors)
    except Exception:  # of many kinds, where a conversion meets what is no dense matrix
        return None
    key_of = {id(tensor): key for key, tensor in renamed.items()}
    stems = [key_of.get(id(state[f"{name}.weight"]), "").removesuffix(".weight") for name in layers]
    stay_together = all(
        key_of.get(id(tensor)) == f"{stem}.weight_{part}"
        for name, stem in zip(layers, stems, strict=True)
        for part, tensor in own[name].items()
    )
    return stems if stay_together else None


PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]
