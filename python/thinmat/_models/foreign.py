"""8-bit layers that transformers loaded through compressed-tensors."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from thinmat._backend.private import own_parameter
from thinmat._models.survey import Obstacle, survey
from thinmat._models.swap import swapping
from thinmat._nn.sparse import SparseLinear
from thinmat._weights.packed import pack

VALUE_DTYPES = {"float": torch.float8_e4m3fn, "int": torch.int8}


def quantized_layers(model: nn.Module) -> list[str]:
    return [
        name
        for name, each in model.named_modules()
        if "quantization_scheme" in vars(each) or own_parameter(each, "weight_scale") is not None
    ]


def pack_quantized(model: Any, skip: Iterable[str], include: Iterable[str]) -> None:
    """Packs those that are 2:4, with their very own values and scales. Activations are no longer rounded."""
    if not isinstance(model, nn.Module) or not (before := quantized_layers(model)):
        return
    with swapping(model) as swap:
        for site in survey(model, skip, include):
            layer: Any = model.get_submodule(site.name)
            scheme = getattr(vars(layer).get("quantization_scheme"), "weights", None)
            if scheme is None or scheme.num_bits != 8 or not scheme.symmetric:
                continue
            if site.reason(Obstacle.SKIPPED, Obstacle.PROTECTED, Obstacle.READ_BY_PARENT, Obstacle.HOOKED):
                continue
            dtype = VALUE_DTYPES[getattr(scheme.type, "value", scheme.type)]
            x_dtype = getattr(model, "dtype", layer.weight_scale.dtype)
            with contextlib.suppress(TypeError, ValueError):  # it is not 2:4, or has a scale for each group
                weight = pack(layer.weight.data, dtype=dtype, scale=layer.weight_scale.data, x_dtype=x_dtype)
                swap(SparseLinear.from_packed(weight, layer.bias).train(layer.training), *site.names)
    if not (left := quantized_layers(model)):
        _forget_quantization(model)
    elif left != before and (quantizer := getattr(model, "hf_quantizer", None)):
        quantizer.is_serializable = bool  # which gives False: its config no longer describes every layer


def _forget_quantization(model: Any) -> None:
    if hook := vars(model).pop("ct_decompress_hook", None):
        hook.remove()
    vars(model).pop("hf_quantizer", None)
    for module in model.modules():
        if "is_quantized" in vars(module):
            module.is_quantized = False
        if hasattr(vars(module).get("config"), "quantization_config"):
            del module.config.quantization_config
