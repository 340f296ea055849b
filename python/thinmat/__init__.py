"""Sparse neural-network kernels for PyTorch that are faster than dense."""

from thinmat import _launch, patterns, serialization  # noqa: F401
from thinmat._backend import _native
from thinmat._backend.runtime import record_kernels
from thinmat._bench.compare import compare
from thinmat._bench.sparsify_inputs import InputReport, sparsify_inputs
from thinmat._compress.comparison import Comparison, Score
from thinmat._compress.prune.layer import prune
from thinmat._compress.prune.model import prune_model
from thinmat._compress.recover.model import recover
from thinmat._compress.recover.result import Recovery
from thinmat._compress.thresholds import SparsityReport, calibrate_thresholds, measure_sparsity
from thinmat._integrations.attention import sparsify_attention
from thinmat._integrations.generate import generate
from thinmat._integrations.saving import save_model
from thinmat._integrations.transformers.attention import register_attention
from thinmat._models.apply_thresholds import apply_thresholds
from thinmat._models.attention import AttentionReport
from thinmat._models.densify import densify
from thinmat._models.report import LayerReport, Report
from thinmat._models.sparsify import sparsify
from thinmat._models.thresholds import Thresholds
from thinmat._models.training import freeze, train_dense, train_sparse
from thinmat._nn.grouped import GroupedLinear
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.sparse_inputs import SparseInputLinear
from thinmat._nn.threshold import ThresholdLinear, ThresholdMLP
from thinmat._nn.training import TrainingLinear
from thinmat._ops.attention import attention
from thinmat._ops.auto_attention import AttentionStats, auto_attention
from thinmat._ops.block import block_matmul, block_softmax
from thinmat._ops.experts import expert_mlp
from thinmat._ops.gather.functions import (
    gated_mlp,
    gather_gemv,
    gather_mlp,
    gather_transposed_gemv,
    threshold_linear,
    threshold_mlp,
)
from thinmat._ops.gather.selection import select_neurons
from thinmat._ops.grouped import grouped_linear
from thinmat._ops.joined import gated_linear, joined_linear
from thinmat._ops.linear import linear
from thinmat._ops.quantize import quantize
from thinmat._ops.select_blocks import select_blocks
from thinmat._ops.sparse_inputs import sparse_input_linear
from thinmat._weights.layout import BlockLayout
from thinmat._weights.packed import PackedWeight, pack

__version__: str = _native.version

__all__ = [
    "AttentionReport",
    "AttentionStats",
    "BlockLayout",
    "Comparison",
    "GroupedLinear",
    "InputReport",
    "LayerReport",
    "PackedWeight",
    "Recovery",
    "Report",
    "Score",
    "SparseInputLinear",
    "SparseLinear",
    "SparsityReport",
    "ThresholdLinear",
    "ThresholdMLP",
    "Thresholds",
    "TrainingLinear",
    "apply_thresholds",
    "attention",
    "auto_attention",
    "block_matmul",
    "block_softmax",
    "calibrate_thresholds",
    "compare",
    "densify",
    "expert_mlp",
    "freeze",
    "gated_linear",
    "gated_mlp",
    "gather_gemv",
    "gather_mlp",
    "gather_transposed_gemv",
    "generate",
    "grouped_linear",
    "joined_linear",
    "linear",
    "measure_sparsity",
    "pack",
    "patterns",
    "prune",
    "prune_model",
    "quantize",
    "record_kernels",
    "recover",
    "register_attention",
    "save_model",
    "select_blocks",
    "select_neurons",
    "serialization",
    "sparse_input_linear",
    "sparsify",
    "sparsify_attention",
    "sparsify_inputs",
    "threshold_linear",
    "threshold_mlp",
    "train_dense",
    "train_sparse",
]

# Pickles then hold public names, so the modules behind them may move.
for _each in map(globals().get, __all__):
    if isinstance(_each, type) and "._" in _each.__module__:
        _each.__module__ = __name__
