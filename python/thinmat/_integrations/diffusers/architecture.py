"""A model of diffusers, from its config."""

import inspect
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch

from thinmat._checkpoint.files import STEMS
from thinmat._checkpoint.rewrite import Route
from thinmat._integrations.architecture import Architecture
from thinmat._models.sparse_inputs import set_choice


class DiffusersArchitecture(Architecture):
    stem = STEMS[1]

    def __init__(self, settings: Mapping[str, Any]) -> None:
        diffusers.utils.logging.set_verbosity_error()
        diffusers.utils.logging.disable_progress_bar()
        self._settings, name = settings, settings["_class_name"]
        self.kind = getattr(diffusers, str(name), None)
        if not inspect.isclass(self.kind) or not issubclass(self.kind, diffusers.ModelMixin):
            raise ValueError(f"it is a {name}, which is not a model that diffusers has built in")

    def build(self, dtype: torch.dtype) -> Any:
        return self.kind.from_config(dict(self._settings)).to(dtype)

    def load(
        self, weights: Path | dict[str, torch.Tensor], keys: Collection[str], packing: Any, dtype: torch.dtype
    ) -> tuple[Any, Mapping[str, Any]]:
        if not isinstance(weights, Path):
            raise ValueError("diffusers does not read compressed-tensors; start from the 16-bit model")
        model, loading = self.kind.from_pretrained(
            weights, torch_dtype=dtype, use_safetensors=True, output_loading_info=True
        )
        set_choice(model, {})  # the commands work on the weights, so no layer prunes its inputs
        return model, loading

    def routes(self, model: Any, keys: Any, names: Collection[str]) -> dict[str, Route]:
        renamed = {key: key for key in keys}
        model._fix_state_dict_keys_on_load(renamed)  # the attention layers of early checkpoints
        return {key: Route((name,)) for name, key in renamed.items() if name in names}
