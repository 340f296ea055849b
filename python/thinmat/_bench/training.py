"""2:4 training: pruning beside PyTorch's, and a layer's forward pass and whole step beside nn.Linear's."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import thinmat
from thinmat._backend.private import prune_in_tiles
from thinmat._bench.case import Case, Contest, trying_a_peer
from thinmat._ops.transposable import prune_operand
from thinmat._reference import greedy_mask, product_error, pruned_by_token


def _weights(case: Case) -> list[Tensor]:
    if case.kernel:
        raise ValueError("--kernel does not apply to the training suite")
    weight = case.randn(case.out, case.inputs)
    return [weight.clone() for _ in case.cold_copies(weight.nbytes)]


def prepare_pruning(case: Case) -> Contest:
    weights = _weights(case)
    with thinmat.record_kernels() as kernels:
        pruned = prune_operand(weights[0], case.dtype, with_transpose=True)
    expected = weights[0] * greedy_mask(weights[0])
    got = [thinmat.PackedWeight(each.data, each.descriptor).unpack() for each in (pruned, pruned.turned())]
    contest = Contest(
        kernel=kernels[-1],
        error=0 if torch.equal(got[0], expected) and torch.equal(got[1], expected.t()) else math.inf,
        bytes=expected.nbytes + 2 * pruned.data.nbytes,
        multiply_adds=0,
        sparse=[partial(prune_operand, weight, case.dtype, with_transpose=True) for weight in weights],
        dense=(),
    )
    if case.with_peers and case.device.type == "cuda":
        with trying_a_peer("PyTorch's pruning in tiles"):
            theirs = partial(prune_in_tiles, algorithm="", use_cutlass=False)
            theirs(weights[0])
            contest.peers = {"PyTorch": [partial(theirs, weight) for weight in weights]}
    return contest


def _forward(layer: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    with torch.inference_mode():
        return (layer(x),)


def _step(layer: nn.Linear, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), grad)


def _prepare_layer(case: Case, backward: bool, sparse: str = "weight") -> Contest:
    dense_layers = []
    for weight in _weights(case):
        dense_layers.append(nn.Linear(case.inputs, case.out, bias=False, device="meta"))
        dense_layers[-1].weight = nn.Parameter(weight)
    layers = [thinmat.TrainingLinear.from_dense(layer, sparse=sparse) for layer in dense_layers]
    x, grad = case.randn(case.tokens, case.inputs), case.randn(case.tokens, case.out)
    call = partial(_step, x=x.detach().requires_grad_(), grad=grad) if backward else partial(_forward, x=x)
    with thinmat.record_kernels() as kernels:
        results = call(layers[0])

    # The dense product of a step is PyTorch's own, so only the sparse ones are checked.
    if sparse == "weight":
        pruned = weight * greedy_mask(weight)
        checks = [(results[0], x, pruned), *([(results[1], grad, pruned.t())] if backward else [])]
    else:
        checks = [(results[0], pruned_by_token(x), weight)]
    return Contest(
        kernel=kernels[1],
        error=torch.tensor([product_error(*check) for check in checks]).max().item(),
        bytes=weight.nbytes + x.nbytes + grad.nbytes,
        multiply_adds=case.tokens * weight.numel() * (2.5 if sparse != "weight" else 2 if backward else 0.5),
        sparse=[partial(call, layer) for layer in layers],
        dense=[partial(call, layer) for layer in dense_layers],
    )


prepare_forward = partial(_prepare_layer, backward=False)
prepare_step = partial(_prepare_layer, backward=True)
prepare_activation_step = partial(_prepare_layer, backward=True, sparse="activations")

OPERATIONS: dict[str, Callable[[Case], Contest]] = {
    "prune_and_pack": prepare_pruning,
    "training_forward": prepare_forward,
    "training_step": prepare_step,
    "activation_step": prepare_activation_step,
}
