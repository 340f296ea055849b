"""Sparse neural-network kernels for PyTorch that are faster than dense."""

from thinmat import _native, patterns
from thinmat._attention.models import register_attention
from thinmat._attention.operation import attention
from thinmat._block_layout import BlockLayout
from thinmat._block_ops import block_matmul, block_softmax
from thinmat._checkpoint import save_model
from thinmat._gather.calibration import SparsityReport, calibrate_thresholds, measure_sparsity
from thinmat._gather.functions import (
    gated_mlp,
    gather_gemv,
    gather_mlp,
    gather_transposed_gemv,
    threshold_linear,
    threshold_mlp,
)
from thinmat._gather.layers import ThresholdLinear, ThresholdMLP
from thinmat._gather.model import apply_thresholds
from thinmat._gather.selection import select_neurons
from thinmat._gather.thresholds import Thresholds
from thinmat._layer import SparseLinear
from thinmat._linear import linear
from thinmat._model import sparsify
from thinmat._packed import PackedWeight, pack
from thinmat._pruning.layer import prune
from thinmat._pruning.model import prune_model
from thinmat._report import LayerReport, Report
from thinmat._runtime import record_kernels
from thinmat._training_layer import TrainingLinear
from thinmat._training_model import freeze, train_dense, train_sparse

__version__: str = _native.version

__all__ = [
    "BlockLayout",
    "LayerReport",
    "PackedWeight",
    "Report",
    "SparseLinear",
    "SparsityReport",
    "ThresholdLinear",
    "ThresholdMLP",
    "Thresholds",
    "TrainingLinear",
    "apply_thresholds",
    "attention",
    "block_matmul",
    "block_softmax",
    "calibrate_thresholds",
    "freeze",
    "gated_mlp",
    "gather_gemv",
    "gather_mlp",
    "gather_transposed_gemv",
    "linear",
    "measure_sparsity",
    "pack",
    "patterns",
    "prune",
    "prune_model",
    "record_kernels",
    "register_attention",
    "save_model",
    "select_neurons",
    "sparsify",
    "threshold_linear",
    "threshold_mlp",
    "train_dense",
    "train_sparse",
]
