"""Tells vLLM which of its layers a checkpoint has packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from thinmat._checkpoint.packed import METHOD, description
from thinmat._integrations.vllm.census import Census
from thinmat._integrations.vllm.method import ThinmatLinearMethod
from thinmat._weights.formats import Format

# Not every model of vLLM's declares these.
USUAL_FUSIONS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class ThinmatConfig(QuantizationConfig):
    def __init__(self, layers: Sequence[str] = ()) -> None:
        super().__init__()
        if not layers:
            raise ValueError("config.json lists no packed layers; `thinmat prune` or `convert` makes them")
        self.layers, self.census = set(layers), Census()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ThinmatConfig":
        return cls(description(config.get("layers", ()), config.get("version", 1))["layers"])

    def get_name(self) -> Any:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(Format.gpu_dtypes)

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """The old names stay. One too many does no harm, since our method also runs dense weights."""
        renamed = hf_to_vllm_mapper.apply_list([f"{name}.weight" for name in self.layers])
        self.layers |= {name.removesuffix(".weight") for name in renamed}

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        parent, dot, own = prefix.rpartition(".")
        sources = (USUAL_FUSIONS | self.packed_modules_mapping).get(own, [])
        is_packed = any(self._lists(parent + dot + each) for each in (own, *sources))
        if is_packed and own == "query_key_value":
            _check_reshaping(prefix, get_current_vllm_config().model_config)
        if isinstance(layer, LinearBase):
            self.census.expect(len(layer.output_partition_sizes), is_packed)
            return ThinmatLinearMethod(self.census) if is_packed else UnquantizedLinearMethod()
        if is_packed or (own == "experts" and any(name.startswith(f"{prefix}.") for name in self.layers)):
            raise ValueError(
                f"{prefix} is packed, and vLLM runs it as a {type(layer).__name__}, not as a linear layer; "
                "leave it dense when you prune"
            )
        return None

    def _lists(self, name: str) -> bool:
        """Either side may lack the base model's prefix, such as "model"."""
        return name in self.layers or name.partition(".")[2] in self.layers or f"model.{name}" in self.layers


def _check_reshaping(name: str, model: Any) -> None:
    """vLLM's own code for these two reshapes every tensor of that layer by heads, even the version."""
    if model.hf_config.model_type in ("bloom", "gpt_neox") and not model.using_transformers_backend():
        raise ValueError(
            f"{name} is packed, and vLLM's own {model.hf_config.model_type} cannot load that; "
            "leave it dense when you prune"
        )
