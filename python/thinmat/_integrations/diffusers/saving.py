"""Teaches `save_pretrained` the checkpoint format. A model that never met thinmat passes straight through."""

import copy
import functools
import inspect
from typing import Any

from diffusers.configuration_utils import FrozenDict
from diffusers.models.modeling_utils import ModelMixin

from thinmat._checkpoint import foreign, packed

_save_pretrained = ModelMixin.save_pretrained


@functools.wraps(_save_pretrained)
def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    settings = dict(getattr(model, "config", {}))
    layers, method = packed.savable_layers(model), packed.method_of(settings.pop("quantization_config", None))
    if not layers and method != packed.METHOD:
        return _save_pretrained(model, *args, **kwargs)
    foreign.check_none_left(model, method)
    asked = inspect.signature(_save_pretrained).bind(model, *args, **kwargs).arguments
    if layers and (asked.get("use_flashpack") or not asked.get("safe_serialization", True)):
        raise ValueError("packed layers are saved only as safetensors")

    if layers:
        settings["quantization_config"] = packed.description(list(layers))
    state = model.state_dict()
    state |= {f"{name}.weight": packed.guard(layer.weight.dtype) for name, layer in layers.items()}
    saved = copy.copy(model)  # so that the model keeps its own config and quantizer
    saved._internal_dict, saved.hf_quantizer, saved.state_dict = FrozenDict(settings), None, lambda: state
    return _save_pretrained(saved, *args, **kwargs)


ModelMixin.save_pretrained = save_pretrained  # type: ignore[method-assign]
