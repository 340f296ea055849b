"""Tells vLLM which of its layers a checkpoint has packed."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from thinmat._checkpoint.packed import METHOD, description
from thinmat._integrations.vllm.census import Census
from thinmat._integrations.vllm.experts import ThinmatMoEMethod
from thinmat._integrations.vllm.method import ThinmatLinearMethod
from thinmat._weights.formats import Format

# Not every model of vLLM's declares these.
USUAL_FUSIONS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class ThinmatConfig(QuantizationConfig):
    def __init__(self, layers: Sequence[str] = (), experts: Sequence[str] = ()) -> None:
        super().__init__()
        if not layers and not experts:
            raise ValueError("config.json lists no packed layers; `thinmat prune` or `convert` makes them")
        self.layers, self.census = set(layers), Census()
        self.stems = {stem: stem for stem in experts}  # of stacks in the files, by what vLLM may call them

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ThinmatConfig":
        checked = description(**config)
        return cls(checked["layers"], checked.get("experts", ()))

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
        for name, stem in list(self.stems.items()):
            self.stems |= dict.fromkeys(hf_to_vllm_mapper.apply_list([name]), stem)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, RoutedExperts) and (stems := self._stacks_of(prefix)):
            self.census.expect(len(stems), is_packed=True)
            return ThinmatMoEMethod(layer, stems, self.census)
        parent, dot, own = prefix.rpartition(".")
        sources = (USUAL_FUSIONS | self.packed_modules_mapping).get(own, [])
        is_packed = any(_spellings(parent + dot + each) & self.layers for each in (own, *sources))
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

    def _stacks_of(self, prefix: str) -> list[str]:
        """The two libraries name a block's experts differently, but agree on the block."""
        blocks = _spellings(_block_of(prefix))
        stems = {stem for name, stem in self.stems.items() if _block_of(name) in blocks}
        if len(stems) not in (0, 2):
            raise ValueError(
                f"{min(stems)} is packed, and vLLM needs both of a block's stacks packed, or neither"
            )
        return sorted(stems, key=lambda stem: stem.endswith(".down_proj"))


def _spellings(name: str) -> set[str]:
    """Either side may lack the base model's prefix, such as "model"."""
    return {name, name.partition(".")[2], f"model.{name}"}


def _block_of(name: str) -> str:
    """Up to its last number."""
    return re.sub(r"(\.[^.\d][^.]*)+$", "", name)


def _check_reshaping(name: str, model: Any) -> None:
    """vLLM's own code for these two reshapes every tensor of that layer by heads, even the version."""
    if model.hf_config.model_type in ("bloom", "gpt_neox") and not model.using_transformers_backend():
        raise ValueError(
            f"{name} is packed, and vLLM's own {model.hf_config.model_type} cannot load that; "
            "leave it dense when you prune"
        )
