"""`save_pretrained` for packed layers. A model that never met thinmat passes straight through."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from thinmat._checkpoint import foreign, packed
from thinmat._integrations.wrapping import around


def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        return original(model, *args, **kwargs)
    layers, method = (
        packed.savable_layers(model),
        packed.method_of(vars(model.config).get("quantization_config")),
    )
    if not layers and method != packed.METHOD:
        return original(model, *args, **kwargs)
    foreign.check_none_left(model, method)

    saved = copy.copy(model)  # so that the model keeps its own config and quantizer
    saved.config, saved.hf_quantizer = copy.deepcopy(model.config), None
    for config in (saved.config, saved.config.get_text_config()):
        for stale in foreign.CONFIG_KEYS:
            vars(config).pop(stale, None)
    # By name from here on, as other wrappers of this call expect.
    kwargs |= zip(list(inspect.signature(original).parameters)[1:], args, strict=False)
    state = dict(kwargs.get("state_dict") or model.state_dict())
    names = [name for name in layers if f"{name}.weight_values" in state]
    if len(names) < sum(key.endswith(".weight_values") for key in state):
        raise ValueError("the state dict names its packed layers otherwise than the model does")
    state |= {
        packed.dense_key(name, layers[name].weight): packed.guard(layers[name].weight) for name in names
    }
    experts = [name for name in names if name in state]
    names = [name for name in names if name not in state]
    stems = _original_names(model, state, names) if kwargs.get("save_original_format", True) else None
    if names or experts:
        saved.config.quantization_config = packed.description(stems or names, experts)
    kwargs.update(state_dict=state, save_original_format=stems is not None)
    return original(saved, **kwargs)


@around("transformers.modeling_utils", "revert_weight_conversion")
def _revert(original: Callable[..., Any], model: Any, state: dict[str, torch.Tensor]) -> Any:
    """Packed stacks keep the model's names, where dense ones would be cut into their experts."""
    stacks = {key: each for key, each in state.items() if packed.stack_of(key, state)}
    rest = {key: each for key, each in state.items() if key not in stacks} if stacks else state
    return original(model, rest) | stacks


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
