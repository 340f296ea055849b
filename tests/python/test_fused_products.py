"""Joined and gated products, and an x that is 8-bit already, against fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import thinmat
from reference import ACTIVATIONS, assert_linear, assert_within_bound, randn, two_four
from test_eight_bit import FP8, INT8, assert_8_bit_linear, dequantized, form, quantized  # noqa: F401
from thinmat._ops.quantize import _quantize_in_torch


def layers(rows, device, columns=96, **form):  # noqa: F811
    dense = [two_four(each, columns, device) for each in rows]
    biases = [None if at == 1 else randn(each, device=device) for at, each in enumerate(rows)]
    return dense, [thinmat.pack(each, **form) for each in dense], biases


def whole_bias(dense, biases):
    return torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in zip(dense, biases, strict=True)])


def assert_gated(y, x, dense, biases, activation, looseness=1):
    x, bias = x.double(), whole_bias(dense, biases).double()
    weight = torch.cat(dense).double()
    gate, up = F.linear(x, weight, bias).chunk(2, -1)
    gate_terms, up_terms = F.linear(x.abs(), weight.abs(), bias.abs()).chunk(2, -1)
    opened, slope = ACTIVATIONS[activation](gate), 2 * gate.abs() + 1.2
    assert_within_bound(y, opened * up, looseness * (slope * gate_terms * up.abs() + opened.abs() * up_terms))


@pytest.mark.parametrize("tokens", [(), (0,), (2, 5), (300,)])
@pytest.mark.parametrize(
    ("rows", "products"), [((128, 64, 40), 1), ((64, 7), 1), ((40, 64), 2), ((64,) * 4, 4), ((9,), 1)]
)
def test_joined(device, tokens, rows, products):
    (dense, packed, biases), x = layers(rows, device), randn(*tokens, 96, device=device)
    with thinmat.record_kernels() as kernels:
        y = thinmat.joined_linear(x, packed, biases, activation="relu")
    assert_linear(y, x, torch.cat(dense), whole_bias(dense, biases), "relu")
    assert len(kernels) == products


@pytest.mark.parametrize("tokens", [1, 7, 300])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_is_rounded_once(device, tokens, activation):
    (dense, packed, biases), x = layers((72, 72), device), randn(tokens, 96, device=device)
    assert_gated(
        thinmat.gated_linear(x, *packed, *biases, activation=activation), x, dense, biases, activation
    )


def test_8_bits(device, form):  # noqa: F811
    (dense, packed, biases), x = layers((64, 64), device, **form), randn(2, 9, 96, device=device)
    joined, gated = thinmat.joined_linear(x, packed, biases), thinmat.gated_linear(x, *packed, *biases)
    assert_8_bit_linear(joined, x, torch.cat(dense), form, whole_bias(dense, biases))
    seen = dequantized(x, form["dtype"]) if form["quantize_x"] else x
    looseness = 512 if x.is_cuda and form == {"dtype": FP8, "quantize_x": True} else 1
    assert_gated(gated, seen, [dequantized(each, form["dtype"]) for each in dense], biases, "silu", looseness)
    values, scale = thinmat.quantize(x, form["dtype"])
    if not form["quantize_x"]:
        with pytest.raises(ValueError, match="quantize_x"):
            thinmat.linear(values, packed[0], x_scale=scale)
        return
    assert torch.equal(thinmat.joined_linear(values, packed, biases, x_scale=scale), joined)
    assert torch.equal(thinmat.gated_linear(values, *packed, *biases, x_scale=scale[..., None]), gated)
    one = thinmat.linear(values[0, :1], packed[0], biases[0], x_scale=scale[0, 0])
    assert_8_bit_linear(one, x[0, :1], dense[0], form, biases[0])
    thinmat.linear(values, packed[0], biases[0].requires_grad_(), x_scale=scale).sum().backward()
    assert biases[0].grad.eq(18).all()


@pytest.mark.parametrize("dtype", [FP8, INT8])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16])
def test_rounding_in_torch_has_the_kernel_s_bits(device, dtype, x_dtype):
    x = randn(200, 333, device=device, dtype=x_dtype) * torch.logspace(-36, 36, 200)[:, None].to(
        device, x_dtype
    )
    x[50], x[51, 3], x[52, 0] = 0, torch.inf, torch.nan
    (values, scale), expected = _quantize_in_torch(x.float(), dtype), thinmat.quantize(x, dtype)
    assert torch.equal(values.view(torch.uint8), expected[0].view(torch.uint8))
    torch.testing.assert_close(scale, expected[1], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values[60:].float(), quantized(x[60:], dtype)[0].float())


def test_gradients_and_autocast_take_separate_products(device):
    (dense, packed, biases), x = layers((64, 64), device), randn(3, 96, device=device).requires_grad_()
    wide = x.detach().double().requires_grad_()
    gate, up = F.linear(wide, torch.cat(dense).double(), whole_bias(dense, biases).double()).chunk(2, -1)
    expected = (F.silu(gate) * up).sum() + gate.sum() + up.sum()
    (
        thinmat.gated_linear(x, *packed, *biases).sum() + thinmat.joined_linear(x, packed, biases).sum()
    ).backward()
    torch.testing.assert_close(x.grad.double(), torch.autograd.grad(expected, wide)[0], atol=0.03, rtol=0.01)
    for dtype, products in ((torch.float16, 1), (torch.bfloat16, 2)):
        with torch.no_grad(), torch.autocast(device.type, dtype), thinmat.record_kernels() as kernels:
            y = thinmat.gated_linear(x.float(), *packed, *biases)
        assert (y.dtype, len(kernels)) == (dtype, products)
        torch.testing.assert_close(y.double(), F.silu(gate) * up, atol=0.08, rtol=0.03)


def test_bad_operands():
    (_, packed, _), x = layers((64, 32), "cpu", dtype=INT8, quantize_x=True), randn(3, 96)
    values, scale = thinmat.quantize(x, INT8)
    for error, words, call in [
        (ValueError, "gate is", lambda: thinmat.gated_linear(x, *packed)),
        (ValueError, "2 weights and 1 biases", lambda: thinmat.joined_linear(x, packed, [None])),
        (TypeError, "list", lambda: thinmat.joined_linear(x, packed[0])),
        (TypeError, "PackedWeight", lambda: thinmat.joined_linear(x, [packed[0], x])),
        (ValueError, "bias", lambda: thinmat.joined_linear(x, packed, [None, randn(64)])),
        (ValueError, "96", lambda: thinmat.joined_linear(x[:, :8], packed)),
        (TypeError, "needs x_scale", lambda: thinmat.linear(values, packed[0])),
        (TypeError, "with x_scale", lambda: thinmat.linear(x, packed[0], x_scale=scale)),
        (ValueError, "x_scale", lambda: thinmat.linear(values, packed[0], x_scale=scale[:2])),
        (ValueError, "x_scale", lambda: thinmat.linear(values, packed[0], x_scale=scale.half())),
        (ValueError, "dtype", lambda: thinmat.quantize(x, torch.float16)),
    ]:
        with pytest.raises(error, match=words):
            call()


def normed_products(device):
    _, packed, biases = layers((64, 64), device, dtype=INT8, quantize_x=True)

    def block(x):
        normed = F.rms_norm(x.float(), (96,)).half()
        return thinmat.joined_linear(normed, packed, biases), thinmat.linear(normed, packed[0], biases[0])

    return block


@torch.no_grad()
def test_the_compiler_sees_the_rounding_and_takes_any_number_of_tokens(device):
    block, graphs = normed_products(device), []
    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for x in (randn(tokens, 96, device=device) for tokens in (2, 300)):
        torch.testing.assert_close(compiled(x), block(x), atol=0, rtol=0)
    assert len(graphs) == 1
    assert graphs[0].code.count(".amax(") == graphs[0].code.count("thinmat.fused_linear") == 2


@pytest.mark.gpu
@torch.no_grad()
def test_inductor_rounds_x_inside_the_norm():
    block, x = normed_products("cuda"), randn(5, 96, device="cuda")
    results, (code,) = run_and_get_code(torch.compile(block, fullgraph=True), x)
    before = code[code.index("def call(") :].partition("= torch.ops.thinmat.fused_linear")[0]
    assert "torch.int8" in before
    assert "torch.float16" not in before, "the norm's result went to memory"
    torch.testing.assert_close(results, block(x), atol=0.05, rtol=0.02)
