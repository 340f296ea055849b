"""The module that replaces nn.Linear."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from thinmat._backend.autocast import autocast_dtype
from thinmat._nn.kinds import Origin, dense_weight_of, origin_of, stale_weight
from thinmat._nn.shortcut import WatchedParameters
from thinmat._ops.activations import activation_code
from thinmat._ops.linear import linear, linear_of_fields
from thinmat._weights.formats import Blocks
from thinmat._weights.packed import PackedWeight, fits_in, pack, pack_like, zeros
from thinmat._weights.stored import STORED_KEYS

__all__ = ["SparseLinear", "dense_weight_of", "frozen"]


def frozen(weight: torch.Tensor) -> Any:
    return nn.Parameter(weight, requires_grad=False)


class SparseLinear(nn.Module):
    """A linear layer with a frozen, packed weight, and an optional fused activation.

    The constructor makes an all-zero layer to load a state dict into. Its `state_dict` holds the weight's
    stored form, of any pattern and format, and it also loads a dense `weight` that has the layer's pattern.
    """

    weight: PackedWeight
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
        self._watch_parameters()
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

    def _fields(self) -> tuple[torch.Tensor, Sequence[int]] | None:
        """The weight's data and descriptor, if it is packed."""
        if (
            torch.compiler.is_dynamo_compiling()
            and type(self._parameters) is WatchedParameters
            and "data" in (fields := self._shortcut["weight"])
        ):
            return fields["data"], fields["descriptor"]
        weight = self._parameters.get("weight")
        return (weight._data, weight._descriptor) if isinstance(weight, PackedWeight) else None

    def _watch_parameters(self) -> None:
        self._parameters = watched = WatchedParameters(self._parameters)
        self._shortcut = watched.shortcut

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_shortcut"]  # it holds the private form
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._watch_parameters()

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )
        return f"{text}, pattern={self.weight._format()}" + (
            f", activation={self.activation}" if self.activation else ""
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "SparseLinear":
        # nn.Module would swap the new contents into the old weight, which fails once that has been compiled.
        weight = self.weight
        with torch.no_grad():
            converted = fn(weight)
            if self.outer_dtype is not None:
                outer = fn(torch.empty(0, dtype=self.outer_dtype, device=weight.device)).dtype
                self.outer_dtype = None if outer == converted.dtype else outer
        self._parameters["weight"] = None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self.weight = weight if converted is weight else frozen(converted)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        del destination[f"{prefix}weight"]
        destination.update({f"{prefix}weight_{key}": tensor for key, tensor in self.weight.stored().items()})

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *arguments: Any
    ) -> None:
        # nn.Module hands over a copy of the dict, and collects errors in its last argument.
        name, errors = f"{prefix}weight", arguments[-1]
        stored = {
            key: state_dict.pop(f"{name}_{key}") for key in STORED_KEYS if f"{name}_{key}" in state_dict
        }
        assigns = metadata.get("assign_to_params_buffers", False)
        try:
            if stored:
                state_dict[name] = PackedWeight.from_stored(stored)
            elif (
                name in state_dict
                and not isinstance(state_dict[name], PackedWeight)
                and (assigns or isinstance(self.weight._descriptor.format, Blocks))
            ):
                state_dict[name] = pack_like(state_dict[name], self.weight)
            new, old = state_dict.get(name), self.weight
            if isinstance(new, PackedWeight) and new.shape == old.shape and not fits_in(new, old):
                self.weight = frozen(
                    new.to(old.device, old.dtype, copy=True)
                )  # the old memory cannot hold it
        except (TypeError, ValueError) as error:
            errors.append(f"{name}: {error}")
            return
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)  # type: ignore[no-untyped-call]
