"""DeepSpeed's block-sparse product."""

import torch

from thinmat._ops.block import block_matmul, check_mode
from thinmat.compat.deepspeed._operation import LayoutOperation

__all__ = ["MatMul"]


class MatMul(LayoutOperation):
    """`thinmat.block_matmul` with its layout, mode and transpositions fixed. `bench` is ignored."""

    def __init__(
        self,
        layout: torch.Tensor,
        block: int,
        mode: str,
        trans_a: bool = False,
        trans_b: bool = False,
        bench: bool = False,
    ) -> None:
        check_mode(mode)
        super().__init__(layout, block, bench)
        self.mode, self.trans_a, self.trans_b = mode, trans_a, trans_b

    def __call__(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return block_matmul(a, b, self._layout_for(a), self.mode, trans_a=self.trans_a, trans_b=self.trans_b)
