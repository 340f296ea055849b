"""Hugging Face checkpoints (docs/formats.md). Importing this package does not import transformers."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from torch import nn

from thinmat._checkpoint.destination import Destination

_REGISTRY = "transformers.quantizers.auto"
_QUANTIZER = "thinmat._integrations.transformers.quantizer"


def save_model(model: nn.Module, folder: str | os.PathLike[str], *, force: bool = False) -> None:
    """Saves a Hugging Face model with its packed layers, for `from_pretrained` after `import thinmat`.

    The folder appears whole or not at all. `force` replaces one that already holds a model.
    """
    from thinmat._integrations.transformers.writing import write_model

    with Destination(folder, force) as destination, destination.staging() as staging:
        write_model(model, staging)


def teach_saving(model: nn.Module) -> None:
    """Or `save_pretrained` would write packed layers that `from_pretrained` fills with random numbers."""
    if quantizer := sys.modules.get(_QUANTIZER):  # it is there once any model of transformers is
        quantizer.attach(model)


def _register() -> None:
    try:
        importlib.import_module(_QUANTIZER)
    except (AttributeError, ImportError) as error:  # an old transformers must go on working for other models
        warnings.warn(f"from_pretrained cannot load thinmat checkpoints: {error}", stacklevel=1)


class _RegisterOnImport(importlib.abc.MetaPathFinder):
    """transformers takes seconds to import, so it is taught the format only once someone else imports it."""

    _is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _REGISTRY or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _REGISTRY:
                    _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if _REGISTRY in sys.modules:
    _register()
else:
    sys.meta_path.insert(0, _RegisterOnImport())
