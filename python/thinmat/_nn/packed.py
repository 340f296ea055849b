"""What every module with a packed weight needs: moving it, saving it, loading it, and compiling with it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from thinmat._nn.shortcut import WatchedParameters
from thinmat._weights.formats import Blocks
from thinmat._weights.packed import PackedWeight, fits_in, pack_like
from thinmat._weights.stored import STORED_KEYS


def frozen(weight: torch.Tensor) -> Any:
    return nn.Parameter(weight, requires_grad=False)


class PackedLayer(nn.Module):
    weight: PackedWeight

    def __init__(self) -> None:
        super().__init__()
        self._watch_parameters()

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

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "PackedLayer":
        # nn.Module would swap the new contents into the old weight, which fails once that has been compiled.
        weight = self.weight
        with torch.no_grad():
            converted = fn(weight)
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
                # The old memory cannot hold it.
                self.weight = frozen(new.to(old.device, old.dtype, copy=True))
        except (TypeError, ValueError) as error:
            errors.append(f"{name}: {error}")
            return
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)  # type: ignore[no-untyped-call]
