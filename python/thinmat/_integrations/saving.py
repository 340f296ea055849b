"""Saving a model of transformers or diffusers, with its packed layers."""

import importlib
import os
import warnings
from typing import Any

from torch import nn

from thinmat._backend.imports import after_import


def save_model(model: nn.Module, folder: str | os.PathLike[str], *, force: bool = False) -> None:
    """Saves a model of transformers or diffusers, for `from_pretrained` after `import thinmat`.

    Unlike with `save_pretrained`, the model appears whole or not at all. `force` replaces a model that the
    folder already holds. Other files there are never touched.
    """
    from safetensors import SafetensorError

    from thinmat._checkpoint import shards
    from thinmat._checkpoint.destination import Destination

    if not {"PreTrainedModel", "ModelMixin"} & {kind.__name__ for kind in type(model).__mro__}:
        raise TypeError(f"model is a {type(model).__name__}; expected a model of transformers or diffusers")
    savable: Any = model
    with Destination(folder, force) as destination, destination.staging() as staging:
        try:
            savable.save_pretrained(staging, max_shard_size=shards.SHARD_BYTES)
        except SafetensorError as error:
            raise OSError(f"cannot write the weights: {error}") from None


def _teach(library: str, trigger: str, module: str) -> None:
    """Once the library has imported `trigger`, our `module` adds the format to it."""

    def act(_: object) -> None:
        try:
            importlib.import_module(f"thinmat._integrations.{library}.{module}")
        except (AttributeError, ImportError) as error:  # an old release must go on working for other models
            warnings.warn(f"{library} cannot save or load packed layers: {error}", stacklevel=1)

    after_import(f"{library}.{trigger}", act)


_teach("transformers", "quantizers.auto", "quantizer")
_teach("transformers", "modeling_utils", "saving")
_teach("diffusers", "quantizers.auto", "quantizer")
_teach("diffusers", "models.modeling_utils", "saving")
