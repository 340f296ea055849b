"""The interface of torchao 0.18's `torchao.sparsity`, and PyTorch's `to_sparse_semi_structured`.

Unlike torchao, training ranks by magnitude and not by signed value. Any shape works, and so does the CPU.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from thinmat._backend.checks import check_float_tensor
from thinmat._compress.prune.layer import prune
from thinmat._models.reads import read_layers
from thinmat._models.swap import swapping
from thinmat._nn.kinds import stale_weight
from thinmat._nn.training import TrainingLinear, share_parameters
from thinmat._ops.transposable import compute_dtype, prune_operand
from thinmat._weights.masks import check_block
from thinmat._weights.packed import PackedWeight, pack
from thinmat.compat._semi_structured import SparseSemiStructuredTensor, Sparsified, to_sparse_semi_structured

__all__ = [
    "SemiSparseActivationLinear",
    "SemiSparseLinear",
    "SparseSemiStructuredTensor",
    "apply_fake_sparsity",
    "block_sparse_weight",
    "semi_sparse_weight",
    "semi_structured_sparsify",
    "sparsify_",
    "swap_linear_with_semi_sparse_linear",
    "swap_semi_sparse_linear_with_linear",
    "to_sparse_semi_structured",
]

_Filter = Callable[[nn.Module, str], bool]
_ALGORITHMS = ("", "largest_values_greedy", "largest_abs_values_greedy")


class _SemiSparse(TrainingLinear):
    @classmethod
    def from_dense(cls, linear: nn.Linear, **settings: Any) -> Any:  # type: ignore[override]
        return share_parameters(linear, cls, **settings)

    @classmethod
    def to_dense(cls, semi_sparse_linear: nn.Linear) -> nn.Linear:
        """An nn.Linear around the very same parameters, which are not pruned."""
        return share_parameters(semi_sparse_linear, nn.Linear)


class SemiSparseLinear(_SemiSparse):
    """Prunes its weight to transposable 2:4 at every call."""


class SemiSparseActivationLinear(_SemiSparse):
    """Prunes each token of its input to 2:4 on its own, so that none learns of another."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, sparse="activations", **settings)


def swap_linear_with_semi_sparse_linear(model: nn.Module, config: Mapping[str, type[TrainingLinear]]) -> None:
    """`config` maps a layer's full name to its new class. A name that cannot be swapped gets a warning."""
    modules = dict(model.named_modules(remove_duplicate=False))
    swaps = {
        name: kind.from_dense(modules[name])
        for name, kind in config.items()
        if name and _is_linear(modules.get(name))
    }
    if ignored := [name for name in config if name not in swaps]:
        warnings.warn(f"these stay dense, since they are no plain linear layers: {ignored}", stacklevel=2)
    with swapping(model) as swap:
        for name, layer in swaps.items():
            swap(layer, name)


def swap_semi_sparse_linear_with_linear(model: nn.Module) -> None:
    with swapping(model) as swap:
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if name and isinstance(module, _SemiSparse):
                swap(module.to_dense(module), name)


def semi_structured_sparsify(x: torch.Tensor, algo: str = "", backend: object = None) -> Sparsified:
    """Prunes a matrix in 4x4 tiles, for `F.linear`, `@`, `t` and `to_dense`. Its gradient is the identity."""
    check_float_tensor(x, "x")
    if x.dim() != 2:
        raise ValueError(f"x is {list(x.shape)}; expected a matrix")
    if algo not in _ALGORITHMS:
        raise ValueError(
            f"algo is {algo!r}; expected one of {list(_ALGORITHMS)}, which all rank by magnitude"
        )
    return Sparsified(prune_operand(x, compute_dtype(x), with_transpose=True))


@dataclass(frozen=True)
class semi_sparse_weight:
    """The config that makes `sparsify_` pack 2:4 weights."""

    alg_id: int = 0


@dataclass(frozen=True)
class block_sparse_weight:
    """The config that makes `sparsify_` pack weights in blocks, leaving out those that are all zero."""

    blocksize: int = 64

    def __post_init__(self) -> None:
        check_block(self.blocksize)


def sparsify_(
    model: nn.Module, config: semi_sparse_weight | block_sparse_weight, filter_fn: _Filter | None = None
) -> None:
    """Packs the weights of the layers that `filter_fn` accepts, without pruning. An error changes nothing."""
    if not isinstance(config, semi_sparse_weight | block_sparse_weight):
        raise TypeError(f"config is {config!r}; expected semi_sparse_weight() or block_sparse_weight()")
    packed, read = {}, () if filter_fn else read_layers(model)
    for name, layer in _chosen(model, filter_fn).items():
        if layer in read:  # its parent could not use a packed weight
            continue
        try:
            if isinstance(config, block_sparse_weight):
                packed[layer] = pack(layer.weight, f"block{config.blocksize}")
            else:
                packed[layer] = to_sparse_semi_structured(layer.weight)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name or 'the model'}: {error}") from None
    with swapping(model):
        for layer, weight in packed.items():
            layer.weight = nn.Parameter(weight, requires_grad=False)


def apply_fake_sparsity(model: nn.Module, filter_fn: _Filter | None = None) -> None:
    """Zeroes the two smallest magnitudes of each four along the input axis, in place."""
    for layer in _chosen(model, filter_fn).values():
        with torch.inference_mode(layer.weight.is_inference()), torch.no_grad():
            layer.weight.copy_(prune(layer.weight))


def _is_linear(module: nn.Module | None, name: str = "") -> bool:
    """nn.MultiheadAttention reads its output layer's weight, and never calls the layer."""
    return isinstance(module, nn.Linear) and not isinstance(module, NonDynamicallyQuantizableLinear)


def _chosen(model: nn.Module, filter_fn: _Filter | None) -> dict[str, nn.Linear]:
    """The accepted layers whose weights are still dense."""
    chosen = {}
    for name, module in model.named_modules():
        if not (filter_fn or _is_linear)(module, name):
            continue
        if not isinstance(module, nn.Linear):
            raise TypeError(
                f"filter_fn accepted {name!r}, a {type(module).__name__}, which is not an nn.Linear"
            )
        if reason := stale_weight(module):
            raise ValueError(f"{name or 'the model'}: {reason}")
        if not isinstance(module.weight, PackedWeight):
            chosen[name] = module
    return chosen
