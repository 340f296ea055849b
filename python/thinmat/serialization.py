"""The names that pickles hold (docs/reference/formats.md). Programs have no need to call them."""

import importlib
import sys
import types
from typing import Any

import torch

from thinmat._compress.thresholds import SparsityReport
from thinmat._models.fusion import restore_module
from thinmat._models.report import LayerReport, Report
from thinmat._models.thresholds import Thresholds
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.threshold import ThresholdLinear, ThresholdMLP, arrange_weights
from thinmat._nn.training import TrainingLinear
from thinmat._weights.layout import restore_layout
from thinmat._weights.packed import restore_weight
from thinmat.compat._semi_structured import restore_semi_structured

__all__ = ["arrange_weights", "restore_layout", "restore_module", "restore_semi_structured", "restore_weight"]


def __getattr__(name: str) -> Any:
    """A packed model of transformers holds these two, which cannot exist before transformers is imported."""
    if name not in ("ThinmatConfig", "ThinmatQuantizer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("thinmat._integrations.transformers.quantizer"), name)


# What the first release's pickles name instead, by module.
_FIRST_NAMES: dict[str, dict[str, Any]] = {
    "_block_layout": {"restore": restore_layout},
    "_checkpoint.quantizer": {"__getattr__": __getattr__},
    "_gather": {},
    "_gather.calibration": {"SparsityReport": SparsityReport},
    "_gather.layers": {
        "ThresholdLinear": ThresholdLinear,
        "ThresholdMLP": ThresholdMLP,
        "_restore_layout": arrange_weights,
    },
    "_gather.thresholds": {"Thresholds": Thresholds},
    "_layer": {"SparseLinear": SparseLinear},
    "_packed": {"restore": restore_weight},
    "_report": {"LayerReport": LayerReport, "Report": Report},
    "_training_layer": {"TrainingLinear": TrainingLinear},
    "compat._semi_structured": {"restore": restore_semi_structured},
}


def _from_deepspeed(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    package = importlib.import_module("thinmat.compat.deepspeed")
    return getattr(package, name, None) or getattr(package.sparse_attention_utils, name)


_FIRST_NAMES |= {
    f"compat.deepspeed.{each}": {"__getattr__": _from_deepspeed}
    for each in ("_attention", "_configs", "_utils")
}

for _each in (arrange_weights, restore_layout, restore_module, restore_semi_structured, restore_weight):
    _each.__module__ = __name__
for _path, _names in ((f"thinmat.{path}", names) for path, names in _FIRST_NAMES.items()):
    vars(sys.modules.setdefault(_path, types.ModuleType(_path))).update(_names)
    if _restore := _names.get("restore"):  # these only validate tensors, so weights_only may call them
        torch.serialization.add_safe_globals([_restore, (_restore, f"{_path}.restore")])
