"""accelerate's placing and offloading of packed layers (docs/guides/distributed.md)."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from thinmat._integrations.wrapping import around
from thinmat._nn.packed import frozen
from thinmat._weights.packed import PackedWeight
from thinmat._weights.stored import STORED_KEYS


class _WithPackedWeights(Mapping[str, Any]):
    """accelerate looks a parameter up in a state dict, where a packed weight has other keys."""

    def __init__(self, tensors: Any, packed: set[str], device: Any) -> None:
        self.tensors, self.packed, self.device = tensors, packed, device

    def __getitem__(self, name: str) -> Any:
        if name not in self.packed:
            return self.tensors[name]
        stored = {}
        for key in STORED_KEYS:
            try:
                stored[key] = self.tensors[f"{name}_{key}"]
            except (KeyError, TypeError):  # accelerate's loader gives either for a key that it lacks
                continue
        if not stored:
            return self.tensors[name]
        return PackedWeight.from_stored(stored | {"values": stored["values"].to(self.device)})

    def __iter__(self) -> Iterator[str]:
        yield from self.tensors

    def __len__(self) -> int:
        return len(self.tensors)


@around("accelerate.hooks", "AlignDevicesHook.init_hook")
def _init_hook(original: Callable[..., Any], hook: Any, module: nn.Module) -> Any:
    if hook.offload and hook.weights_map is not None:
        named = module.named_parameters(recurse=hook.place_submodules)
        if packed := {name for name, each in named if isinstance(each, PackedWeight)}:
            hook.weights_map = _WithPackedWeights(hook.weights_map, packed, hook.execution_device)
    return original(hook, module)


@around("accelerate.hooks", "set_module_tensor_to_device")
def _place(
    original: Callable[..., Any],
    module: nn.Module,
    tensor_name: str,
    device: Any,
    value: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """accelerate would call the weight's class as it calls nn.Parameter."""
    path, _, name = tensor_name.rpartition(".")
    owner = module.get_submodule(path)
    if not isinstance(weight := getattr(owner, name, None), PackedWeight):
        return original(module, tensor_name, device, value, *args, **kwargs)
    with torch.no_grad():
        setattr(owner, name, frozen((weight if value is None else value).to(device, weight.dtype)))
    return None
