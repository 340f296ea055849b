"""The module that replaces nn.Linear."""

from collections.abc import Callable

import torch
from torch import nn

from thinmat._backend.autocast import autocast_dtype
from thinmat._nn.kinds import Origin, dense_weight_of, origin_of, stale_weight
from thinmat._nn.packed import PackedLayer, frozen
from thinmat._ops.activations import activation_code
from thinmat._ops.linear import linear, linear_of_fields
from thinmat._weights.packed import PackedWeight, pack, zeros


class SparseLinear(PackedLayer):
    """A linear layer with a frozen, packed weight, and an optional fused activation.

    The constructor makes an all-zero layer to load a state dict into. Its `state_dict` holds the weight's
    stored form, of any pattern and format, and it also loads a dense `weight` that has the layer's pattern.
    """

    bias: nn.Parameter | None
    origin: Origin = origin_of(None)  # the layer that `densify` gives back
    outer_dtype: torch.dtype | None = None  # of the layers around it, if `freeze` gave this one another type

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        activation_code(activation)
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        self.weight = frozen(zeros(out_features, in_features, dtype, device))
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        )

    @classmethod
    def from_packed(
        cls, weight: PackedWeight, bias: torch.Tensor | None = None, *, activation: str | None = None
    ) -> "SparseLinear":
        """Shares the weight's memory, and the bias."""
        if not isinstance(weight, PackedWeight):
            raise TypeError(
                f"weight is a {type(weight).__name__}; expected a PackedWeight, from thinmat.pack"
            )
        if weight.dim() != 2:
            raise ValueError("weight is a stack of experts; use GroupedLinear")
        layer = cls(0, 0, bias=False, device="cpu", dtype=weight.dtype, activation=activation)
        layer.out_features, layer.in_features = weight.shape
        layer.weight = frozen(PackedWeight(weight._data, weight._descriptor))
        if bias is not None:
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, bias.requires_grad)
        return layer

    @classmethod
    def from_dense(
        cls,
        module: nn.Module,
        pattern: str = "2:4",
        *,
        dtype: torch.dtype | None = None,
        quantize_x: bool = False,
        group_size: int | None = None,
        activation: str | None = None,
    ) -> "SparseLinear":
        """Packs an nn.Linear or Conv1D whose weight already has the pattern, and shares its bias.

        `dtype`, `quantize_x` and `group_size` are as for `thinmat.pack`.
        """
        weight = dense_weight_of(module)
        if weight is None:
            raise TypeError(f"module is a {type(module).__name__}; expected an nn.Linear or a Conv1D")
        if reason := stale_weight(module):
            raise ValueError(f"cannot pack this layer: {reason}")
        packed = pack(weight, pattern, dtype=dtype, quantize_x=quantize_x, group_size=group_size)
        layer = cls.from_packed(packed, getattr(module, "bias", None), activation=activation)
        layer.origin = origin_of(module)
        return layer.train(module.training)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.outer_dtype is not None and x.dtype == self.outer_dtype and not autocast_dtype(x):
            return self.forward(x.to(self.weight.dtype)).to(x.dtype)
        if (
            torch.compiler.is_dynamo_compiling()
            and not torch.is_grad_enabled()
            and (fields := self._fields())
        ):
            return linear_of_fields(x, *fields, self.bias, self.activation)
        return linear(x, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )
        return f"{text}, pattern={self.weight._format()}" + (
            f", activation={self.activation}" if self.activation else ""
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "SparseLinear":
        super()._apply(fn, recurse)
        if self.outer_dtype is not None:
            outer = fn(torch.empty(0, dtype=self.outer_dtype, device=self.weight.device)).dtype
            self.outer_dtype = None if outer == self.weight.dtype else outer
        return self
