"""Giving a dense model the fused products of its packed twin, so that a comparison is of sparsity alone."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinmat._ops.activations import activate


def _joined(self: Any, layers: tuple[str, ...], _: object, x: Tensor) -> list[Tensor]:
    weight, bias, rows = self._joined_operands[layers[0]]
    if not torch.compiler.is_compiling() and x.shape[:-1].numel() > 1:  # copying them apart would not pay
        return []
    return [each.contiguous() for each in F.linear(x, weight, bias).split_with_sizes(rows, -1)]


def _gated(
    self: Any, layers: tuple[str, ...], _: object, x: Tensor, activation: str, __: object
) -> list[Tensor]:
    gate, up = F.linear(x, *self._joined_operands[layers[0]][:2]).chunk(2, -1)
    return [activate(gate, activation) * up]


@functools.cache
def _dense_class(fused: Any) -> type:
    return type(fused.__name__, (fused,), {"_thinmat_joined": _joined, "_thinmat_gated": _gated})


def _join(layers: list[Any]) -> tuple[Tensor, Tensor | None, list[int]]:
    """The layers' weights become views of the joined one, so it takes no more memory."""
    rows, weight = [len(each.weight) for each in layers], torch.cat([each.weight.data for each in layers])
    for layer, part in zip(layers, weight.split_with_sizes(rows), strict=True):
        layer.weight.data = part
    biases = [weight.new_zeros(len(each.weight)) if each.bias is None else each.bias.data for each in layers]
    return weight, torch.cat(biases) if any(each.bias is not None for each in layers) else None, rows


@contextlib.contextmanager
def fused_like(dense: nn.Module, sparse: nn.Module) -> Iterator[None]:
    """Joined layers are one product of the dense library, and a compiler can fuse the gating that follows."""
    with contextlib.ExitStack() as undo:
        for name, twin in sparse.named_modules():
            kind: Any = type(twin)
            if not (fusions := getattr(kind, "_thinmat_fusions", ())):
                continue
            module = dense.get_submodule(name)
            groups = {each.layers[0]: [getattr(module, at) for at in each.layers] for each in fusions}
            if all(isinstance(each, nn.Linear) for layers in groups.values() for each in layers):
                vars(module)["_joined_operands"] = {first: _join(layers) for first, layers in groups.items()}
                undo.callback(vars(module).pop, "_joined_operands")
                undo.callback(setattr, module, "__class__", type(module))
                module.__class__ = _dense_class(kind)
        yield
