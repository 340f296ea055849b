"""The layer that `sparsify_inputs` makes of a dense one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from thinmat._nn.kinds import Origin, dense_weight_of
from thinmat._ops.masked import dense_product
from thinmat._ops.sparse_inputs import sparse_input_linear
from thinmat._ops.transposable import compute_dtype

# From about this many tokens, the faster product repays pruning them, and multiplying a prompt's ends apart.
LEAST_TOKENS = {"cpu": 256, "cuda": 2048}
# On a GPU, pruning a token takes as long as about 1,024 outputs save. The other outputs' multiply-adds must
# repay the extra launches too, as those of 4096 x 4096 do from 2,048 tokens.
PRUNING_OUTPUTS, LEAST_GPU_OUTPUTS, LEAST_GPU_WORK = 1024, 1536, 3072 * 4096 * 2048


def least_tokens(min_tokens: int | None, weight: Tensor) -> int:
    """`weight` is [out, in]."""
    if min_tokens or not weight.is_cuda:
        return min_tokens or LEAST_TOKENS["cpu"]
    outputs, inputs = weight.shape
    return max(LEAST_TOKENS["cuda"], LEAST_GPU_WORK // max((outputs - PRUNING_OUTPUTS) * inputs, 1))


def importance_of(layer: nn.Module) -> Tensor:
    """Dropping an input costs the layer's result that input times the norm of its column."""
    weight = dense_weight_of(layer)
    assert weight is not None
    with torch.inference_mode(False):  # it may later be saved for a backward pass
        norms: Tensor = torch.linalg.vector_norm(weight.detach(), dim=0, dtype=torch.float32)
    return norms


class SparseInputLinear(nn.Linear):
    """An nn.Linear in whose long calls each token drops two of each four inputs. The weight stays dense.

    `sparsify_inputs` makes it. A call is long if it has `min_tokens` tokens, where None stands for a number
    that suits the device and the layer's size. `dense_tokens` counts those at the start and at the end of
    each sequence that are not pruned; if there are any, each sequence must be long by itself. Sequences of
    one token never are.
    """

    origin: Origin  # the layer that `densify` gives back
    is_transposed = False  # it was a Conv1D
    min_tokens: int | None = None
    dense_tokens: tuple[int, int] = (0, 0)
    _importance: Tensor  # no buffer, which `half` would round

    def forward(self, input: Tensor) -> Tensor:
        return self._product(input) if self._prunes(input) else dense_product(input, self._matrix, self.bias)

    @property
    def _matrix(self) -> Tensor:
        return self.weight.t() if self.is_transposed else self.weight

    def _product(self, x: Tensor, gate: Tensor | None = None, activation: str | None = None) -> Tensor:
        operands = x, self._matrix, self.bias, self._importance
        return sparse_input_linear(
            *operands, gate=gate, input_activation=activation, dense_tokens=self.dense_tokens
        )

    def _prunes(self, x: Tensor) -> bool:
        if x.dim() < 2 or x.shape[-2] < 2 or (x.is_cuda and compute_dtype(x) == torch.float32):
            return False
        least = least_tokens(self.min_tokens, self._matrix)
        return x.shape[-2] >= least if any(self.dense_tokens) else x.numel() >= least * self.in_features

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, min_tokens={self.min_tokens}, dense_tokens={self.dense_tokens}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SparseInputLinear":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if not self.weight.is_meta:
            self._importance = self._importance.to(self.weight.device)
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(*arguments)  # type: ignore[no-untyped-call]
        self._importance = importance_of(self)
