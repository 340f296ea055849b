"""Teaches `from_pretrained` and `save_pretrained` the checkpoint format.

transformers loads everything but the packed weights, which are then read and packed one at a time.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from thinmat._checkpoint.shards import Shards
from thinmat._models.survey import packed_layers
from thinmat._models.swap import AFTER_SWAP, swapping
from thinmat._nn.sparse import SparseLinear, dense_weight_of
from thinmat._weights.packed import PackedWeight

METHOD = "thinmat"
CHECKPOINT_VERSION = 1


@register_quantization_config(METHOD)
class ThinmatConfig(QuantizationConfigMixin):
    def __init__(self, version: int = CHECKPOINT_VERSION, layers: Sequence[str] = (), **_: object) -> None:
        if version != CHECKPOINT_VERSION:
            raise ValueError(
                f"config.json: quantization_config has version {version!r}, "
                f"and this release reads {CHECKPOINT_VERSION}; upgrade thinmat"
            )
        if not isinstance(layers, list | tuple) or not all(isinstance(name, str) for name in layers):
            raise ValueError("config.json: quantization_config.layers must be a list of names")
        self.quant_method, self.version, self.layers = METHOD, version, list(layers)  # type: ignore[assignment]


class _Vacancy(nn.Module):
    """Stands in for a packed layer while the rest loads. Its tiny weight lands where the real one must."""

    def __init__(self, layer: nn.Module, weight: torch.Tensor, stored_name: str) -> None:
        super().__init__()
        self.shape, self.stored_name = weight.shape, stored_name
        self.weight = nn.Parameter(weight.new_empty(1))
        self.bias: nn.Parameter | None = getattr(layer, "bias", None)


@register_quantizer(METHOD)
class ThinmatQuantizer(HfQuantizer):
    requires_calibration = True  # it loads packed checkpoints, and prunes nothing
    quantization_config: ThinmatConfig

    @property
    def is_trainable(self) -> bool:
        return True  # as a frozen base for adapters

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: Any, *_: object
    ) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        layers = packed_layers(model)
        if fused := [name for name, layer in layers.items() if layer.activation]:
            raise ValueError(f"{fused[0]} has a fused activation, which a checkpoint cannot describe")
        model.config.quantization_config = ThinmatConfig(layers=list(layers))
        # A loader that does not know the format makes up a missing weight, but stops at a misshapen one.
        guards = {
            f"{name}.weight": torch.zeros(1, dtype=layer.weight.dtype) for name, layer in layers.items()
        }
        return model.state_dict() | guards, {}

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """For `device_map="auto"`, a vacancy's one element weighs as much as its packed weight."""
        return self._bytes.get(param_name) or param.element_size()

    def _stored_keys(self, name: str) -> dict[str, str]:
        prefix = f"{name}.weight_"
        return {key.removeprefix(prefix): key for key in self._shards.file_of if key.startswith(prefix)}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if not kwargs.get("checkpoint_files"):
            raise ValueError("a thinmat checkpoint loads from its safetensors files, not from a state dict")
        self._shards = Shards(map(Path, kwargs["checkpoint_files"]))
        self._bytes: dict[str, int] = {}
        modules, base = dict(model.named_modules()), f"{model.base_model_prefix}."
        for stored_name in self.quantization_config.layers:
            # The model may have a head that the saved one lacked, or lack its head.
            names = (stored_name, stored_name.removeprefix(base), base + stored_name)
            name = next((name for name in names if name in modules), None)
            if name is None and not stored_name.startswith(base) and model.base_model is model:
                continue
            if name is None or (weight := dense_weight_of(modules[name])) is None:
                raise ValueError(f"config.json lists the packed layer {stored_name}, which this model lacks")
            if f"{stored_name}.weight" not in self._shards:
                raise ValueError(f"the checkpoint lacks {stored_name}.weight")
            model.set_submodule(name, _Vacancy(modules[name], weight, stored_name))
            self._bytes[f"{name}.weight"] = sum(
                self._shards[key].nbytes for key in self._stored_keys(stored_name).values()
            )
        # Some releases of transformers ignore `dtype` for a tensor whose name changes with the head.
        self._dtypes = {
            name: each.dtype for name, each in model.named_parameters() if name not in self._shards
        }
        ours = [rf"{re.escape(name)}\.weight_" for name in self.quantization_config.layers]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(self._dtypes.get(name, parameter.dtype))
        vacancies = {name: each for name, each in model.named_modules() if isinstance(each, _Vacancy)}
        with swapping(model) as swap:
            for name, vacancy in vacancies.items():
                if vacancy.weight.is_meta:
                    raise ValueError(
                        f"{name} is packed, so it cannot be offloaded; give device_map more room"
                    )
                swap(SparseLinear.from_packed(self._read(vacancy), vacancy.bias).eval(), name)
        del self._shards
        model.is_quantized = False  # or it would refuse `half` and `float`, which packed layers take
        return model

    def _read(self, vacancy: _Vacancy) -> PackedWeight:
        name, like = f"{vacancy.stored_name}.weight", vacancy.weight
        stored = {part: self._shards[key] for part, key in self._stored_keys(vacancy.stored_name).items()}
        try:
            if "values" in stored:
                stored["values"] = stored["values"].to(like.device)
            weight = PackedWeight.from_stored(stored).to(like.dtype)
        except (TypeError, ValueError) as error:
            part = next(
                (part for part in ("version", "mask", "scale", "shape") if part in str(error)), "values"
            )
            raise self._shards.fault(f"{name}_{part}", error) from None
        if weight.shape != vacancy.shape:
            raise self._shards.fault(
                f"{name}_shape", f"it is {list(weight.shape)}; expected {list(vacancy.shape)}"
            )
        assert isinstance(weight, PackedWeight)
        return weight


def attach(model: nn.Module) -> None:
    """Or `save_pretrained` would write packed layers that `from_pretrained` fills with random numbers."""
    each: Any
    for each in model.modules():
        is_plain = isinstance(each, transformers.PreTrainedModel) and not getattr(each, "hf_quantizer", None)
        if is_plain and packed_layers(each):
            each.hf_quantizer = ThinmatQuantizer(ThinmatConfig())


AFTER_SWAP.append(attach)
ThinmatConfig.__module__ = ThinmatQuantizer.__module__ = "thinmat.serialization"
