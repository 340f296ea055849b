"""Sparse neural-network kernels for PyTorch that are faster than dense."""

from thinmat import _native, patterns
from thinmat._block_layout import BlockLayout
from thinmat._block_ops import block_matmul, block_softmax
from thinmat._layer import SparseLinear
from thinmat._linear import linear
from thinmat._model import prune_model, sparsify
from thinmat._packed import PackedWeight, pack
from thinmat._prune import prune
from thinmat._report import LayerReport, Report
from thinmat._runtime import record_kernels

__version__: str = _native.version

__all__ = [
    "BlockLayout",
    "LayerReport",
    "PackedWeight",
    "Report",
    "SparseLinear",
    "block_matmul",
    "block_softmax",
    "linear",
    "pack",
    "patterns",
    "prune",
    "prune_model",
    "record_kernels",
    "sparsify",
]
