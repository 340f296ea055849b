import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import thinmat
from reference import ACTIVATIONS, assert_linear, randn, two_four


@pytest.fixture
def layer(device):
    weight = two_four(72, 96, device)
    return weight, thinmat.pack(weight), randn(72, device=device)


VIEWS = {
    "transposed": lambda big: big[:96, :40].t(),
    "sliced": lambda big: big[:40, 8:104],
    "every other": lambda big: big[::2, ::2][:, :96],
    "odd start": lambda big: big.flatten()[1 : 1 + 5 * 96].view(5, 96),
    "rank 4, permuted": lambda big: big[:24, :96].unflatten(0, (2, 3, 4)).permute(2, 0, 1, 3),
    "expanded": lambda big: big[0, :96].expand(7, 96),
    "rank 5, evenly spaced": lambda big: big[:24:2, :96].unflatten(0, (3, 1, 2, 2)),
    "rank 3, unevenly spaced": lambda big: big[:24, :96].unflatten(0, (4, 6))[:, :5],
    "lazily negated": lambda big: torch._neg_view(big[:3, :96]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_of_x(device, layer, name):
    weight, packed, bias = layer
    x = VIEWS[name](randn(200, 200, device=device))
    y = thinmat.linear(x, packed, bias)
    assert y.is_contiguous()
    assert_linear(y, x, weight, bias)


def test_views_of_the_weight_and_bias(device):
    weight, x = two_four(24, 64, device), randn(3, 64, device=device)
    bias = torch._neg_view(randn(48, device=device)[::2])
    packed = thinmat.pack(torch._neg_view(weight.t().contiguous().t()))
    assert_linear(thinmat.linear(x, packed, bias), x, -weight, bias)


def test_tensors_that_start_at_any_byte():
    def misaligned(tensor):
        buffer = bytearray(b"?" + tensor.numpy().tobytes())
        return torch.frombuffer(buffer, dtype=tensor.dtype, offset=1).view(tensor.shape)

    weight, x, bias = two_four(24, 64), randn(3, 64), randn(24)
    assert torch.equal(thinmat.prune(misaligned(weight)), weight)
    stored = thinmat.pack(misaligned(weight)).stored()
    packed = thinmat.PackedWeight.from_stored(stored | {"values": misaligned(stored["values"])})
    assert_linear(thinmat.linear(misaligned(x), packed, misaligned(bias)), x, weight, bias)


def test_functional_linear_takes_a_packed_weight(device, layer):
    weight, packed, bias = layer
    x = randn(72, 96, device=device)  # as many tokens as outputs
    assert_linear(F.linear(x, packed, bias=bias), x, weight, bias)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("batch", [(), (2, 5)])
def test_gradients(device, activation, batch):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    weight = two_four(40, 64, device, dtype)
    leaves = [randn(*shape, device=device, dtype=dtype).requires_grad_() for shape in ((*batch, 64), (40,))]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    grad = randn(*batch, 40, device=device, dtype=dtype)
    y = thinmat.linear(leaves[0], thinmat.pack(weight), leaves[1], activation=activation)
    with thinmat.record_kernels() as kernels:
        y.backward(grad)
    assert kernels[-1] == "dense"
    ACTIVATIONS[activation](F.linear(exact[0], weight.double(), exact[1])).backward(grad.double())
    tolerance = 16 * torch.finfo(dtype).eps
    for leaf, reference in zip(leaves, exact, strict=True):
        torch.testing.assert_close(leaf.grad.double(), reference.grad, rtol=tolerance, atol=tolerance)


def test_forward_mode_is_refused_and_not_dropped(layer):
    weight, packed, _ = layer
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: thinmat.linear(x, packed), (weight,), (weight,))


def test_opcheck(device, layer):
    weight, packed, bias = layer
    x = randn(2, 3, 96, device=device).requires_grad_()
    for extras in ((None, packed._descriptor, None), (bias.requires_grad_(), packed._descriptor, "gelu")):
        results = torch.library.opcheck(torch.ops.thinmat.linear, (x, packed._data, *extras, None))
        assert set(results.values()) == {"SUCCESS"}
    torch.library.opcheck(torch.ops.thinmat.unpack, (packed._data, packed._descriptor))
    torch.library.opcheck(torch.ops.thinmat.prune, (weight.t().requires_grad_(), 1, 0.0))


def test_compiles_whole_with_a_changing_token_count(device, layer):
    weight, packed, bias = layer
    module = thinmat.SparseLinear.from_packed(packed, bias)
    compiled = torch.compile(lambda x: module(x.transpose(0, 1)).flatten(0, 1), fullgraph=True)
    for tokens in (3, 17, 1, 200):
        x = randn(2, tokens, 96, device=device)
        assert_linear(compiled(x), x.transpose(0, 1).flatten(0, 1), weight, bias)
    assert module.bfloat16().weight.dtype == torch.bfloat16  # compiling leaves weak references to the weight


def replace_parameter(module, new):
    module._parameters["weight"] = new.weight  # as accelerate does


def replace_all_parameters(module, new):
    module._parameters = dict(new._parameters)  # as DataParallel does


WEIGHT_CHANGES = {
    "assign": lambda module, new: setattr(module, "weight", new.weight),
    "parameters": replace_parameter,
    "update": lambda module, new: module._parameters.update(weight=new.weight),
    "all": replace_all_parameters,
    "data": lambda module, new: setattr(module.weight, "data", new.weight),
    "load": lambda module, new: module.load_state_dict(new.state_dict()),
    "swap": lambda module, new: torch.utils.swap_tensors(module.weight, new.weight),
}


@pytest.mark.parametrize(
    ("change", "history"),
    [*((change, "new") for change in WEIGHT_CHANGES), ("parameters", "copied"), ("parameters", "exported")],
)
def test_a_compiled_layer_follows_its_weight(device, layer, change, history):
    old, packed, _ = layer
    new = old.flip(0)
    model = torch.nn.Sequential(thinmat.SparseLinear.from_packed(packed.clone()))
    model = copy.deepcopy(model) if history == "copied" else model
    torch.compiler.reset()
    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), randn(4, 96, device=device)
    with torch.no_grad():
        if history == "exported":
            assert_linear(torch.export.export(model, (x,)).module()(x), x, old)
        for _ in range(3):  # later calls may take a short cut through the checks
            assert_linear(compiled(x), x, old)
        for weight in (new, -old):
            WEIGHT_CHANGES[change](model[0], thinmat.SparseLinear.from_packed(thinmat.pack(weight)))
            for _ in range(3):
                assert_linear(compiled(x), x, weight)


