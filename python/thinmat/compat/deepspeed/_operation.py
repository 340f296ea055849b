"""What MatMul and Softmax share."""

import torch

from thinmat._weights.layout import BlockLayout


class LayoutOperation:
    """DeepSpeed's operations take a mask on any device, and follow their operands."""

    def __init__(self, layout: torch.Tensor, block: int, bench: bool) -> None:
        if isinstance(layout, torch.Tensor) and layout.dim() not in (2, 3):
            raise ValueError(f"layout is {list(layout.shape)}; expected [heads, block rows, block columns]")
        self._first = BlockLayout.from_mask(layout, block)
        self._copies = {self._first.device: self._first}
        self.layout, self.block, self.bench, self.spdims = layout, block, bench, layout.shape

    def _layout_for(self, operand: torch.Tensor) -> BlockLayout:
        if not isinstance(operand, torch.Tensor):
            raise TypeError(f"an operand is a {type(operand).__name__}; expected a tensor")
        if operand.device not in self._copies:
            self._copies[operand.device] = self._first.to(operand.device)
        return self._copies[operand.device]
