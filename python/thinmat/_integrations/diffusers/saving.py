"""`save_pretrained` for packed layers. A model that never met thinmat passes straight through."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from diffusers.configuration_utils import FrozenDict

from thinmat._checkpoint import foreign, packed


def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    settings = dict(getattr(model, "config", {}))
    layers, method = packed.savable_layers(model), packed.method_of(settings.pop("quantization_config", None))
    if not layers and method != packed.METHOD:
        return original(model, *args, **kwargs)
    foreign.check_none_left(model, method)
    asked = inspect.signature(original).bind(model, *args, **kwargs).arguments
    if layers and (asked.get("use_flashpack") or not asked.get("safe_serialization", True)):
        raise ValueError("packed layers are saved only as safetensors")

    if layers:
        settings["quantization_config"] = packed.description(list(layers))
    guards = {f"{name}.weight": packed.guard(layer.weight) for name, layer in layers.items()}
    saved = copy.copy(model)  # so that the model keeps its own config and quantizer
    saved._internal_dict, saved.hf_quantizer = FrozenDict(settings), None
    with model.register_state_dict_post_hook(lambda _, state, *__: state.update(guards)):
        return original(saved, *args, **kwargs)