@torch.no_grad()
def test_a_functional_call_compiles_and_leaves_the_layer_as_it_was(device, layer):
    weight, packed, _ = layer
    module, other = thinmat.SparseLinear.from_packed(packed), thinmat.pack(-weight)

    def both(x):
        return torch.func.functional_call(module, {"weight": other}, (x,)), module(x)

    x = randn(4, 96, device=device)
    for run in (both, torch.compile(both, fullgraph=True, backend="aot_eager"), both):
        for y, expected in zip(run(x), (-weight, weight), strict=True):
            assert_linear(y, x, expected)


@torch.no_grad()
def test_cuda_graphs_need_not_copy_a_compiled_layers_weight(device, layer):
    is_static = {}

    def backend(graph, inputs):
        for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
            is_static[value.dtype] = "_dynamo_static_input_type" in node.meta["tensor_dict"]
        return graph

    x = randn(4, 96, device=device)
    torch.compiler.reset()
    torch.compile(thinmat.SparseLinear.from_packed(layer[1]), fullgraph=True, backend=backend)(x)
    assert is_static == {x.dtype: False, torch.uint8: True}


def test_compiled_code_reads_a_weight_without_tracing_its_class(device, layer, monkeypatch):
    weight, packed, _ = layer

    def function(x):
        sizes = (*packed.shape, *packed.size(), packed.size(-1), packed.dim(), packed.numel())
        return torch.nn.functional.linear(x.to(packed.device, packed.dtype), packed), sizes

    compiled, x = torch.compile(function, fullgraph=True, backend="aot_eager"), randn(4, 96, device=device)
    compiled(x)
    flattened = []
    monkeypatch.setattr(thinmat.PackedWeight, "__tensor_flatten__", lambda self: flattened.append(self))
    y, sizes = compiled(x)
    assert_linear(y, x, weight)
    assert sizes == (*weight.shape, *weight.shape, 96, 2, weight.numel())
    assert not flattened


def test_compiles_with_gradients_and_pruning(device, layer):
    weight, packed, _ = layer
    function = torch.compile(
        lambda x: thinmat.linear(thinmat.prune(x), packed), fullgraph=True, backend="aot_eager"
    )
    x = randn(4, 96, device=device).requires_grad_()
    function(x).sum().backward()
    expected = weight.double().sum(0) * (thinmat.prune(x) != 0)
    torch.testing.assert_close(x.grad.double(), expected, rtol=2e-3, atol=2e-3)


