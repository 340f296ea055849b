"""The module that replaces a stack of experts."""

import torch
from torch import nn

from thinmat._nn.packed import PackedLayer, frozen
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.stacks import DenseStack
from thinmat._ops.grouped import grouped_linear
from thinmat._weights.packed import PackedWeight


class GroupedLinear(PackedLayer):
    """Holds a frozen, packed [experts, out, in] `weight`, and calls `grouped_linear` with it.

    `sparsify` puts one in the place of each stack of experts. Its `state_dict` holds the stored form.
    """

    def __init__(self, weight: PackedWeight) -> None:
        if not isinstance(weight, PackedWeight) or weight.dim() != 3:
            raise TypeError("weight must be a packed stack [experts, out, in], from thinmat.pack")
        super().__init__()
        self.weight = frozen(PackedWeight(weight._data, weight._descriptor))

    def forward(
        self, x: torch.Tensor, offsets: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The rows of `x` are sorted by expert, and `offsets` says where each expert's end."""
        return grouped_linear(x, self.weight, offsets, bias)

    def extra_repr(self) -> str:
        return f"shape={list(self.weight.shape)}, pattern={self.weight._format()}"


def packed_layer(layer: nn.Module, weight: PackedWeight) -> PackedLayer:
    """What takes the place of a dense layer or stack, given its weight packed."""
    if isinstance(layer, DenseStack):
        return GroupedLinear(weight).train(layer.experts.training)
    return SparseLinear.from_packed(weight, getattr(layer, "bias", None)).train(layer.training)
