"""Teaches `from_pretrained` the checkpoint format.

transformers loads everything but the packed weights, which are then read and packed one at a time.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from thinmat._checkpoint import packed
from thinmat._checkpoint.shards import Shards


@register_quantization_config(packed.METHOD)
class ThinmatConfig(QuantizationConfigMixin):
    layers: list[str]
    experts: Sequence[str] = ()

    def __init__(
        self, version: int = 1, layers: Sequence[str] = (), experts: Sequence[str] = (), **_: object
    ) -> None:
        vars(self).update(packed.description(layers, experts, version))


@register_quantizer(packed.METHOD)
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

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """For `device_map="auto"`, a vacancy's one element weighs as much as its packed weight."""
        return self._bytes.get(param_name) or param.element_size()

    def _stems(self, model: Any, stems: Sequence[str], end: str) -> dict[str, str]:
        """Each one's name in this model, and in the files. When dense, its tensor's name has this `end`."""
        from thinmat._integrations.transformers.names import routes_of  # transformers is still importing this

        listed = [stem + end for stem in stems]
        parts = (key for key in self._shards if key.endswith(".weight_values"))
        found = [key.removesuffix(".weight_values") + end for key in parts]
        routes = routes_of(model, {*listed, *found}, model.state_dict().keys())
        stored_as = {routes[key].names[0]: key for key in found if key in routes}
        # Another class may lack the saved one's head or tower, as it may with dense weights.
        is_other_class = type(model).__name__ not in (model.config.architectures or ())
        may_lack_some = is_other_class and bool(stored_as or model.base_model is model)
        names = {}
        for key in listed:
            if key in routes or not may_lack_some:
                name = routes[key].names[0] if key in routes else key
                names[name.removesuffix(end)] = stored_as.get(name, key).removesuffix(end)
        return names

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if not kwargs.get("checkpoint_files"):
            raise ValueError("a thinmat checkpoint loads from its safetensors files, not from a state dict")
        self._shards = Shards(map(Path, kwargs["checkpoint_files"]))
        layers = self._stems(model, self.quantization_config.layers, ".weight")
        stacks = self._stems(model, self.quantization_config.experts, "")
        packed.vacate(model, layers, self._shards)
        self._stacks = packed.vacate_stacks(model, stacks, self._shards)
        self._bytes = {
            name: sum(each.nbytes for each in packed.parts_of(self._shards, stem).values())
            for name, stem in ({f"{name}.weight": stem for name, stem in layers.items()} | stacks).items()
        }
        # Some releases of transformers ignore `dtype` for a tensor whose name changes as it loads.
        kept_precise = (*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ()))
        self._dtypes = {
            name: each.dtype
            for name, each in model.named_parameters()
            if name not in self._shards and not any(part in name for part in kept_precise)
        }
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, packed.PARTS_PATTERN}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(self._dtypes.get(name, parameter.dtype))
        packed.fill(model, self._shards, self._stacks)
        # transformers saves by the conversions that it used, and a dense stack needs its own
        if self._stacks:
            model._weight_conversions = None
        del self._shards, self._stacks
        for module in model.modules():
            if "is_quantized" in vars(module):
                module.is_quantized = False  # or it would refuse `half` and `float`, which packed layers take
        return model


ThinmatConfig.__module__ = ThinmatQuantizer.__module__ = "thinmat.serialization"
