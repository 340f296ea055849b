"""Saving a model of transformers or diffusers, with its packed layers."""

import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from thinmat._backend.imports import after_import
from thinmat._integrations.wrapping import around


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


def _teach(library: str, module: str, save_pretrained: str) -> None:
    """Layers may be packed through any part of a model, or by hand, and only its own save sees all of it."""

    def ours(name: str) -> Any:
        return importlib.import_module(f"thinmat._integrations.{library}.{name}")

    def register(_: object) -> None:
        try:
            ours("quantizer")
        except (AttributeError, ImportError) as error:  # an old release must go on working for other models
            warnings.warn(f"{library} cannot load thinmat checkpoints: {error}", stacklevel=1)

    @around(f"{library}.{module}", save_pretrained)
    def save(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return ours("saving").save_pretrained(original, model, *args, **kwargs)

    after_import(f"{library}.quantizers.auto", register)


_teach("transformers", "modeling_utils", "PreTrainedModel.save_pretrained")
_teach("diffusers", "models.modeling_utils", "ModelMixin.save_pretrained")
