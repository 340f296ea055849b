"""Packed layers on several processes: tensor parallelism and DDP (docs/guides/distributed.md)."""

import io
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
    parallel,
)

from thinmat._backend.private import hide_from_ddp
from thinmat._nn.packed import frozen
from thinmat._nn.sparse import SparseLinear
from thinmat._ops.activations import activate
from thinmat._ops.linear import linear
from thinmat._weights.packed import PackedWeight

__all__ = ["ColwiseParallel", "RowwiseParallel", "prepare_for_ddp"]


class ColwiseParallel(parallel.ColwiseParallel):
    """PyTorch's style of that name, which also takes a 2:4 SparseLinear. Each rank computes some outputs."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, SparseLinear):
            return _shard(module, device_mesh, self, 0)
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """PyTorch's style of that name, which also takes a 2:4 SparseLinear. Each rank reads some inputs."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, SparseLinear):
            return _shard(module, device_mesh, self, 1)
        return super()._apply(module, device_mesh)


def prepare_for_ddp(model: nn.Module, process_group: dist.ProcessGroup | None = None) -> nn.Module:
    """Gives every rank the first one's packed weights, and tells DistributedDataParallel to leave them alone.

    Call it on the very module that you then wrap. It returns that module.
    """
    parameters = model.named_parameters(remove_duplicate=False)
    packed = {name: parameter for name, parameter in parameters if isinstance(parameter, PackedWeight)}
    for weight in packed.values():
        weight.data = _broadcast(weight, process_group, 0)
    hide_from_ddp(model, set(packed))
    return model


def _broadcast(weight: PackedWeight, group: dist.ProcessGroup | None, source: int) -> PackedWeight:
    """The stored form travels, since only the source knows the weight's format and size."""
    is_source, file = dist.get_rank(group) == source, io.BytesIO()
    if is_source:
        torch.save(weight.stored(), file)
    message = [file.getvalue()]
    dist.broadcast_object_list(message, group=group, group_src=source)
    if is_source:
        return weight
    return PackedWeight.from_stored(torch.load(io.BytesIO(message[0]), weight.device, weights_only=True))


def _shard(
    layer: SparseLinear, mesh: DeviceMesh, style: ColwiseParallel | RowwiseParallel, axis: int
) -> nn.Module:
    if type(layer) is not SparseLinear:
        raise TypeError(f"only a plain SparseLinear can be sharded, once; this is a {type(layer).__name__}")
    if layer.weight.pattern != "2:4":
        raise ValueError(f"the weight is {layer.weight.pattern}, and only a 2:4 one can be sharded")
    size, unit = layer.weight.shape[axis], mesh.size() * (8 if axis else 1)  # a mask byte has 8 columns
    if axis and (layer.weight.group_size or 0) > 0:
        unit = mesh.size() * layer.weight._descriptor.group_size
    if size % unit:
        side = "inputs" if axis else "outputs"
        raise ValueError(f"the layer has {size} {side}, and {mesh.size()} ranks need a multiple of {unit}")
    whole, source = layer.weight, style.src_data_rank
    if source is not None:
        whole = _broadcast(whole, mesh.get_group(), source)
    if layer.bias is not None:
        bias = distribute_tensor(layer.bias, mesh, [_per_row(axis)], src_data_rank=source)
        layer.bias = nn.Parameter(bias, layer.bias.requires_grad)
    layer.__class__ = _ShardedLinear  # parallelize_module cannot replace a submodule
    assert isinstance(layer, _ShardedLinear)
    layer.mesh, layer.style, layer.axis = mesh, style, axis
    layer.weight = frozen(layer.own_share(whole))
    return layer


def _per_row(axis: int) -> Placement:
    """Where a vector with an entry for each output lies."""
    return Replicate() if axis else Shard(0)


class _ShardedLinear(SparseLinear):
    """`weight` is this rank's share, cut along `axis`. The state dict describes the whole, in DTensors."""

    mesh: DeviceMesh
    style: ColwiseParallel | RowwiseParallel
    axis: int

    def own_share(self, whole: PackedWeight) -> torch.Tensor:
        return whole.chunk(self.mesh.size(), self.axis)[self.mesh.get_local_rank()].clone()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, self.style.input_layouts)
        y = self._from_own_inputs(x) if self.axis else self._own_outputs(x)
        y = y.redistribute(placements=self.style.output_layouts)
        return y.to_local() if self.style.use_local_output else y

    def _own_outputs(self, x: DTensor) -> DTensor:
        local = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        bias = self.bias.to_local() if isinstance(self.bias, DTensor) else None
        y = linear(local, self.weight, bias, activation=self.activation)
        return DTensor.from_local(y, self.mesh, [Shard(-1)])

    def _from_own_inputs(self, x: DTensor) -> DTensor:
        """The bias and the activation must wait for the sum over the ranks."""
        part = linear(x.redistribute(placements=[Shard(-1)]).to_local(), self.weight)
        y: Any = DTensor.from_local(part, self.mesh, [Partial()])
        layouts = self.style.output_layouts
        y = y.redistribute(placements=[Replicate()] if layouts[0].is_partial() else layouts)
        result: DTensor = activate(y if self.bias is None else y + self.bias.to(y.dtype), self.activation)  # type: ignore[assignment]
        return result

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight_shape"] = torch.tensor(
            [self.out_features, self.in_features], device="cpu"
        )
        for key, placement in (
            ("values", Shard(self.axis)),
            ("mask", Shard(self.axis)),
            ("scale", Shard(self.axis) if (self.weight.group_size or 0) > 0 else _per_row(self.axis)),
        ):
            if (name := f"{prefix}weight_{key}") in destination:
                destination[name] = DTensor.from_local(destination[name], self.mesh, [placement])

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *arguments: Any
    ) -> None:
        """Takes what `state_dict` gave. The share is then loaded as a layer of its own."""
        for name in [name for name in state_dict if name.startswith(f"{prefix}weight_")]:
            if isinstance(state_dict[name], DTensor):
                state_dict[name] = state_dict[name].to_local()
        shape = state_dict.get(f"{prefix}weight_shape")
        if shape is not None and shape.tolist() == [self.out_features, self.in_features]:
            state_dict[f"{prefix}weight_shape"] = torch.tensor(self.weight.shape, device="cpu")
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)
