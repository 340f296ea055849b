"""Hugging Face checkpoints (docs/formats.md). Importing this package does not import transformers."""

import importlib
import os
import warnings

from torch import nn

from thinmat._backend.imports import after_import


def save_model(model: nn.Module, folder: str | os.PathLike[str], *, force: bool = False) -> None:
    """Saves a Hugging Face model with its packed layers, for `from_pretrained` after `import thinmat`.

    The folder appears whole or not at all. `force` replaces one that already holds a model.
    """
    from thinmat._checkpoint.destination import Destination
    from thinmat._integrations.transformers.writing import write_model

    with Destination(folder, force) as destination, destination.staging() as staging:
        write_model(model, staging)


def _register(_: object) -> None:
    try:
        importlib.import_module(f"{__name__}.quantizer")
    except (AttributeError, ImportError) as error:  # an old transformers must go on working for other models
        warnings.warn(f"from_pretrained cannot load thinmat checkpoints: {error}", stacklevel=1)


after_import("transformers.quantizers.auto", _register)
