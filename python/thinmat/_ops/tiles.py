"""An order of an image's or a video's tokens in which each block is a compact tile.

The grid is cut into strips, 8 rows high in an image and 4 rows by 4 frames in a video. A strip is read column
by column, and every other one backwards. So any run of tokens is a box, whatever the grid's sizes:

    0 2 4 6       a grid of 4 x 4, with strips of 2
    1 3 5 7
    e c a 8
    f d b 9
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SPAN = 1 << 20  # more than any coordinate


class Tiles(NamedTuple):
    order: Tensor  # of the grid's own tokens
    start: int  # where those begin in the sequence

    def order_of(self, tokens: int) -> Tensor:
        """The whole sequence, with the grid first, so that other tokens do not shift its tiles."""
        end, places = self.start + self.order.shape[0], torch.arange(tokens, device=self.order.device)
        return torch.cat([self.order + self.start, places[: self.start], places[end:]])


def order_of_positions(frames: Tensor, rows: Tensor, columns: Tensor, is_video: bool) -> Tensor:
    depth, height = (4, 4) if is_video else (1, 8)
    strip = rows // height
    along = torch.where(strip % 2 == 0, columns, SPAN - 1 - columns)
    return ((frames // depth * SPAN + strip) * SPAN + along).argsort(stable=True)


def order_of_grid(grid: Sequence[int], device: torch.device) -> Tensor:
    """For tokens in row-major order on ([frames,] rows, columns)."""
    places, (rows, columns) = torch.arange(math.prod(grid), device=device), grid[-2:]
    is_video = len(grid) == 3 and grid[0] > 1
    return order_of_positions(
        places // (rows * columns), places // columns % rows, places % columns, is_video
    )


def reordered(x: Tensor, order: Tensor) -> Tensor:
    """Of [batch, heads, tokens, size]. It keeps the order of heads and tokens in memory."""
    if x.stride(1) < x.stride(2):
        return x.transpose(1, 2).index_select(1, order).transpose(1, 2)
    return x.index_select(2, order)


def inverse_of(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=order.device))
