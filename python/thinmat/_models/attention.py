"""What sparsify_attention does at each call of a model's attention, whatever its library, and its report."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinmat._backend.autocast import autocast_dtype
from thinmat._backend.private import keeps_its_address
from thinmat._backend.runtime import FLOAT_DTYPES, note_kernel
from thinmat._ops.attention import MAX_HEAD_SIZE, checked_operands
from thinmat._ops.auto_attention import attend_within
from thinmat._ops.select_blocks import marked
from thinmat._ops.tiles import Tiles

# Why a call ran densely.
REASONS = {
    "short": "short input",
    "cross": "cross-attention",
    "mask": "a mask or bias that blocks cannot express",
    "first_steps": "a diffusion's first steps",
    "training": "dropout, or training a causal model",
    "type": "a number type or head size with no kernel",
    "backend": "a back end other than scaled_dot_product_attention",
}

# The places of a report's totals, after those of the reasons.
CALLS, KEPT, ERROR, WORST = range(len(REASONS), len(REASONS) + 4)

# Under these lengths, choosing blocks costs about what it saves.
LEAST_TOKENS = {"cuda": 12288, "cpu": 4096}

# What a prompt ends with decides the next token, and is too short to show in an average error.
LAST_QUERIES = 64


def least_tokens(min_tokens: int | None, device: torch.device) -> int:
    return (
        LEAST_TOKENS["cuda" if device.type == "cuda" else "cpu"] if min_tokens is None else max(min_tokens, 2)
    )


class AttentionReport:
    """The calls of a model's attention so far. Reading it waits for a GPU."""

    def __init__(self) -> None:
        # On the devices, so that counting needs no wait, and goes on in compiled code and in CUDA graphs.
        self._totals: dict[torch.device, Tensor] = {}
        self._undoings: list[Callable[[], object]] = []

    def _totals_on(self, device: torch.device) -> Tensor:
        if device not in self._totals:
            with torch.inference_mode(False):
                self._totals[device] = keeps_its_address(
                    torch.zeros(WORST + 1, dtype=torch.float64, device=device)
                )
        return self._totals[device]

    def _read(self, place: int) -> list[float]:
        return [float(totals[place]) for totals in self._totals.values()]

    @property
    def sparse_calls(self) -> int:
        return int(sum(self._read(CALLS)))

    @property
    def dense_calls(self) -> dict[str, int]:
        """By reason, for those that occurred."""
        counts = {reason: int(sum(self._read(place))) for place, reason in enumerate(REASONS)}
        return {reason: count for reason, count in counts.items() if count}

    @property
    def kept(self) -> float:
        """The mean share of visible blocks that a head of a sparse call kept."""
        return sum(self._read(KEPT)) / calls if (calls := self.sparse_calls) else 1.0

    @property
    def error(self) -> float:
        """The mean estimated error of such a head."""
        return sum(self._read(ERROR)) / max(self.sparse_calls, 1)

    @property
    def worst_error(self) -> float:
        return max(self._read(WORST), default=0.0)

    def reset(self) -> None:
        """Forgets the calls so far."""
        for totals in self._totals.values():
            totals.zero_()

    def undo(self) -> None:
        """Gives the model its own attention back."""
        while self._undoings:
            self._undoings.pop()()

    def __repr__(self) -> str:
        sparse, dense = self.sparse_calls, self.dense_calls
        lines = [f"{sparse} of {sparse + sum(dense.values())} attention calls were sparse"]
        if sparse:
            lines[0] += (
                f": {self.kept:.1%} of blocks kept, estimated error {self.error:.3f} on average "
                f"and {self.worst_error:.3f} at worst"
            )
        return "\n".join(lines + [f"  {count} dense: {REASONS[reason]}" for reason, count in dense.items()])


class ModelAttention:
    """The settings of one model, and what its hook found in the inputs of the present pass."""

    def __init__(
        self,
        report: AttentionReport,
        budget: tuple[int, float],
        block: int | None,
        fill: bool | None,
        min_tokens: int | None,
    ) -> None:
        self.report, self.budget, self.block = report, budget, block
        self.fill, self.min_tokens = fill, min_tokens
        self.order: Tensor | None = None  # of the grid's tokens, in tiles
        self.is_grid_last = False
        self.is_early: bool | Tensor = False  # a tensor in compiled code, which cannot wait to read it

    def reason_to_be_dense(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> str | None:
        if not causal and q.shape[-2] != k.shape[-2]:
            return "cross"
        if q.shape[-2] < least_tokens(self.min_tokens, q.device):
            return "short"
        if self.is_early is True:
            return "first_steps"
        dtypes = FLOAT_DTYPES if q.device.type == "cpu" else FLOAT_DTYPES[:2] if q.is_cuda else ()
        has_kernel = (autocast_dtype(q) or q.dtype) in dtypes and q.dim() == 4 and q.shape[3] % 8 == 0
        return None if has_kernel and max(q.shape[3], v.shape[3]) <= MAX_HEAD_SIZE else "type"

    def count_dense(self, reason: str, device: torch.device) -> None:
        note_kernel("dense")
        if device.type in LEAST_TOKENS:
            self.report._totals_on(device)[list(REASONS).index(reason)].add_(1)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        real: Tensor | None,
        causal: bool,
        scale: float | None,
        training: bool,
    ) -> Tensor:
        """`real` says which keys are not padding, and the queries are the last of those tokens."""
        q, k, v = checked_operands(q=q, k=k, v=v)
        tiles, others = None, -1 if self.order is None else q.shape[2] - self.order.shape[0]
        if self.order is not None and not causal and 0 <= others <= self.order.shape[0]:
            tiles = Tiles(self.order, others if self.is_grid_last else 0)
        exact = marked([(-LAST_QUERIES, q.shape[2])] if causal else [], q, "the last queries")
        if isinstance(self.is_early, Tensor):
            early = self.is_early.to(q.device).expand(q.shape[2])
            exact = early if exact is None else early | exact
        o, stats = attend_within(
            q,
            k,
            v,
            self.budget,
            block=self.block,
            fill=False if training else self.fill,  # a checkpointed layer must compute the same twice
            tiles=tiles,
            marks=(exact, None),
            padding=(None if real is None else real[:, -q.shape[2] :], real),
            scale=scale,
            diagonal=k.shape[2] - q.shape[2] if causal else None,
        )
        if stats.kept.numel():
            self._count_sparse(stats.kept, stats.error)
        return o

    def _count_sparse(self, kept: Tensor, error: Tensor) -> None:
        totals = self.report._totals_on(kept.device)
        added = torch.stack([torch.ones_like(kept), kept, error]).mean((1, 2))
        if isinstance(self.is_early, Tensor):
            early = self.is_early.to(kept.device)
            totals[list(REASONS).index("first_steps")].add_(early)
            added = added * ~early
        totals[CALLS:WORST].add_(added)
        totals[WORST].clamp_(min=error.max())


def key_padding_of(mask: Any, k: Tensor) -> Tensor | None:
    """[batch, keys], if a mask of scaled_dot_product_attention only hides whole keys."""
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1:] != (1, 1, k.shape[2]):
        return None
    return mask[:, 0, 0].expand(k.shape[0], -1)  # type: ignore[no-any-return]
