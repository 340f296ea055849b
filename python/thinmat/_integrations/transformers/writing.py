"""Saving a Hugging Face model, packed or dense."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers.pytorch_utils import Conv1D

from thinmat._integrations.transformers.quantizer import ThinmatConfig, ThinmatQuantizer
from thinmat._models.survey import packed_layers
from thinmat._models.swap import swapping
from thinmat._weights.packed import PackedWeight

SHARD_SIZE = "5GB"


def write_model(model: Any, folder: Path) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; expected a model of transformers")
    layers = packed_layers(model)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, PackedWeight) and name.removesuffix(".weight") not in layers:
            raise TypeError(
                f"{name} is packed, but not in a SparseLinear; pack the model with thinmat.sparsify"
            )
    saved: Any = copy.copy(model)  # saving changes the config, and reads the quantizer
    saved.config = copy.deepcopy(model.config)
    for stale in ("quantization_config", "compression_config"):
        vars(saved.config).pop(stale, None)
    saved.hf_quantizer = ThinmatQuantizer(ThinmatConfig()) if layers else None
    try:
        # Packed layers are found by their modules' names, so those must not be turned into older ones.
        saved.save_pretrained(folder, max_shard_size=SHARD_SIZE, save_original_format=not layers)
    except SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from None


def unpack_model(model: Any) -> None:
    """Turns each packed layer back into the dense layer that its architecture has there."""
    if not (layers := packed_layers(model)):
        return
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config))
    with swapping(model) as swap:
        for name in list(layers):
            packed, dense = layers.pop(name), skeleton.get_submodule(name)
            weight = packed.weight.unpack()
            dense.weight = nn.Parameter(weight.T.contiguous() if isinstance(dense, Conv1D) else weight)
            dense.bias = packed.bias
            swap(dense.train(packed.training), name)
