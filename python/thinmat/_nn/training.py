"""The module that trains with sparsity."""

import math
from typing import Any, TypeVar

import torch
from torch import nn

from thinmat._backend.autocast import cast
from thinmat._backend.checks import check_float_tensor, holding_its_values
from thinmat._backend.private import constant_when_compiled
from thinmat._backend.runtime import FLOAT_DTYPES
from thinmat._nn import steps
from thinmat._nn.fixed_mask import MaskedLinear
from thinmat._nn.kinds import Origin, origin_of, stale_weight
from thinmat._nn.masks import is_sharded, placed_like, whole
from thinmat._nn.sparse import SparseLinear
from thinmat._ops.masked import dense_product, packed_product, packing_pays
from thinmat._ops.sparse_inputs import pruned_inputs, sparse_input_linear
from thinmat._ops.transposable import add_pruned, compute_dtype, product, prune_operand
from thinmat._weights.formats import PATTERNS, ROUNDINGS, TWO_FOUR
from thinmat._weights.packed import PackedWeight, pack
from thinmat._weights.quantize import in_groups, int4_scales

SPARSE_CHOICES = ("weight", "activations", None)
PRUNED_KEY = "weight_pruned"  # in a checkpoint: the values that a moving mask now hides

Linear = TypeVar("Linear", bound=nn.Linear)


def check_settings(sparse: str | None, decay: float) -> None:
    if sparse not in SPARSE_CHOICES:
        raise ValueError(f"sparse is {sparse!r}; expected one of {list(SPARSE_CHOICES)}")
    if not 0 <= decay < math.inf:
        raise ValueError(f"decay is {decay}; expected a finite number that is not negative")
    if decay and sparse == "activations":
        raise ValueError("decay acts on pruned weights, and sparse='activations' prunes none")


