"""Sparse neural-network kernels for PyTorch that are faster than dense."""

from thinmat import _native
from thinmat._layer import SparseLinear
from thinmat._linear import linear
from thinmat._model import prune_model, sparsify
from thinmat._packed import PackedWeight, pack
from thinmat._prune import prune
from thinmat._report import LayerReport, Report
from thinmat._runtime import record_kernels
from thinmat._training_layer import TrainingLinear
from thinmat._training_model import freeze, train_dense, train_sparse

__version__: str = _native.version

__all__ = [
    "LayerReport",
    "PackedWeight",
    "Report",
    "SparseLinear",
    "TrainingLinear",
    "freeze",
    "linear",
    "pack",
    "prune",
    "prune_model",
    "record_kernels",
    "sparsify",
    "train_dense",
    "train_sparse",
]
