"""8-bit 2:4 weights, against fp64 on the dequantised operands."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinmat
from reference import ACTIVATIONS, assert_linear, assert_within_bound, randn, two_four

FP8, INT8 = torch.float8_e4m3fn, torch.int8
DATA = Path(__file__).parent / "data"


@pytest.fixture(
    params=[(FP8, False), (INT8, False), (FP8, True), (INT8, True)], ids=["fp8", "int8", "fp8_x", "int8_x"]
)
def form(request, device):
    dtype, quantize_x = request.param
    if dtype == FP8 and quantize_x and device.type == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("fp8 activations need Hopper")
    return {"dtype": dtype, "quantize_x": quantize_x}


def quantized(matrix, dtype):
    """On the CPU, whose division is exact."""
    rows = matrix.detach().cpu().float()
    limit = torch.tensor(127.0 if dtype == INT8 else 448.0)
    largest = rows.abs().amax(-1, keepdim=True)
    largest = torch.where(largest == 0, limit, largest)
    steps = rows * (limit / largest)
    return (steps.round() if dtype == INT8 else steps).to(dtype).to(matrix.device), (largest / limit).to(
        matrix.device
    )


def dequantized(matrix, dtype):
    values, scale = quantized(matrix, dtype)
    return values.double() * scale.double()


def uneven_weight(rows, columns, device, dtype=torch.bfloat16):
    """Rows whose sizes differ by 10^5, and rows of zeros."""
    sizes = torch.tensor([1, 1e-5, 0, 1], device=device).repeat(rows)[:rows, None]
    return (two_four(rows, columns, device, torch.float32) * sizes).to(dtype)


def assert_8_bit_linear(y, x, weight, form, bias=None, activation=None):
    weight = dequantized(weight, form["dtype"])
    x = dequantized(x, form["dtype"]) if form["quantize_x"] else x
    if form == {"dtype": FP8, "quantize_x": True} and y.is_cuda:
        sums = F.linear(x, weight, None if bias is None else bias.detach().double())
        assert_within_bound(
            y.detach(), ACTIVATIONS[activation](sums), 512 * F.linear(x.abs(), weight.abs()) + sums.abs()
        )
    else:
        assert_linear(y, x, weight, bias, activation)


@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, torch.bfloat16), (5, torch.float16), (300, torch.bfloat16)]
)
def test_linear(device, form, tokens, dtype):
    weight, bias = uneven_weight(136, 522, device, dtype), randn(136, device=device, dtype=dtype)
    x = randn(2, tokens, 522, device=device, dtype=dtype)[1:]
    packed = thinmat.pack(weight, "2:4", **form)
    assert (packed.dtype, packed.value_dtype, packed.quantizes_x) == (dtype, *form.values())
    assert_8_bit_linear(thinmat.linear(x, packed), x, weight, form)
    assert_8_bit_linear(thinmat.linear(x, packed, bias, activation="gelu"), x, weight, form, bias, "gelu")


def test_takes_five_bits_a_weight(device, form):
    assert thinmat.pack(two_four(128, 256, device), **form).nbytes == 128 * 256 * 5 // 8 + 128 * 4


@pytest.mark.parametrize(
    "scale", [torch.tensor(0.5), torch.tensor([[0.5], [2e-5]]), torch.tensor([0.5, 2]).half()]
)
def test_weights_that_are_quantized_already(device, form, scale):
    """0x80 is -128 in int8, and a zero in fp8."""
    bits = [[0x80, 0, 0x7E, 0, 0, 1, 0, 0], [0, 0, 0, 0, 0xFE, 0, 0, 0x80]]
    values = torch.tensor(bits, dtype=torch.uint8, device=device).view(form["dtype"])
    expected = values.float() * scale.to(device).float().reshape(-1, 1)
    packed = thinmat.pack(values, scale=scale, quantize_x=form["quantize_x"])
    assert torch.equal(packed.unpack(), expected.bfloat16())
    again = thinmat.pack(expected, scale=scale, x_dtype=torch.bfloat16, **form)
    assert torch.equal(again.stored()["values"].float(), packed.stored()["values"].float())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda w: thinmat.pack(w + 1, dtype=INT8), ValueError, "row 0, columns 0-3 hold 4 non-zeros"),
        (lambda w: thinmat.pack(w, dtype=torch.float8_e5m2), ValueError, "expected torch.float8_e4m3fn or"),
        (lambda w: thinmat.pack(w, "block16", dtype=INT8), ValueError, "only 2:4"),
        (lambda w: thinmat.pack(w, quantize_x=True), ValueError, "needs an 8-bit weight"),
        (lambda w: thinmat.pack(w, scale=w[0, 0]), ValueError, "need an 8-bit weight"),
        (lambda w: thinmat.pack(w.to(INT8)), ValueError, "needs its scale"),
        (lambda w: thinmat.pack(w.to(INT8), dtype=FP8), TypeError, "weight is torch.int8"),
        (lambda w: thinmat.pack(w, dtype=INT8, scale=w[:, :2]), ValueError, r"scale is \[8, 2\]"),
        (lambda w: thinmat.pack(w, dtype=INT8, scale=0.5), TypeError, "scale is a float"),
        (lambda w: thinmat.pack(w, dtype=INT8, scale=torch.zeros(8)), ValueError, "must be finite"),
        (lambda w: thinmat.pack(w / 0, dtype=FP8), ValueError, "must be finite: row 0"),
        (lambda w: thinmat.pack(w, dtype=INT8, x_dtype=INT8), TypeError, "x_dtype is torch.int8"),
        (lambda w: thinmat.pack(w, dtype=INT8).to(FP8), TypeError, "expected float16"),
        (lambda w: thinmat.pack(w).to(INT8), TypeError, "expected float16"),
        (lambda w: thinmat.pack(w, dtype=INT8).copy_(thinmat.pack(w)), ValueError, "same 8-bit format"),
        (lambda w: thinmat.linear(w.to(INT8), thinmat.pack(w, dtype=INT8)), TypeError, "x is torch.int8"),
        (lambda w: thinmat.sparsify(nn.Sequential(), dtype=torch.half), ValueError, "dtype is torch.float16"),
    ],
)
def test_bad_arguments(device, call, error, words):
    with pytest.raises(error, match=words):
        call(two_four(8, 16, device))


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_changes_keep_the_values_and_the_scales(device, form):
    weight = uneven_weight(70, 150, device)
    packed, exact = thinmat.pack(weight, **form), dequantized(weight, form["dtype"]).float()
    for change in (
        lambda w: w[5:60:2],
        lambda w: w[:, 12:99],
        lambda w: w[:, 4:13],
        lambda w: w[:, 8:10],
        torch.zeros_like,
    ):
        assert torch.equal(change(packed).unpack(), change(exact).bfloat16())
    for change in (
        copy.deepcopy,
        through_a_file,
        torch.Tensor.half,
        lambda w: w.float().cpu().bfloat16().to(device),
    ):
        result = change(packed)
        assert (result.value_dtype, result.quantizes_x) == tuple(form.values())
        assert torch.equal(result.float().unpack(), exact)


def dense_layer(device):
    layer = nn.Linear(30, 20).to(device, torch.bfloat16)
    layer.weight.data = uneven_weight(20, 30, device)
    return layer


@pytest.mark.parametrize("way", ["into_16_bit", "in_place", "assign", "dense"])
def test_state_dict(device, form, way):
    dense, x = dense_layer(device), randn(4, 30, device=device, dtype=torch.bfloat16)
    files = pytest.importorskip("safetensors.torch")
    source = dense if way == "dense" else thinmat.SparseLinear.from_dense(dense, **form)
    state = {key: value.to(device) for key, value in files.load(files.save(source.state_dict())).items()}
    if way in ("in_place", "dense"):
        layer = (
            thinmat.SparseLinear.from_dense(dense_layer(device), **form).to("meta").to_empty(device=device)
        )
    else:
        layer = thinmat.SparseLinear(
            30, 20, device="meta" if way == "assign" else device, dtype=torch.bfloat16
        )
    address = layer.weight._data.data_ptr()
    layer.load_state_dict(state, assign=way == "assign")
    assert (layer.weight._data.data_ptr() == address) == (way in ("in_place", "dense"))
    assert_8_bit_linear(layer(x), x, dense.weight, form, dense.bias)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda state: state["weight_scale"][3].fill_(torch.nan), "row 3 has a scale of Inf or NaN"),
        (
            lambda state: state["weight_values"].view(torch.uint8)[1, 2].fill_(0x7F),
            "row 1, columns 4-7 hold a NaN",
        ),
        (lambda state: state.pop("weight_scale"), r"lacks the tensors \['scale'\]"),
        (lambda state: state["weight_mode"].fill_(7), "the stored mode"),
        (lambda state: state["weight_version"].fill_(1), "float8_e4m3fn; expected float16"),
        (lambda state: state.update(weight_scale=state["weight_scale"].half()), r"expected float32 \[20\]"),
        (lambda state: state.update(weight_values=state["weight_values"].half()), "in fp8 or int8"),
    ],
)
def test_damaged_state_dict_changes_nothing(device, damage, words):
    layer = thinmat.SparseLinear.from_dense(dense_layer(device), dtype=FP8)
    before, state = (
        layer.weight.unpack(),
        thinmat.SparseLinear.from_dense(dense_layer(device), dtype=FP8).state_dict(),
    )
    damage(state)
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state)
    assert torch.equal(layer.weight.unpack(), before)


def test_files_of_version_2_still_open(device):
    """The file is never regenerated."""
    model = nn.Sequential(*(thinmat.SparseLinear(10, 2, False, device, torch.float16) for _ in range(2)))
    model.load_state_dict(pytest.importorskip("safetensors.torch").load_file(DATA / "layers_v2.safetensors"))
    assert [(layer.weight.value_dtype, layer.weight.quantizes_x) for layer in model] == [
        (FP8, False),
        (INT8, True),
    ]
    for layer in model:
        assert layer.weight.unpack().tolist() == [
            [0.5, 0, -1, 0, 0, 1.5, 0, 2, 0, 2.5],
            [0, 0, 0, 0, 0, 0, 12, 0, 14, -256],
        ]


def test_gradients_pass_straight_through_the_rounding(device, form):
    dense = dense_layer(device)
    layer = thinmat.SparseLinear.from_dense(dense, **form)
    x, grad = (randn(4, width, device=device, dtype=torch.bfloat16) for width in (30, 20))
    layer(x.requires_grad_()).backward(grad)
    torch.testing.assert_close(x.grad, grad @ dequantized(dense.weight, form["dtype"]).float().bfloat16())
    torch.testing.assert_close(dense.bias.grad, grad.sum(0))


def test_compiles_without_a_break(device):
    layer = thinmat.SparseLinear.from_dense(dense_layer(device), dtype=INT8, quantize_x=True)
    x = randn(4, 30, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP8, INT8])
@pytest.mark.parametrize("tokens", [1, 200])
def test_a_cuda_graph_sees_new_tokens_and_new_weights(dtype, tokens):
    form = {"dtype": dtype, "quantize_x": dtype == INT8}
    packed, x = thinmat.pack(two_four(256, 512, "cuda"), **form), randn(tokens, 512, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = thinmat.linear(x, packed)
    packed.copy_(weight := two_four(256, 512, "cuda"))
    x.normal_()
    graph.replay()
    assert_8_bit_linear(y, x, weight, form)


@pytest.mark.parametrize("packed_first", [False, True])
def test_sparsify(device, form, packed_first):
    model = nn.Sequential(dense_layer(device), nn.Linear(20, 8).to(device, torch.bfloat16))
    weight, bias, x = model[0].weight, model[0].bias, randn(3, 30, device=device, dtype=torch.bfloat16)
    if packed_first:
        thinmat.sparsify(model)
    report = thinmat.sparsify(model, **form)
    assert [(layer.pattern, layer.value_dtype) for layer in report.layers] == [
        ("2:4", form["dtype"]),
        (None, torch.bfloat16),
    ]
    assert ("2:4 fp8" if form["dtype"] == FP8 else "2:4 int8") in str(report)
    assert "not 2:4" in report.layers[1].reason
    assert_8_bit_linear(model[0](x), x, weight, form, bias)


def test_sparsify_warns_of_layers_that_keep_their_format():
    layers = (thinmat.SparseLinear.from_dense(dense_layer("cpu"), dtype=dtype) for dtype in (INT8, FP8))
    same, other = thinmat.sparsify(nn.Sequential(*layers), dtype=INT8).layers
    assert (same.value_dtype, same.warning, other.value_dtype) == (INT8, None, FP8)
    assert "keeps its format" in other.warning


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_plain_pickle(dtype):
    packed = thinmat.pack(two_four(8, 16), dtype=dtype)
    again = pickle.loads(pickle.dumps(packed))
    assert again.value_dtype == dtype
    assert torch.equal(again.unpack(), packed.unpack())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("way", ["pack", "move", "copy"])
def test_fp8_sums_of_one_sign_stay_accurate(tokens, way):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    mixed, x = two_four(256, 28672, "cuda"), torch.randn(tokens, 28672, device="cuda").abs().half()
    packed = thinmat.pack(
        mixed.abs().to("cpu" if way == "move" else "cuda"), dtype=torch.float8_e4m3fn, quantize_x=True
    ).cuda()
    other = thinmat.pack(mixed, dtype=torch.float8_e4m3fn, quantize_x=True)
    with thinmat.record_kernels() as kernels:
        thinmat.linear(x, other)
        if way == "copy":
            other.detach().copy_(packed)
        y = thinmat.linear(x, other if way == "copy" else packed)
    assert ["promoted" in name for name in kernels if name.startswith("sm90")] == [False, True]
    expected = x.double() @ packed.unpack().double().T
    assert (y / expected - 1).abs().max() < 0.005
