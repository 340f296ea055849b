"""A packed MLP under tensor parallelism, and under DistributedDataParallel, on the CPU.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module

import thinmat
from thinmat.distributed import ColwiseParallel, RowwiseParallel, prepare_for_ddp


def main() -> None:
    torch.manual_seed(0)  # so that every rank starts from the same model
    model, x = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)), torch.randn(8, 64)
    thinmat.prune_model(model, "2:4")
    thinmat.sparsify(model)

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    split = parallelize_module(copy.deepcopy(model), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with torch.no_grad():
        torch.testing.assert_close(split(x), model(x))

    replicated = nn.parallel.DistributedDataParallel(prepare_for_ddp(model))
    replicated(x + dist.get_rank()).sum().backward()
    trained = [name for name, parameter in model.named_parameters() if parameter.grad is not None]
    print(f"rank {dist.get_rank()}: the split model gives the same result, and DDP trains {trained}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
