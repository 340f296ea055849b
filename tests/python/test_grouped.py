"""Stacks of experts, grouped_linear and expert_mlp."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F

import thinmat
from reference import assert_linear, randn, two_four
from thinmat import PackedWeight
from thinmat._backend import _native
from thinmat._backend.runtime import context_of
from thinmat._bench.eight_bit import looseness_of
from thinmat._bench.int4 import as_multiplied
from thinmat._reference import product_error

FP8 = torch.float8_e4m3fn
FORMATS = {
    "16-bit": {},
    "fp8": {"dtype": FP8},
    "int8 x int8": {"dtype": torch.int8, "quantize_x": True},
    "fp8 x fp8": {"dtype": FP8, "quantize_x": True},
    "int4": {"dtype": torch.int4, "group_size": 32},
}


@pytest.fixture(params=FORMATS)
def options(request, device):
    if request.param == "fp8 x fp8" and device.type == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("fp8 activations need Hopper")
    return FORMATS[request.param]


on_a_gpu = pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=pytest.mark.gpu)], indirect=True)


def stacked(experts, rows, columns, device="cpu", dtype=torch.float16):
    return two_four(experts * rows, columns, device, dtype).view(experts, rows, columns)


def ends(*numbers, device="cpu"):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def assert_near(got, expected, share=4e-3):
    """For results that were rounded on the way."""
    assert got.shape == expected.shape
    assert (got.double() - expected).abs().max() <= share * expected.abs().max()


def test_a_stack_is_its_experts(device, options):
    weight = stacked(3, 20, 72, device)
    stack, each = thinmat.pack(weight, **options), [thinmat.pack(one, **options) for one in weight]
    dense = torch.stack([one.unpack() for one in each])
    assert (stack.shape, stack.dim(), stack.numel()) == (weight.shape, 3, weight.numel())
    stored = stack.stored()
    assert stored["shape"].tolist() == [3, 20, 72]
    for key in stored.keys() & {"values", "mask", "scale"}:
        assert torch.equal(
            *(
                one.view(torch.uint8)
                for one in (stored[key], torch.stack([one.stored()[key] for one in each]))
            )
        )
    blank = torch.zeros_like(stack)
    assert not blank.unpack().any()
    same = stack, PackedWeight.from_stored(stored), pickle.loads(pickle.dumps(stack)), copy.deepcopy(stack)
    for other in (*same, blank.copy_(stack), stack.cpu().to(device)):
        assert torch.equal(other.unpack(), dense)
    every = slice(None)
    for index in (1, -1, slice(1, 3), (every, slice(1, 20, 2)), (every, every, slice(32, 70))):
        assert torch.equal(stack[index].unpack(), dense[index])


def test_a_stack_takes_any_strides_and_given_scales():
    weight = stacked(2, 6, 8).mT.contiguous().mT
    assert torch.equal(thinmat.pack(weight).unpack(), weight)
    scale = torch.rand(2, 6) + 0.5
    assert torch.equal(thinmat.pack(weight, dtype=FP8, scale=scale).stored()["scale"], scale)


def test_bad_stacks_are_refused():
    weight = stacked(3, 8, 16)
    stack = thinmat.pack(weight)
    with pytest.raises(ValueError, match=r"stored mask is \[2, 8, 2\]; expected \[3, 8, ...\]"):
        PackedWeight.from_stored(stack.stored() | {"mask": stack.stored()["mask"][:2]})
    with pytest.raises(ValueError, match="must be 2:4"):
        thinmat.pack(weight, "block16")
    with pytest.raises(ValueError, match="0 experts"):
        thinmat.pack(weight[:0])
    with pytest.raises(IndexError):
        stack[3]
    with pytest.raises(RuntimeError, match="write would be lost"):
        stack[0].copy_(weight[1])
    with pytest.raises(ValueError, match="is a stack"):
        thinmat.linear(randn(2, 16), stack)
    weight[2, 5, 4:7] = 1
    with pytest.raises(ValueError, match="expert 2: weight is not 2:4: row 5, columns 4-7"):
        thinmat.pack(weight)


@pytest.mark.parametrize("offsets", [(5, 5, 40, 47), (5, -3, 40, 2**31 - 1), (0, 0, 0, 0)])
def test_each_run_meets_its_expert_and_the_rest_is_zero(device, offsets):
    weight, x, bias = stacked(4, 50, 36, device), randn(50, 36, device=device), randn(4, 50, device=device)
    y = thinmat.grouped_linear(
        x, thinmat.pack(weight), ends(*offsets, device=device), bias, activation="relu"
    )
    begin = 0
    for expert, offset in enumerate(offsets):
        end = min(max(offset, begin), 50)
        assert_linear(y[begin:end], x[begin:end], weight[expert], bias[expert], "relu")
        begin = end
    assert not y[begin:].any()


@pytest.mark.parametrize("rows", [128, 24])
def test_gating(device, options, rows):
    stack, offsets = thinmat.pack(stacked(2, rows, 64, device), **options), ends(3, 9, device=device)
    x, bias = randn(10, 64, device=device), randn(2, rows, device=device)
    gate, up = thinmat.grouped_linear(x, stack, offsets, bias).double().chunk(2, 1)
    assert_near(
        thinmat.grouped_linear(x, stack, offsets, bias, activation="silu", gated=True), F.silu(gate) * up
    )


def test_every_kernel_under_uneven_routing(device, options):
    """On a GPU each block takes many tiles, of every width, so that a race between them would show."""
    experts, out, inputs, most = (24, 2048, 768, 900) if device.type == "cuda" else (3, 32, 64, 20)
    stack = thinmat.pack(stacked(experts, out, inputs, device), **options)
    offsets = (most * torch.linspace(0, 1, experts) ** 2).int()[torch.randperm(experts)].cumsum(0).tolist()
    exact_x = x = randn(offsets[-1], inputs, device=device)
    scale = None
    if stack.quantizes_x:
        x, scale = thinmat.quantize(x, stack.value_dtype)
        exact_x = x.float() * scale[:, None]
    weights = [as_multiplied(stack[expert]) for expert in range(experts)]
    suffix = "_w8a8" if stack.quantizes_x else "_w4" if stack.group_size else "_w8" if options else ""
    rows = itertools.takewhile(
        bool, (_native.kernel_name(context_of(device), at) for at in itertools.count())
    )
    for kernel in [None, *(name for operation, name in rows if operation == f"grouped_linear{suffix}")]:
        try:
            y = thinmat.grouped_linear(x, stack, ends(*offsets, device=device), x_scale=scale, kernel=kernel)
        except RuntimeError as error:
            if kernel and "does not take this number type" in str(error):
                continue
            raise
        for weight, (begin, end) in zip(weights, itertools.pairwise([0, *offsets]), strict=True):
            if end > begin:
                assert product_error(y[begin:end], exact_x[begin:end], weight, looseness_of(stack)) <= 1, (
                    kernel
                )
        y.fill_(torch.nan)  # a later result may get this memory


def test_x_may_be_rounded_already(device):
    stack = thinmat.pack(stacked(2, 16, 32, device), **FORMATS["int8 x int8"])
    x, offsets = randn(5, 32, device=device), ends(2, 5, device=device)
    values, scale = thinmat.quantize(x, torch.int8)
    assert torch.equal(
        thinmat.grouped_linear(values, stack, offsets, x_scale=scale),
        thinmat.grouped_linear(x, stack, offsets),
    )


def test_bad_calls_are_refused():
    stack, x, offsets = thinmat.pack(stacked(2, 9, 8)), randn(4, 8), ends(1, 4)
    ids, weights = torch.zeros(4, 2, dtype=torch.long), torch.ones(4, 2)
    for error, words, call in (
        (ValueError, "expected a stack", lambda: thinmat.grouped_linear(x, stack[0], offsets)),
        (TypeError, "expected torch.int32", lambda: thinmat.grouped_linear(x, stack, offsets.long())),
        (ValueError, r"offsets is \[1\]", lambda: thinmat.grouped_linear(x, stack, offsets[:1])),
        (ValueError, r"expected \[rows, 8\]", lambda: thinmat.grouped_linear(x[None], stack, offsets)),
        (ValueError, "bias has rank 1", lambda: thinmat.grouped_linear(x, stack, offsets, randn(9))),
        (ValueError, "9 outputs", lambda: thinmat.grouped_linear(x, stack, offsets, gated=True)),
        (TypeError, "int32 or int64", lambda: thinmat.expert_mlp(x, weights, weights, stack, stack)),
        (ValueError, "to go with x", lambda: thinmat.expert_mlp(x[:3], ids, weights, stack, stack)),
        (ValueError, "routing_weights is", lambda: thinmat.expert_mlp(x, ids, weights.T, stack, stack)),
        (ValueError, "down has 1", lambda: thinmat.expert_mlp(x, ids, weights, stack, stack[:1])),
        (ValueError, "down takes 8", lambda: thinmat.expert_mlp(x, ids, weights, stack, stack, gated=False)),
    ):
        with pytest.raises(error, match=words):
            call()


class Layer:
    """Five experts. Some choices name none, and one expert is never chosen."""

    def __init__(self, device, width=64, x_dtype=torch.float16, **options):
        self.up, self.down = (
            thinmat.pack(stacked(5, *sizes, device, x_dtype), **options)
            for sizes in ((2 * width, 36), (36, width))
        )
        self.biases = [randn(5, size, device=device, dtype=x_dtype) for size in (2 * width, 36)]

    def draw(self, *tokens):
        ids = torch.tensor([-1, 0, 1, 3, 4, 5])[torch.randint(6, (*tokens, 3))].to(self.up.device)
        return (
            randn(*tokens, 36, device=ids.device, dtype=self.up.dtype),
            ids,
            torch.rand(ids.shape).to(ids.device),
        )

    def __call__(self, x, ids, weights, **options):
        return thinmat.expert_mlp(x, ids, weights, self.up, self.down, *self.biases, **options)

    def exact(self, x, ids, weights, between=lambda z: F.silu(z.chunk(2, -1)[0]) * z.chunk(2, -1)[1]):
        y = 0
        for expert, (up, down) in enumerate(
            zip(self.up.unpack().double(), self.down.unpack().double(), strict=True)
        ):
            up_bias, down_bias = (each[expert].double() for each in self.biases)
            own = F.linear(between(F.linear(x.double(), up, up_bias)), down, down_bias)
            y = y + own * (weights.double() * (ids == expert)).sum(-1, keepdim=True)
        return y


def test_the_layer_matches_dense_experts(device, options):
    layer = Layer(device, **options)
    inputs = layer.draw(2, 21)
    share = 4e-3 if "quantize_x" not in options else 8e-2 if options["dtype"] == FP8 else 3e-2
    assert_near(y := layer(*inputs), layer.exact(*inputs), share)
    assert torch.equal(y, layer(*inputs))
    assert layer(*layer.draw(0)).shape == (0, 36)


def test_the_activation_may_be_a_function(device):
    def interleaved(z):
        return z[..., ::2].clamp(max=1).sigmoid() * (z[..., 1::2] + 1)

    layer = Layer(device, width=12)
    inputs = layer.draw(9)
    assert_near(layer(*inputs, activation=interleaved), layer.exact(*inputs, interleaved))


@pytest.mark.parametrize("compiles", [False, True])
def test_gradients_reach_x_the_routing_weights_and_the_biases(device, compiles):
    layer = Layer(device, width=12)
    x, ids, weights = layer.draw(11)
    leaves, grad = [each.requires_grad_() for each in (x, weights, *layer.biases)], torch.randn_like(x)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    got = torch.autograd.grad(run(x, ids, weights), leaves, grad)
    for own, exact in zip(got, torch.autograd.grad(layer.exact(x, ids, weights), leaves, grad), strict=True):
        assert_near(own, exact.double(), 1e-2)


@pytest.mark.parametrize("name", ["16-bit", "int8 x int8"])
def test_compiling_with_any_number_of_tokens(device, name):
    layer = Layer(device, **FORMATS[name])
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        for tokens in (7, 12):
            inputs = layer.draw(tokens)
            assert torch.equal(compiled(*inputs), layer(*inputs))


def test_autocast(device):
    layer = Layer(device, x_dtype=torch.bfloat16)
    x, ids, weights = layer.draw(6)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x.float(), ids, weights)
        with pytest.raises(TypeError, match="lacks the range"):
            Layer(device)(x, ids, weights)
    assert torch.equal(y, layer(x, ids, weights))


@on_a_gpu
def test_a_graph_replays_with_other_routing(device, options):
    layer = Layer(device, **options)
    inputs, graph = layer.draw(40), torch.cuda.CUDAGraph()
    layer(*inputs)
    with torch.cuda.graph(graph):
        y = layer(*inputs)
    for _ in range(5):
        for old, new in zip(inputs, layer.draw(40), strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(y, layer(*inputs))
