"""int4 2:4 layers, beside F.linear, and humming-kernels' dense int4 on a GPU or our int8 on the CPU."""

import copy
import importlib
import importlib.util
from functools import partial

import torch
from torch import Tensor

import thinmat
from thinmat._backend.runtime import INT4
from thinmat._bench.case import Case, Contest, trying_a_peer
from thinmat._bench.tables import DENSE_INT4
from thinmat._bench.timing import Calls
from thinmat._reference import product_error
from thinmat._weights.formats import GROUP_SIZES


def as_multiplied(weight: thinmat.PackedWeight) -> Tensor:
    """Only a GPU's int4 kernels round a value times its scale."""
    exact = weight if weight.group_size and weight.is_cuda else weight.to(torch.float32)
    assert isinstance(exact, thinmat.PackedWeight)
    return exact.unpack()


def _humming_calls(case: Case, x: Tensor, weight: Tensor) -> Calls:
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=case.out,
        shape_k=case.inputs,
        weight_config={"dtype": "int4", "group_size": GROUP_SIZES[0]},
        torch_dtype=case.dtype,
    )
    layer.to(case.device).load_from_unquantized(weight)
    layer.transform()
    layer(x)  # which compiles its kernel
    copies = [copy.copy(layer) for _ in case.cold_copies(weight.numel() // 2)]
    for each in copies:
        each._parameters = copy.deepcopy(layer._parameters)
    return [partial(each, x) for each in copies]


def _int8_calls(case: Case, x: Tensor, weight: Tensor) -> Calls:
    """A shared CPU's speed drifts too much to compare the rows of two suites."""
    packed = thinmat.pack(weight, dtype=torch.int8)
    multiply = partial(thinmat.linear, x, kernel=case.kernel)
    return [partial(multiply, packed.clone()) for _ in case.cold_copies(packed.nbytes)]


def prepare(case: Case) -> Contest:
    x, weight = case.randn(case.tokens, case.inputs), thinmat.prune(case.randn(case.out, case.inputs))
    packed, multiply = thinmat.pack(weight, dtype=INT4), partial(thinmat.linear, x, kernel=case.kernel)
    with thinmat.record_kernels() as kernels:
        y = multiply(packed)
    contest = Contest(
        kernel=kernels[-1],
        error=product_error(y, x, as_multiplied(packed)),
        bytes=packed.nbytes + x.nbytes + y.nbytes,
        multiply_adds=case.tokens * weight.numel() / 2,
        sparse=[partial(multiply, packed.clone()) for _ in case.cold_copies(packed.nbytes)],
        dense=case.dense_linear(x, weight),
    )
    if case.with_peers and case.device.type == "cpu":
        contest.peers = {"2:4 int8": _int8_calls(case, x, weight)}
    elif case.with_peers and importlib.util.find_spec("humming"):
        with trying_a_peer("humming-kernels"):
            contest.peers = {DENSE_INT4: _humming_calls(case, x, weight)}
    return contest


OPERATIONS = {"linear_int4": prepare}
