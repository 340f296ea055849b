"""Two processes with half of a batch each must get the gradients that one gets from all of it."""

import copy
import datetime

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import thinmat


def with_ddp(model):
    return DistributedDataParallel(model)


def with_fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def train_both_ways(wrap, rank):
    torch.manual_seed(0)
    # Shards of 9 rows cut through tiles, whose masks must still be those of the whole weight.
    alone = nn.Sequential(
        thinmat.TrainingLinear(16, 18, decay=0.5),
        nn.GELU(),
        # Processes that gathered these in different orders would swap their shards.
        *(thinmat.TrainingLinear(18, 18, decay=0.5) for _ in range(6)),
        thinmat.TrainingLinear(18, 10, sparse="activations"),
    )
    shared = wrap(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (alone, shared)]
    for step in range(3):
        x = torch.randn(16, 16)
        for model, batch in ((alone, x), (shared, x.chunk(2)[rank])):
            if step == 2:
                thinmat.train_dense(model)
            model(batch).square().mean().backward()
        for expected, got in zip(alone.parameters(), shared.parameters(), strict=True):
            torch.testing.assert_close(
                got.grad.full_tensor() if wrap is with_fsdp2 else got.grad, expected.grad
            )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def keep_a_mask_both_ways(wrap, rank):
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(16, 18), nn.GELU(), nn.Linear(18, 10))
    thinmat.prune_model(alone, method="magnitude")
    thinmat.train_sparse(alone)
    shared = wrap(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in (alone, shared)]
    for x in torch.randn(3, 16, 16):
        for model, batch, optimizer in zip((alone, shared), (x, x.chunk(2)[rank]), optimizers, strict=True):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    for expected, got in zip(alone.parameters(), shared.parameters(), strict=True):
        whole = got.full_tensor() if wrap is with_fsdp2 else got
        torch.testing.assert_close(whole, expected)
        assert (whole == 0).equal(expected == 0)
    assert alone[0].weight.count_nonzero() == 16 * 9


def worker(rank, meeting_place):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting_place, datetime.timedelta(seconds=120), world_size=2, rank=rank)
    for wrap in (with_ddp, with_fsdp2):
        train_both_ways(wrap, rank)
        keep_a_mask_both_ways(wrap, rank)
    dist.barrier()
    dist.destroy_process_group()


def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, ((tmp_path / "store").as_uri(),), nprocs=2)
