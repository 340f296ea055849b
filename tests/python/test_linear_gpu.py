"""What only a real GPU can show."""

import pytest
import torch

import thinmat
from reference import assert_linear, randn, two_four

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tokens", [1, 40, 700])
def test_cuda_graph(tokens):
    weights = [
        two_four(1020, 1024, "cuda"),
        two_four(512, 1020, "cuda"),
    ]  # the second input needs a workspace
    first, second = map(thinmat.pack, weights)
    x, graph = randn(tokens, 1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hidden = thinmat.linear(x, first, activation="relu")
        y = thinmat.linear(hidden, second)
    for _ in range(3):
        x.normal_()
        weights[0] = two_four(1020, 1024, "cuda")
        first.copy_(weights[0])
        graph.replay()
        assert_linear(hidden, x, weights[0], activation="relu")
        assert_linear(y, hidden, weights[1])


def test_side_streams():
    weight = two_four(2048, 2048, "cuda")
    packed, results = thinmat.pack(weight), []
    for stream in [torch.cuda.Stream() for _ in range(3)]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            x = torch.zeros(16, 2048, dtype=torch.float16, device="cuda")
            torch.cuda._sleep(20_000_000)  # on any other stream, the layer would see the zeros
            results.append((x.normal_(), thinmat.linear(x, packed)))
    torch.cuda.synchronize()
    for x, y in results:
        assert_linear(y, x, weight)


@pytest.mark.parametrize(
    ("rows", "columns"), [(7392, 8192), (2048, 10944), (4096, 6560), (50257, 768), (59136, 256)]
)
def test_real_sizes(rows, columns):
    weight = thinmat.prune(torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda"))
    packed, bias = thinmat.pack(weight), torch.randn_like(weight[:, 0])
    for tokens in (1, 7, 33, 200, 1000):
        x = torch.randn(tokens, columns, dtype=torch.bfloat16, device="cuda")
        assert_linear(thinmat.linear(x, packed, bias), x, weight, bias)


def test_offsets_past_two_to_the_31():
    weight = torch.randn(2**16 + 64, 2**15, dtype=torch.float16, device="cuda")
    weight = thinmat.prune(weight)
    packed, small = thinmat.pack(weight), two_four(64, 2**15, "cuda")
    for tokens in (1, 300):
        x = randn(tokens, 2**15, device="cuda")
        assert_linear(thinmat.linear(x, packed)[:, -128:], x, weight[-128:])
    assert_linear(thinmat.linear(weight, thinmat.pack(small))[-128:], weight[-128:], small)  # as a huge x
    tall, x = two_four(2**15, 64, "cuda"), randn(2**16 + 64, 64, device="cuda")
    assert_linear(thinmat.linear(x, thinmat.pack(tall))[-128:], x[-128:], tall)  # a huge y


def test_devices_must_agree():
    packed = thinmat.pack(two_four(8, 16, "cuda"))
    with pytest.raises(ValueError, match="x is on cpu, and the weight is on cuda:0"):
        thinmat.linear(randn(1, 16), packed)


def test_fp32_is_refused_but_can_pass_through():
    weight = two_four(24, 30, dtype=torch.float32)
    with pytest.raises(TypeError, match=r"call \.half\(\)"):
        thinmat.pack(weight.cuda())
    layer = thinmat.SparseLinear.from_packed(thinmat.pack(weight)).cuda()
    x = randn(3, 30, device="cuda")
    with pytest.raises(TypeError, match=r"\.half\(\)"):
        layer(x.float())
    assert torch.equal(layer.weight.unpack().cpu(), weight)
    assert_linear(layer.half()(x), x, weight.cuda().half())


def test_stored_form_is_the_same_on_both_devices():
    weight = two_four(70, 130)
    on_cpu, on_gpu = thinmat.pack(weight).stored(), thinmat.pack(weight.cuda()).stored()
    assert all(torch.equal(on_cpu[key], on_gpu[key].cpu()) for key in on_cpu)
    assert torch.equal(thinmat.pack(weight).cuda().cpu().unpack(), weight)
