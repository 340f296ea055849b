"""DeepSpeed's sparse attention: import this in place of `deepspeed.ops.sparse_attention`."""

from thinmat.compat.deepspeed.bert_sparse_self_attention import BertSparseSelfAttention
from thinmat.compat.deepspeed.matmul import MatMul
from thinmat.compat.deepspeed.softmax import Softmax
from thinmat.compat.deepspeed.sparse_attention_utils import SparseAttentionUtils
from thinmat.compat.deepspeed.sparse_self_attention import SparseSelfAttention
from thinmat.compat.deepspeed.sparsity_config import (
    BigBirdSparsityConfig,
    BSLongformerSparsityConfig,
    DenseSparsityConfig,
    FixedSparsityConfig,
    LocalSlidingWindowSparsityConfig,
    SparsityConfig,
    VariableSparsityConfig,
)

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