def test_tracers_see_the_operation(device, layer):
    weight, packed, _ = layer
    traced = make_fx(lambda x: thinmat.linear(x, packed))(randn(4, 96, device=device))
    x = randn(4, 96, device=device)
    assert_linear(traced(x), x, weight)
    assert_linear(torch.vmap(lambda row: thinmat.linear(row, packed))(x), x, weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, layer, dtype):
    weight, packed, bias = layer
    x = randn(5, 96, device=device, dtype=torch.float32).requires_grad_()
    with torch.autocast(device.type, dtype):
        y = thinmat.linear(x, packed, bias.float())
    assert y.dtype == dtype
    tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 4 * torch.finfo(dtype).eps}
    torch.testing.assert_close(y.double(), F.linear(x.double(), weight.double(), bias.double()), **tolerance)
    y.sum().backward()
    torch.testing.assert_close(x.grad, weight.float().sum(0).expand(5, 96), **tolerance)


@pytest.mark.parametrize("size", [1e-12, 1e9])
@pytest.mark.parametrize("values", [None, torch.int8])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_fp16_weight_has_the_range_of_bf16_under_its_autocast(device, layer, size, values, is_compiled):
    packed = thinmat.pack(layer[0], dtype=values)
    weight, x = packed.unpack().double(), (size * torch.randn(5, 96, device=device)).requires_grad_()
    torch.compiler.reset()
    call = (
        torch.compile(thinmat.linear, fullgraph=True, backend="aot_eager") if is_compiled else thinmat.linear
    )
    with torch.autocast(device.type, torch.bfloat16):
        y = call(x, packed, activation="relu")
    y.backward(torch.full_like(y, size))
    for got, expected in ((y, (x.double() @ weight.T).relu()), (x.grad, size * (y > 0).double() @ weight)):
        assert (got - expected).norm() < 0.01 * expected.norm()


def test_forcing_and_recording_kernels(device, layer):
    weight, packed, _ = layer
    x = randn(2, 96, device=device)
    forced = "plain_gemm" if device.type == "cpu" else "sm80_mma_64x64"
    with thinmat.record_kernels() as kernels:
        thinmat.linear(x, packed)
        assert_linear(thinmat.linear(x, packed, kernel=forced), x, weight)
    thinmat.linear(x, packed)
    assert len(kernels) == 2
    assert kernels[0] != kernels[1] == forced
    with pytest.raises(RuntimeError, match="no kernel 'magic'"):
        thinmat.linear(x, packed, kernel="magic")


def test_a_new_thread_needs_no_set_up(device, layer):
    weight, packed, _ = layer
    x, results = randn(300, 96, device=device), []
    thread = threading.Thread(target=lambda: results.append(thinmat.linear(x, packed)))
    thread.start()
    thread.join()
    assert_linear(results[0], x, weight)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": lambda x: x.double()}, TypeError, "x is torch.float64"),
        ({"x": lambda x: x.to(torch.complex64)}, TypeError, "x is torch.complex64"),
        ({"x": lambda x: x.tolist()}, TypeError, "x is a list"),
        ({"x": lambda x: x[:, :90]}, ValueError, r"x is \[4, 90\]; expected \[..., 96\]"),
        ({"x": lambda x: x[0, 0]}, ValueError, r"x is \[\]"),
        ({"x": lambda x: x.to("meta")}, ValueError, "x is on meta, and the weight is on"),
        ({"bias": lambda bias: bias[:4]}, ValueError, r"bias is \[4\]; expected \[72\]"),
        ({"bias": lambda bias: bias.view(1, 1, 1, 1, 72)}, ValueError, "bias has rank 5"),
        ({"bias": lambda bias: bias.float()}, TypeError, "bias is torch.float32"),
        ({"bias": lambda bias: bias.to("meta")}, ValueError, "bias is on meta"),
        ({"bias": lambda bias: 1.5}, TypeError, "bias is a float"),
        ({"weight": lambda weight: weight.unpack()}, TypeError, "thinmat.pack"),
        ({"activation": lambda _: "tanh"}, ValueError, "activation is 'tanh'"),
    ],
)
def test_bad_arguments(device, layer, change, error, words):
    arguments = {"x": randn(4, 96, device=device), "weight": layer[1], "bias": layer[2], "activation": None}
    with pytest.raises(error, match=words):
        thinmat.linear(**arguments | {name: alter(arguments[name]) for name, alter in change.items()})
