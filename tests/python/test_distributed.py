"""Two processes that share a packed model must get what one process gets."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import thinmat
from reference import two_four
from thinmat.compat import torchao
from thinmat.distributed import ColwiseParallel, RowwiseParallel, prepare_for_ddp

FORMATS = [{}, {"dtype": torch.float8_e4m3fn}, {"dtype": torch.int8}, {"dtype": torch.int4, "group_size": -1}]


def make_model(seed, form, hidden=48):
    def layer(inputs, outputs, activation):
        packed = thinmat.pack(two_four(outputs, inputs, dtype=torch.float32), **form)
        return thinmat.SparseLinear.from_packed(
            packed, torch.randn(outputs, requires_grad=True), activation=activation
        )

    torch.manual_seed(seed)
    return nn.Sequential(layer(20, hidden, "silu"), layer(hidden, 16, "gelu"), nn.Linear(16, 8))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(shared, alone):
    for got, expected in zip(shared.parameters(), alone.parameters(), strict=True):
        if expected.requires_grad:
            torch.testing.assert_close(whole(got.grad), expected.grad)


def sharded(model, mesh, by_tokens=False):
    ends = Shard(0) if by_tokens else None
    plan = {"0": ColwiseParallel(input_layouts=ends), "1": RowwiseParallel(output_layouts=ends)}
    plan["2"] = ColwiseParallel(input_layouts=ends, use_local_output=False)
    return parallelize_module(model, mesh, plan)


def check_tensor_parallel(rank, mesh, form, by_tokens):
    """Each rank starts with weights of its own, and must end with the first one's."""
    shared, alone = sharded(make_model(rank, form), mesh, by_tokens), make_model(0, form)
    assert (shared[0].weight.shape, shared[1].weight.shape) == ((24, 20), (16, 24))
    x = torch.randn(6, 20, requires_grad=True)
    own = (x.chunk(2)[rank] if by_tokens else x).detach().requires_grad_()
    got, expected = shared(own).full_tensor(), alone(x)
    torch.testing.assert_close(got, expected)
    for y in (got, expected):
        y.square().sum().backward()
    torch.testing.assert_close(own.grad, x.grad.chunk(2)[rank] if by_tokens else x.grad)
    assert_same_gradients(shared, alone)


def check_checkpoint(mesh, form, folder, hidden=48):
    """It holds the whole weights, so it also loads where there is no sharding."""
    alone = make_model(0, form, hidden)
    checkpoint.save(sharded(copy.deepcopy(alone), mesh).state_dict(), checkpoint_id=folder)
    for model in (make_model(1, form, hidden), sharded(make_model(2, form, hidden), mesh)):
        checkpoint.load(state := model.state_dict(), checkpoint_id=folder)
        model.load_state_dict(state)
        torch.testing.assert_close(whole(model(x := torch.randn(3, 20))), alone(x))


def check_ddp(rank, form):
    shared, alone = DistributedDataParallel(prepare_for_ddp(make_model(rank, form))), make_model(0, form)
    for _ in range(2):
        x = torch.randn(6, 20)
        for model, batch in ((alone, x), (shared, x.chunk(2)[rank])):
            model.zero_grad()
            model(batch).square().mean().backward()
        assert_same_gradients(shared, alone)


def check_ddp_with_torchaos_layers(rank):
    def packed(seed):
        torch.manual_seed(seed)
        torchao.apply_fake_sparsity(layer := nn.Linear(16, 8))
        torchao.sparsify_(layer, torchao.semi_sparse_weight())
        return layer

    shared, x = DistributedDataParallel(prepare_for_ddp(packed(rank))), torch.ones(3, 16)
    assert torch.equal(shared(x), packed(0)(x))
    assert isinstance(shared.module.weight, torchao.SparseSemiStructuredTensor)


def check_refusals(mesh):
    with pytest.raises(ValueError, match="40 inputs, and 2 ranks need a multiple of 16"):
        sharded(make_model(0, {}, hidden=40), mesh)
    with pytest.raises(TypeError, match="once"):
        sharded(sharded(make_model(0, {}), mesh), mesh)
    with pytest.raises(RuntimeError, match="needs values"):
        sharded(make_model(0, {}), mesh).load_state_dict(make_model(0, {}).state_dict())
    with pytest.raises(NotImplementedError, match="prepare_for_ddp"):
        DistributedDataParallel(make_model(0, {}))


def worker(rank, folder):
    torch.set_num_threads(1)
    wait = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), wait, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    for number, form in enumerate(FORMATS):
        for by_tokens in (False, True):
            check_tensor_parallel(rank, mesh, form, by_tokens)
        check_checkpoint(mesh, form, folder / str(number))
        check_ddp(rank, form)
    check_checkpoint(mesh, {"dtype": torch.int4, "group_size": 32}, folder / "groups", hidden=128)
    check_ddp(rank, {"dtype": torch.int8, "quantize_x": True})
    check_ddp_with_torchaos_layers(rank)
    check_refusals(mesh)
    dist.barrier()
    dist.destroy_process_group()


def test_tensor_parallelism_and_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
