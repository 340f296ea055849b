"""DeepSpeed's block-sparse softmax."""

import torch
from torch import Tensor

from thinmat._ops.block import block_softmax
from thinmat._weights.layout import BlockLayout
from thinmat.compat.deepspeed._operation import LayoutOperation

__all__ = ["Softmax"]


def check_mask_mode(mode: str) -> None:
    if mode not in ("add", "mul"):
        raise ValueError(f"a mask's mode is {mode!r}; expected 'add' or 'mul'")


def _native_mask(mask: Tensor | None, mode: str) -> Tensor | None:
    check_mask_mode(mode)
    if mask is None:
        return None
    if mode == "mul":
        return mask != 0
    return mask.detach() if mask.is_floating_point() else mask.float()  # DeepSpeed casts it too


def masked_softmax(
    x: Tensor,
    layout: BlockLayout,
    scale: float,
    rpe: Tensor | None,
    key_padding: tuple[Tensor | None, str],
    attention: tuple[Tensor | None, str],
    causal: bool = False,
) -> Tensor:
    """Out of place. Each mask comes with its mode."""
    return block_softmax(
        x,
        layout,
        scale=scale,
        bias=_native_mask(rpe, "add"),
        key_padding_mask=_native_mask(*key_padding),
        attention_mask=_native_mask(*attention),
        causal=causal,
    )


class Softmax(LayoutOperation):
    """softmax(scale * x + rpe + masks) over each row's stored blocks. Mode "mul" hides where a mask is 0.

    As in DeepSpeed, `x` afterwards holds the probabilities, and yet its gradient is that of the logits. An
    earlier operation that saved `x` for its backward pass then raises. `thinmat.block_softmax` leaves `x`
    alone. `bench` is ignored.
    """

    def __init__(self, layout: Tensor, block: int, bench: bool = False) -> None:
        super().__init__(layout, block, bench)

    def __call__(
        self,
        x: Tensor,
        scale: float = 1.0,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "add",
    ) -> Tensor:
        y = masked_softmax(
            x,
            self._layout_for(x),
            scale,
            rpe,
            (key_padding_mask, key_padding_mask_mode),
            (attn_mask, attn_mask_mode),
        )
        x.data.copy_(y.detach())  # mark_dirty would make x.grad the probabilities' gradient
        torch.autograd.graph.increment_version(x)
        return y
