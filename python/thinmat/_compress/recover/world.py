"""The processes that share a run. Each method is also right for one process alone."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from thinmat._backend.console import tell
from thinmat._backend.private import tree_map_only
from thinmat._compress.batches import Batch, tensors_in
from thinmat._compress.schedule import gathered

Value = TypeVar("Value")


class World:
    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        if group is not None and self.size > 1:
            self.mesh = dist.device_mesh.DeviceMesh.from_group(group, device.type)

    def tell(self, message: str) -> None:
        if self.rank == 0:
            tell(message)

    def each(self, value: Value) -> list[Value]:
        """Every process's value."""
        return gathered(value, self.group if self.size > 1 else None)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor := tensor.clone(), group=self.group)
        return tensor

    def share_of(self, batch: Batch) -> tuple[Batch, float]:
        """This process's rows, and their weight. One that has none repeats a row, with no weight."""
        if self.size == 1:
            return batch, 1.0
        has_rows = self.rank < rows_in(batch)
        return some_rows(batch, slice(self.rank, None, self.size) if has_rows else slice(1)), float(has_rows)

    def shard(self, modules: Iterable[nn.Module]) -> None:
        """With FSDP2, which splits each parameter by rows. Inner modules come first."""
        from torch.distributed.fsdp import fully_shard

        for module in modules:
            scalars = {each for each in module.parameters() if not each.dim()}
            for each in scalars:
                each.data = each.data.to(self.device)
            fully_shard(module, mesh=self.mesh, reshard_after_forward=True, ignored_params=scalars)

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """This process's rows of a parameter or gradient."""
        return tensor.detach().to_local() if self.size > 1 else tensor.detach()  # type: ignore[attr-defined]

    def whole(self, part: torch.Tensor, rows: int, dim: int = 0) -> torch.Tensor:
        """All the rows, from each process's."""
        if self.size == 1:
            return part
        shape = list(part.shape)
        shape[dim] = -(-rows // self.size)
        parts = [part.new_zeros(shape, device=self.device) for _ in range(self.size + 1)]
        parts[-1].narrow(dim, 0, part.shape[dim]).copy_(part)
        dist.all_gather(parts[:-1], parts[-1], self.group)
        return torch.cat(parts[:-1], dim).narrow(dim, 0, rows)

    def own_rows(self, rows: int) -> slice:
        most = -(-rows // self.size)
        return slice(self.rank * most, (self.rank + 1) * most)


def rows_in(batch: Batch) -> int:
    return len(next(each for each in tensors_in(as_tree(batch)) if each.dim()))


def as_tree(batch: Batch) -> Any:
    return dict(batch) if isinstance(batch, Mapping) else batch


def shape_of(batch: Batch) -> str:
    """The same for batches that differ only in their tensors' values."""
    return repr(tree_map_only(torch.Tensor, lambda each: (each.shape, each.dtype), as_tree(batch)))


def some_rows(batch: Batch, rows: slice) -> Batch:
    """Tensors of another length, such as a table of positions, belong to every row."""
    count = rows_in(batch)
    part: Batch = tree_map_only(
        torch.Tensor, lambda each: each[rows] if each.shape[:1] == (count,) else each, as_tree(batch)
    )
    return part
