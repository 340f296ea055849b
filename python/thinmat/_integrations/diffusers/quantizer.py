"""Teaches `from_pretrained` the checkpoint format."""

import enum
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from thinmat._checkpoint import packed
from thinmat._checkpoint.shards import Shards


class Method(str, enum.Enum):
    THINMAT = packed.METHOD


class ThinmatConfig(QuantizationConfigMixin):
    def __init__(self, version: int = 1, layers: Sequence[str] = (), **_: object) -> None:
        vars(self).update(packed.description(layers, version=version), quant_method=Method.THINMAT)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class ThinmatQuantizer(DiffusersQuantizer):
    requires_calibration = True  # it loads packed checkpoints, and prunes nothing
    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True
    quantization_config: Any
    _shards: Shards | None = None

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._shards = Shards(map(Path, checkpoint_files))
        return [key for key in loaded_keys if not re.search(packed.PARTS_PATTERN, key)]

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if self._shards is None:
            raise RuntimeError("this release of diffusers cannot load packed layers; upgrade diffusers")
        packed.vacate(model, {name: name for name in self.quantization_config.layers}, self._shards)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        packed.fill(model, vars(self).pop("_shards"))
        model.is_quantized = False  # or it would refuse `half` and `float`, which packed layers take
        return model


_quantizers: dict[Any, Any] = AUTO_QUANTIZER_MAPPING
_configs: dict[Any, Any] = AUTO_QUANTIZATION_CONFIG_MAPPING
_quantizers[packed.METHOD], _configs[packed.METHOD] = ThinmatQuantizer, ThinmatConfig
