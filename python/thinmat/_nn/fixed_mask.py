"""The part of a TrainingLinear that keeps a weight's zeros while it trains."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from thinmat._nn import steps
from thinmat._nn.masks import apply_mask, from_bits, pattern_of, to_bits, whole


class MaskedLinear(nn.Linear):
    """The weight itself holds the zeros, and steps.py restores them after each step of its optimiser.

    So a call costs nothing more. Masking the gradient takes a pass over the weight for every batch, and fused
    Adam takes half as long again on scattered zeros. That is done only while no optimiser is known to hold
    the weight, since an update by hand, or through a copy as DeepSpeed's is, cannot be seen.
    """

    sparse: str | None
    is_transposed = False  # it was a Conv1D
    _mask_bits: torch.Tensor | None = None  # no buffer, since DDP would broadcast that at every step
    _pattern: str | None = None  # of a fixed mask, if it can be packed
    _has_optimizer = False
    _hook: tuple[Any, Any] = (None, None)  # the weight whose gradient is masked, and that hook's handle

    @property
    def mask(self) -> torch.Tensor | None:
        """A fixed mask, which is True where a value is kept."""
        return None if self._mask_bits is None else from_bits(self._mask_bits, self.weight.shape[1])

    @property
    def _has_fixed_mask(self) -> bool:
        return self._mask_bits is not None

    @property
    def _keeps_its_mask(self) -> bool:
        return self._has_fixed_mask and self.sparse is not None

    def _fix_mask(self, pattern: str | None = None) -> None:
        """Keeps the weight's present zeros from now on."""
        weight = whole(self.weight)
        self._mask_bits = to_bits(weight != 0)
        self._pattern = pattern or pattern_of(weight.t() if self.is_transposed else weight)
        steps.watch(self)

    def _free_mask(self) -> None:
        self._mask_bits, self._pattern, self._has_optimizer = None, None, False
        self._unhook()

    def _rely_on_optimizer(self) -> None:
        if not self._has_optimizer:
            self._has_optimizer = True
            self._unhook()

    def _unhook(self) -> None:
        if handle := vars(self).pop("_hook", (None, None))[1]:
            handle.remove()

    def _with_masked_gradient(self, weight: torch.Tensor) -> torch.Tensor:
        """A hook keeps no copy of the weight, as a product would. Copying, or FSDP, brings a new weight."""
        if not weight.requires_grad:
            return weight
        if torch.compiler.is_compiling() or not isinstance(weight, nn.Parameter):
            return weight.masked_fill(~from_bits(self._bits_on(weight.device), weight.shape[1]), 0)
        if self._hook[0] is not weight:
            self._unhook()
            reference = weakref.ref(self)

            def mask_gradient(grad: torch.Tensor) -> torch.Tensor:
                layer = reference()
                return layer._masked(grad) if layer and layer._keeps_its_mask else grad

            self._hook = weight, weight.register_hook(mask_gradient)  # type: ignore[no-untyped-call]
        return weight

    def _bits_on(self, device: torch.device) -> torch.Tensor:
        assert self._mask_bits is not None
        if self._mask_bits.device != device:
            self._mask_bits = self._mask_bits.to(device)
        return self._mask_bits

    def _masked(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, through which a gradient passes."""
        apply_mask(copy := tensor.clone(memory_format=torch.contiguous_format), self._bits_on(tensor.device))
        return copy

    def _apply_mask(self, tensor: torch.Tensor) -> None:
        apply_mask(tensor.detach(), self._bits_on(tensor.device))

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: each for name, each in state.items() if name not in ("_hook", "_has_optimizer")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        steps.watch(self)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "MaskedLinear":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self._has_fixed_mask and not self.weight.is_meta:
            self._bits_on(self.weight.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(state_dict, prefix, *arguments)  # type: ignore[no-untyped-call]
        if self._keeps_its_mask and f"{prefix}weight" in state_dict:
            strays = self.weight.detach() - self._masked(self.weight.detach())
            if whole(strays).any():  # the checkpoint has other zeros
                self._fix_mask()