def common_dtype(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.dtype:
    """Checks the operands of a linear layer, and gives the type of its result."""
    check_float_tensor(x, "x")
    check_float_tensor(weight, "weight")
    dtype = compute_dtype(weight)
    for name, tensor in (("x", x), ("bias", bias)):
        if tensor is not None and tensor.device != weight.device:
            raise ValueError(f"{name} is on {tensor.device}, and the weight is on {weight.device}")
        if tensor is not None and compute_dtype(tensor) != dtype:
            raise TypeError(f"{name} is {tensor.dtype}, and the weight is {weight.dtype}")
    if x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(f"x is {list(x.shape)}; expected [..., {weight.shape[-1]}]")
    return dtype


# Compiled code may not change a layer, so it notes here, while it is traced, the type that it computes in.
_COMPILED_IN: dict[str, torch.dtype] = {}


@constant_when_compiled
def _note_compiled_type(family: str, dtype: torch.dtype, trains: bool) -> None:
    if trains or family not in _COMPILED_IN:
        _COMPILED_IN[family] = dtype


class TrainingLinear(MaskedLinear):
    """An nn.Linear that trains with a sparse weight, or with sparse inputs. Its parameters stay dense.

    `sparse` is "weight", "activations", or None for a dense layer. The weight is pruned to transposable 2:4
    afresh at every call, and an optimiser's step adds `decay` times each pruned value to its gradient
    (SR-STE). Both settings may be changed between steps.

    `train_sparse` may give it a fixed `mask` instead. The weight then holds its zeros, which are restored
    after each step.
    """

    origin: Origin = origin_of(None)  # the layer that `densify` gives back
    # The type, scales, quantize_x and group_size that it had.
    _rounding: tuple[torch.dtype, torch.Tensor, bool, int | None] | None = None
    _paused: str | None = None  # what `sparse` was before `train_dense`
    _trained_in: torch.dtype | None = None
    _family = ""  # the layers of one model share it, and so their compiled code

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparse: str | None = "weight",
        decay: float = 0.0,
    ) -> None:
        check_settings(sparse, decay)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.sparse, self.decay = sparse, decay
        steps.watch(self)

    @classmethod
    def from_dense(
        cls: type[Linear], module: nn.Linear, *, sparse: str | None = "weight", decay: float = 0.0
    ) -> Linear:
        """Shares the very same parameters, so an optimiser that holds them still works."""
        return share_parameters(module, cls, sparse=sparse, decay=decay)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_settings(self.sparse, self.decay)
        x, weight = input, self.weight
        bias: torch.Tensor | None = self.bias
        if not self._has_optimizer and self._keeps_its_mask:
            weight = self._with_masked_gradient(weight)
        weight = weight.t() if self.is_transposed else weight
        if self.sparse is None:
            return dense_product(x, weight, bias)
        self._note_type(dtype := compute_dtype(weight))
        is_fixed = self._has_fixed_mask and self.sparse == "weight"
        if is_fixed and not (self._pattern and packing_pays(x, weight, dtype, self._pattern)):
            return dense_product(x, weight, bias)
        x, bias = cast(x, common_dtype(x, weight, bias)), None if bias is None else cast(bias, dtype)
        if self.sparse == "activations":
            if not TWO_FOUR.has_kernels(x.device, dtype):
                return dense_product(pruned_inputs(x), weight, bias)
            return sparse_input_linear(x, cast(weight, dtype), bias)
        if self._pattern:
            return packed_product(x, cast(weight, dtype), bias, self._pattern)
        return product(x, prune_operand(weight, dtype, x.requires_grad and torch.is_grad_enabled()), bias)

    def freeze(self, dtype: torch.dtype | None = None) -> SparseLinear:
        """A SparseLinear that computes what this layer does now. This layer is left as it is.

        It has the weight's type unless `dtype` is given, or autocast's where a GPU has no kernels for that.
        """
        if self.sparse != "weight":
            raise ValueError(f"its weight is not pruned, since sparse is {self.sparse!r}")
        if self._has_fixed_mask and not self._pattern:
            raise ValueError("its mask has no pattern that can be packed")
        weight, pattern = holding_its_values(self.weight, "weight"), self._pattern or "2:4"
        check_float_tensor(weight, "weight")
        if dtype is None:
            has_kernels = PATTERNS[pattern].has_kernels(weight.device, weight.dtype)
            dtype = weight.dtype if has_kernels else self._usual_type() or weight.dtype
        if dtype not in FLOAT_DTYPES or not PATTERNS[pattern].has_kernels(weight.device, dtype):
            raise TypeError(
                f"cannot freeze as {dtype} on {weight.device}; pass dtype=torch.bfloat16 or torch.float16"
            )
        values = self._pruned(weight, dtype)
        values = values.t() if self.is_transposed else values
        packed = (
            _rounded(values, dtype, *self._rounding) if self._rounding else pack(values.to(dtype), pattern)
        )
        bias = (
            None
            if self.bias is None
            else nn.Parameter(self.bias.detach().to(dtype, copy=True), self.bias.requires_grad)
        )
        layer = SparseLinear.from_packed(packed, bias).train(self.training)
        layer.origin, layer.outer_dtype = self.origin, None if dtype == weight.dtype else weight.dtype
        return layer

    def extra_repr(self) -> str:
        text = f"{super().extra_repr()}, sparse={self.sparse}" + (", mask=fixed" * self._has_fixed_mask)
        return text + (f", decay={self.decay}" if self.decay else "")

    def _pruned(self, weight: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A whole weight under its mask. Rounding can change a moving one, so it is as in training."""
        if (mask := self.mask) is not None:
            return weight.masked_fill(~mask.to(weight.device), 0)
        dtype = self._usual_type() or dtype or weight.dtype
        is_elsewhere = weight.is_cuda and dtype == torch.float32  # only a CPU prunes in fp32
        matrix = weight.t() if self.is_transposed else weight
        pruned = prune_operand(matrix.cpu() if is_elsewhere else matrix, dtype, with_transpose=False)
        dropped = PackedWeight(pruned.data, pruned.descriptor).unpack().to(weight.device) == 0
        return weight.masked_fill(dropped.t() if self.is_transposed else dropped, 0)

    def _note_type(self, dtype: torch.dtype) -> None:
        if torch.compiler.is_compiling():
            _note_compiled_type(self._family, dtype, torch.is_grad_enabled())
        elif dtype is not self._trained_in and (torch.is_grad_enabled() or self._trained_in is None):
            self._trained_in = dtype

    def _usual_type(self) -> torch.dtype | None:
        """That of the last call that trained, or else of the first call."""
        compiled = _COMPILED_IN.get(self._family)
        if self._family:
            return compiled or self._trained_in
        # Layers made by hand share one note, so it counts only for one that has run, or that needs a type.
        needs_it = self.weight.grad is not None or (
            self.weight.is_cuda and self.weight.dtype == torch.float32
        )
        return self._trained_in or (compiled if needs_it else None)

    @property
    def _moves_its_mask(self) -> bool:
        return not self._has_fixed_mask and self.sparse == "weight"

    def _add_decay(self, scale: torch.Tensor | None) -> None:
        if (grad := self.weight.grad) is None:
            return
        weight = whole(self.weight)  # a tile may span two shards
        is_direct = scale is None and not is_sharded(grad) and grad.dtype == weight.dtype
        term = grad if is_direct else torch.zeros_like(weight)
        operands = (term.t(), weight.t()) if self.is_transposed else (term, weight)
        add_pruned(*operands, self._usual_type() or weight.dtype, float(self.decay))
        if not is_direct:
            grad.add_(placed_like(term if scale is None else term * scale.to(term.device), grad))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trained_in": self._usual_type()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        if (rest := state_dict.pop(prefix + PRUNED_KEY, None)) is not None:
            kept = state_dict.get(
                f"{prefix}weight", self.weight.detach()
            )  # which an earlier shard may have held
            state_dict[f"{prefix}weight"] = torch.where(rest != 0, rest, kept.to(rest.device))
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _rounded(
    weight: torch.Tensor,
    x_dtype: torch.dtype,
    dtype: torch.dtype,
    scale: torch.Tensor,
    quantize_x: bool,
    group_size: int | None = None,
) -> PackedWeight:
    """A scale stays unless its weights have outgrown it, so values that did not train come back exactly."""
    if group_size:
        scale = scale.to(weight.device)
        steps = in_groups(weight, group_size) / scale[..., None].float()
        has_outgrown = ((steps < -8.5) | (steps > 7.5)).any(-1)
        scale = torch.where(has_outgrown, int4_scales(weight.float(), group_size), scale)
        return pack(weight, dtype=dtype, scale=scale, x_dtype=x_dtype, group_size=group_size)
    scale, needed = scale.to(weight.device), weight.abs().amax(1).float() / ROUNDINGS[dtype].limits[1]
    scale = torch.where(needed > 1.01 * scale, needed, scale)
    return pack(weight, dtype=dtype, scale=scale, quantize_x=quantize_x, x_dtype=x_dtype)


def share_parameters(module: nn.Linear, kind: type[Linear], **settings: Any) -> Linear:
    """A layer of another kind around the same weight and bias. It draws no random numbers."""
    if not isinstance(module, nn.Linear):
        raise TypeError(f"module is a {type(module).__name__}; expected an nn.Linear")
    if reason := stale_weight(module):
        raise ValueError(f"cannot share this layer's parameters: {reason}")
    layer = kind(1, 1, device="meta", **settings)
    layer.in_features, layer.out_features = module.in_features, module.out_features
    layer.weight, layer.bias = module.weight, module.bias
    return layer.train(module.training)
