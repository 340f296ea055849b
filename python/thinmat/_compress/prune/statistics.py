"""What calibration learns about a layer's input."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

TOKENS_AT_ONCE = 8192
PANELS = 8
LEAST_PANEL = 192


def _add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """total += a.T @ b, summed in fp32."""
    if a.is_cuda and a.dtype == b.dtype != torch.float32:
        total += torch.mm(a.T, b, out_dtype=torch.float32)
    else:
        total.addmm_(a.T.float(), b.float())


class Statistics:
    """Sums over the tokens x: `squares` is the diagonal of `hessian`, which is x.T @ x.

    `drift` is e.T @ x, where e is how far something in the pruned model is from the same in the dense one.
    """

    def __init__(self, columns: int, device: torch.device, *, has_hessian: bool, drift_rows: int = 0) -> None:
        self.tokens: Any = 0
        self.squares = torch.zeros(columns, dtype=torch.float32, device=device)
        self.hessian = self.squares.new_zeros(columns if has_hessian else 0, columns)
        self.drift = self.squares.new_zeros(drift_rows, columns)

    def add(self, x: torch.Tensor, error: torch.Tensor | None = None) -> None:
        self.tokens += len(x)
        x = x.to(self.squares.device)  # accelerate moves a layer's input only inside the layer
        if not len(self.hessian):
            self.squares += torch.linalg.vector_norm(x, dim=0, dtype=torch.float32).square()
        # The Hessian is symmetric, so panels that start at the diagonal save nearly half of the work.
        width = max(LEAST_PANEL, len(self.hessian) // (PANELS * 64) * 64)
        for first in range(0, len(self.hessian), width):
            _add_product(
                self.hessian[first : first + width, first:], x[:, first : first + width], x[:, first:]
            )
        if error is not None:
            _add_product(self.drift, error.to(x.device), x)

    def finish(self, group: "dist.ProcessGroup | None" = None) -> None:
        """Turns the sums into means, over all the processes of `group`."""
        sums = [each for each in (self.squares, self.hessian, self.drift) if each.numel()]
        if group is not None:
            tokens = torch.tensor(self.tokens, device=self.squares.device)
            for each in (tokens, *sums):
                dist.all_reduce(each, group=group)
            self.tokens = int(tokens)
        for each in sums:
            each /= max(self.tokens, 1)
        if len(self.hessian):
            self.hessian.triu_()
            self.hessian += self.hessian.triu(1).T
            self.squares = self.hessian.diagonal().clone()

    @property
    def is_blank(self) -> bool:
        return not self.squares.any()

    @property
    def is_finite(self) -> bool:
        return bool(self.squares.isfinite().all() and self.drift.isfinite().all())


def stacked(finished: Sequence[Statistics]) -> Statistics:
    """Those of several experts as one, in which each field has a first dimension more."""
    whole = copy.copy(finished[0])
    whole.tokens = [each.tokens for each in finished]
    for name in ("squares", "hessian", "drift"):
        setattr(whole, name, torch.stack([getattr(each, name) for each in finished]))
    return whole
