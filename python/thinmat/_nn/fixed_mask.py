"""The part of a TrainingLinear that keeps a weight's zeros while it trains."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from thinmat._nn import steps
from thinmat._nn.masks import clear_outside, masked, pattern_of, placed_like, whole


class MaskedLinear(nn.Linear):
    """The weight itself holds the zeros, so a call costs nothing more. steps.py does the rest."""

    sparse: str | None
    mask: torch.Tensor | None = None  # no buffer, since DDP would broadcast that at every step
    is_transposed = False  # it was a Conv1D
    _pattern: str | None = None  # of a fixed mask, if it can be packed
    _hook: tuple[Any, Any] = (None, None)  # the weight whose gradient is masked, and that hook's handle

    @property
    def _keeps_its_mask(self) -> bool:
        return self.mask is not None and self.sparse is not None

    def _fix_mask(self, pattern: str | None = None) -> None:
        """Keeps the weight's present zeros from now on."""
        weight = whole(self.weight)
        self.mask, self._pattern = (
            weight != 0,
            pattern or pattern_of(weight.t() if self.is_transposed else weight),
        )
        self._with_masked_gradient(self.weight)
        steps.watch(self)

    def _free_mask(self) -> None:
        self.mask = self._pattern = None
        if handle := vars(self).pop("_hook", (None, None))[1]:
            handle.remove()

    def _with_masked_gradient(self, weight: torch.Tensor) -> Any:
        """A hook costs less than a product in the graph. Copying, or FSDP, brings a new weight."""
        if not weight.requires_grad:
            return weight
        if torch.compiler.is_compiling() or not isinstance(weight, nn.Parameter):
            return weight * self._mask_for(weight)
        if self._hook[1]:
            self._hook[1].remove()
        reference = weakref.ref(self)

        def mask_gradient(grad: torch.Tensor) -> torch.Tensor:
            layer = reference()
            return masked(grad, layer._mask_for(grad)) if layer and layer._keeps_its_mask else grad

        self._hook = weight, weight.register_hook(mask_gradient)
        return weight

    def _mask_for(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self.mask is not None
        if torch.compiler.is_compiling():
            return self.mask.to(tensor.device)
        if self.mask.device != tensor.device:
            self.mask = self.mask.to(tensor.device)
        return placed_like(self.mask, tensor)

    def _breaks_mask(self, tensor: torch.Tensor) -> bool:
        return bool(whole(tensor.detach().masked_fill(self._mask_for(tensor), 0)).any())

    def _apply_mask(self, tensor: torch.Tensor) -> None:
        clear_outside(tensor.detach(), self._mask_for(tensor))

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_hook", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        steps.watch(self)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "MaskedLinear":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.mask is not None and not self.weight.is_meta:
            self.mask = self.mask.to(self.weight.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(state_dict, prefix, *arguments)  # type: ignore[no-untyped-call]
        if self._keeps_its_mask and f"{prefix}weight" in state_dict and self._breaks_mask(self.weight):
            self._fix_mask()  # the checkpoint has other zeros
