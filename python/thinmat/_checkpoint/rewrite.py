"""A checkpoint's tensors after its model has changed. What did not change is copied, bit for bit."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from thinmat._backend.private import is_saved
from thinmat._backend.runtime import FLOAT_DTYPES
from thinmat._checkpoint.packed import PARTS_PATTERN, dense_key, guard, savable_layers, stack_of
from thinmat._nn.stacks import stacks_in

Tensors = Mapping[str, torch.Tensor]
Named = Iterator[tuple[str, torch.Tensor]]


class Route(NamedTuple):
    """The tensors of the model that a stored tensor is loaded into."""

    names: tuple[str, ...]
    is_converted: bool = False  # split, stacked or reordered on the way, and not only renamed


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """As its state dict, but with packed weights as they are: their stored forms would double the memory."""
    found: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    for name in stacks_in(model):  # a packed one goes by the name that it has when dense
        if f"{name}.weight" in found:
            found[name] = found.pop(f"{name}.weight")
    for prefix, module in model.named_modules(remove_duplicate=False):
        buffers = module.named_buffers(prefix, recurse=False, remove_duplicate=False)
        found |= {name: each for name, each in buffers if is_saved(module, name.rpartition(".")[2])}
    return found


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    as_bytes = (each.detach().contiguous().reshape(-1).view(torch.uint8) for each in (first, second))
    return first.shape == second.shape and torch.equal(*as_bytes)


class Rewrite:
    """Yields the new tensors, under the old names. Afterwards, `layers` and `experts` name the packed ones.

    `revert` undoes conversions. Tensors of the model's type `usual` are written as `asked`, and the others
    keep their own types.
    """

    def __init__(
        self,
        model: nn.Module,
        stored: Tensors,
        routes: Mapping[str, Route],
        revert: Callable[[dict[str, torch.Tensor]], Tensors],
        usual: torch.dtype,
        asked: torch.dtype,
    ) -> None:
        self.stored, self.routes, self.revert, self.usual, self.asked = stored, routes, revert, usual, asked
        layers = savable_layers(model)
        self.packed = {dense_key(name, layer.weight): layer.weight for name, layer in layers.items()}
        self.state = weights_of(model)
        self.layers: list[str] = []
        self.experts: list[str] = []

    def __iter__(self) -> Named:
        groups = defaultdict(list)
        for key in self.stored:
            if (stack := stack_of(key, self.stored)) in self.routes:
                if key == stack:  # if it is dense now, it goes back to the architecture's own names
                    groups[self.routes[key].names].append(key)
            elif (route := self.routes.get(key)) is None:
                if re.sub(PARTS_PATTERN, ".weight", key) not in self.routes or not self._was_packed(key):
                    yield from self._unexpected(key)
            elif route.is_converted:
                groups[route.names].append(key)
            else:
                yield from self._tensor(route.names[0], key, self._dtype_of(key))
        for names, keys in groups.items():
            yield from self._group(names, keys)
        # A layer that a model has under several names is stored under one.
        for name in sorted(
            self.packed.keys() - {name for each in self.routes.values() for name in each.names}
        ):
            yield from self._tensor(name, name, self.asked)

    def _was_packed(self, key: str) -> bool:
        return re.sub(PARTS_PATTERN, ".weight", key) + "_values" in self.stored

    def _dtype_of(self, key: str) -> torch.dtype:
        dtype = self.stored[key].dtype
        return self.asked if dtype == self.usual else dtype

    def _unexpected(self, key: str) -> Named:
        if key.endswith(".weight") and self._was_packed(key):
            self.layers.append(key.removesuffix(".weight"))
        yield key, self.stored[key]

    def _tensor(self, name: str, key: str, dtype: torch.dtype) -> Named:
        if name in self.packed:
            weight = self.packed[name].to("cpu", dtype if dtype in FLOAT_DTYPES else self.asked)
            is_stack = weight.dim() == 3
            stem = (key if key.endswith(".weight") and not is_stack else name).removesuffix(".weight")
            (self.experts if is_stack else self.layers).append(stem)
            yield dense_key(stem, weight), guard(weight)
            yield from ((f"{stem}.weight_{part}", each) for part, each in weight.stored().items())  # type: ignore[attr-defined]
        else:
            yield key, self._newest(self.state[name], key).to(dtype)

    def _newest(self, tensor: torch.Tensor, key: str) -> torch.Tensor:
        """The stored tensor, if loading alone made this one of it: loading may have rounded it."""
        if key in self.stored and _same_bits(self.stored[key].to(tensor.dtype), tensor.cpu()):
            return self.stored[key]
        return tensor

    def _group(self, names: tuple[str, ...], keys: list[str]) -> Named:
        dtype = self._dtype_of(keys[0])
        if self.packed.keys() & names:  # packed layers cannot be joined again, so they keep the model's names
            for name in names:
                yield from self._tensor(name, name, dtype)
            return
        for name, tensor in self.revert({name: self.state[name] for name in names}).items():
            # The files may have the base model's prefix where the model has none, or lack it.
            alike = (key for key in keys if f".{key}".endswith(f".{name}") or name.endswith(f".{key}"))
            key = name if name in keys else next(alike, name)
            yield key, self._newest(tensor, key).to(self._dtype_of(key) if key in keys else dtype)
