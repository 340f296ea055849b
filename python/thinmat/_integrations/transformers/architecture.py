"""A model of transformers, from its config."""

import inspect
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from thinmat._checkpoint.files import STEMS
from thinmat._checkpoint.rewrite import Route
from thinmat._integrations.architecture import Architecture
from thinmat._integrations.sparse_inputs import CONFIG_KEY as INPUTS_KEY
from thinmat._integrations.transformers.names import routes_of
from thinmat._models.apply_thresholds import CONFIG_KEY

# For a config that names no class that exists.
USUAL_CLASSES = (
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_MAPPING",
)


def _plain(value: Any) -> Any:
    """Settings as a config takes them, less those that can name a repository of kernels."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes Infinity and NaN
        return float(value["__float__"])
    ends = ("_implementation", "_implementation_internal")
    return {key: _plain(each) for key, each in value.items() if not key.endswith(ends)}


class TransformersArchitecture(Architecture):
    stem = STEMS[0]

    def __init__(self, settings: Mapping[str, Any]) -> None:
        kind = settings.get("model_type")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise ValueError(f"it has the model type {kind!r}, which transformers does not have built in")
        self._settings = settings
        config = self.config()
        named = [getattr(transformers, name, None) for name in config.architectures or ()]
        tables = (getattr(transformers, name) for name in USUAL_CLASSES)
        usual = (table[type(config)] for table in tables if type(config) in table)
        known = [
            each for each in named if inspect.isclass(each) and issubclass(each, transformers.PreTrainedModel)
        ]
        self.kind = known[0] if known else next(usual, None)
        if not inspect.isclass(self.kind):
            raise ValueError(f"transformers has no class for {config.architectures or kind}")
        self.context = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.vocabulary = getattr(config.get_text_config(), "vocab_size", None) or 0

    def config(self) -> Any:
        return transformers.CONFIG_MAPPING[self._settings["model_type"]].from_dict(_plain(self._settings))

    def _own_config(self) -> Any:
        config = self.config()
        return (
            config.get_text_config() if self.kind.config_class is type(config.get_text_config()) else config
        )

    def build(self, dtype: torch.dtype) -> Any:
        return self.kind._from_config(self._own_config(), dtype=dtype)

    def load(
        self, weights: Path | dict[str, torch.Tensor], keys: Collection[str], packing: Any, dtype: torch.dtype
    ) -> tuple[Any, Mapping[str, Any]]:
        config, is_folder = self._own_config(), isinstance(weights, Path)
        if packing:
            config.quantization_config = packing
        for key in (CONFIG_KEY, INPUTS_KEY):  # the commands work on the weights, which these do not change
            vars(config).pop(key, None)
        # Encoders are often saved without the pooler that their class makes by default.
        may_pool = "add_pooling_layer" in inspect.signature(self.kind.__init__).parameters
        parts = {"add_pooling_layer": False} if may_pool and not any("pool" in key for key in keys) else {}
        return self.kind.from_pretrained(  # type: ignore[no-any-return]
            weights if is_folder else None,
            config=config,
            state_dict=None if is_folder else weights,
            dtype=dtype,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that they can be named
            output_loading_info=True,
            **parts,
        )

    def routes(self, model: Any, keys: Iterable[str], names: Collection[str]) -> dict[str, Route]:
        return routes_of(model, keys, names)

    def revert(self, model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return revert_weight_conversion(model, tensors)  # type: ignore[no-any-return]
