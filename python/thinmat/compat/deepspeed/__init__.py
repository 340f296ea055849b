"""DeepSpeed's sparse attention: import this in place of `deepspeed.ops.sparse_attention`."""

from thinmat.compat.deepspeed._attention import BertSparseSelfAttention, SparseSelfAttention
from thinmat.compat.deepspeed._configs import (
    BigBirdSparsityConfig,
    BSLongformerSparsityConfig,
    DenseSparsityConfig,
    FixedSparsityConfig,
    LocalSlidingWindowSparsityConfig,
    SparsityConfig,
    VariableSparsityConfig,
)
from thinmat.compat.deepspeed._utils import SparseAttentionUtils
from thinmat.compat.deepspeed.matmul import MatMul
from thinmat.compat.deepspeed.softmax import Softmax

__all__ = [
    "BSLongformerSparsityConfig",
    "BertSparseSelfAttention",
    "BigBirdSparsityConfig",
    "DenseSparsityConfig",
    "FixedSparsityConfig",
    "LocalSlidingWindowSparsityConfig",
    "MatMul",
    "Softmax",
    "SparseAttentionUtils",
    "SparseSelfAttention",
    "SparsityConfig",
    "VariableSparsityConfig",
]

# Pickles then hold public names, so the modules behind them may move.
for _each in map(globals().get, __all__):
    if isinstance(_each, type) and "._" in _each.__module__:
        _each.__module__ = __name__
