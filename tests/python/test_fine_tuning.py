"""Training that keeps a pattern, against a dense twin in fp64 whose weights are multiplied by their masks."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinmat
from thinmat import SparseLinear, TrainingLinear
from thinmat._ops import masked

each = pytest.mark.parametrize
PATTERNS = {"2:4": {}, "block16": {"sparsity": 0.5}}


def pruned_model(pattern="2:4", bias=True):
    model = nn.Sequential(nn.Linear(32, 64, bias), nn.Tanh(), nn.Linear(64, 32, bias))
    thinmat.prune_model(model, pattern, method="magnitude", **PATTERNS.get(pattern, {}))
    return model


def weights(model):
    found = (layer.weight for layer in model if hasattr(layer, "weight"))
    return [(w.unpack() if isinstance(w, thinmat.PackedWeight) else w).detach().clone() for w in found]


def zeros(model):
    return torch.cat([(weight == 0).flatten() for weight in weights(model)])


def train(model, optimizer, steps=3, run=None):
    for step in range(steps):
        x = torch.randn(8, 32, generator=torch.Generator().manual_seed(step)).to(model[0].weight)
        optimizer.zero_grad()
        (run or model)(x).square().sum().backward()
        optimizer.step()


def masked_twin(model):
    twin = copy.deepcopy(model).double()
    for layer in twin[::2]:
        mask = layer.weight != 0
        layer.forward = lambda x, layer=layer, mask=mask: F.linear(x, layer.weight * mask, layer.bias)
    return twin


@each("pattern", PATTERNS)
@each("packed", [False, True])
@each("on_sparse_kernels", [False, True])
def test_steps_match_a_masked_twin(device, pattern, packed, on_sparse_kernels, monkeypatch):
    dtype, tolerance = (torch.float16, 2e-2) if device.type == "cuda" else (torch.float32, 1e-5)
    if on_sparse_kernels:
        monkeypatch.setitem(masked.LEAST_TO_PACK, device.type, (0, 0, (dtype,)))
    model = pruned_model(pattern).to(device, dtype)
    twin, before = masked_twin(model), zeros(model)
    if packed:
        thinmat.sparsify(model, pattern=pattern)
    assert [layer.pattern for layer in thinmat.train_sparse(model).layers] == [pattern] * 2
    with thinmat.record_kernels() as kernels:
        for one in (model, twin):
            train(one, torch.optim.SGD(one.parameters(), 0.01, momentum=0.9))
    products = {name for name in kernels if not name.endswith("apply_mask")}
    assert (products != {"dense"}) == (on_sparse_kernels and (pattern == "2:4" or device.type == "cpu"))
    thinmat.freeze(model)
    assert [layer.weight.pattern for layer in model[::2]] == [pattern] * 2
    assert zeros(model)[before].all()
    for got, expected in zip(weights(model), weights(twin), strict=True):
        torch.testing.assert_close(got.double(), expected, atol=tolerance, rtol=tolerance)


def test_a_compiled_step_keeps_the_sparse_kernels(device, monkeypatch):
    dtype, tolerance = (torch.float16, 2e-2) if device.type == "cuda" else (torch.float32, 1e-5)
    monkeypatch.setitem(masked.LEAST_TO_PACK, device.type, (0, 0, (dtype,)))
    model = pruned_model("2:4").to(device, dtype)
    twin = masked_twin(model)
    thinmat.train_sparse(model)
    model.compile(fullgraph=True, backend="aot_eager")
    with thinmat.record_kernels() as kernels:
        for one in (model, twin):
            train(one, torch.optim.SGD(one.parameters(), 0.01, momentum=0.9))
    assert any(name.endswith("prune_and_pack") for name in kernels)
    for got, expected in zip(weights(model), weights(twin), strict=True):
        torch.testing.assert_close(got.double(), expected, atol=tolerance, rtol=tolerance)


@each("kind", [torch.optim.AdamW, torch.optim.Muon, torch.optim.Adafactor])
def test_any_optimiser_keeps_the_zeros_even_with_older_momentum(kind):
    model = nn.Sequential(nn.Linear(32, 64, False), nn.Tanh(), nn.Linear(64, 32, False))
    optimizer = kind(model.parameters(), lr=0.01)
    train(model, optimizer)
    dense_state = copy.deepcopy(optimizer.state_dict())
    thinmat.prune_model(model, method="magnitude")
    before, start = zeros(model), weights(model)
    thinmat.train_sparse(model)
    for _ in range(2):
        train(model, optimizer)
        assert zeros(model).equal(before)
        optimizer.load_state_dict(dense_state)
    assert not weights(model)[0].equal(start[0])


@each("kind", [torch.optim.AdamW, torch.optim.Muon, torch.optim.Adafactor, torch.optim.LBFGS, "by hand"])
@each("compiled", [False, True])
def test_kept_weights_never_feel_the_gradient_of_the_zeros(kind, compiled):
    torch.compiler.reset()
    twin, x = masked_twin(model := pruned_model(bias=False)).float(), torch.randn(8, 32)
    thinmat.train_sparse(model)
    kept = [layer.mask for layer in model[::2]]
    if compiled:
        model.compile(fullgraph=True, backend="eager")
    for one in (model, twin):
        optimizer = None if kind == "by hand" else kind(one.parameters(), lr=0.01)

        def closure(one=one):
            one.zero_grad()
            (loss := one(x).square().mean()).backward()
            return loss

        for _ in range(3):
            optimizer.step(closure) if optimizer else closure()
            for layer, mask in zip(one[::2], kept, strict=True):
                if optimizer is None:
                    layer.weight.data -= layer.weight.grad
                if one is twin:
                    layer.weight.data *= mask
    torch.testing.assert_close(weights(model), weights(twin))


def test_a_step_adds_one_pass_over_each_weight_however_many_batches_it_has(device):
    thinmat.train_sparse(model := pruned_model().to(device))
    train(model, optimizer := torch.optim.AdamW(model.parameters(), fused=True), 1)
    with thinmat.record_kernels() as kernels:
        for x in torch.randn(4, 8, 32, device=device):
            model(x).sum().backward()
        optimizer.step()
    assert [name.partition("_")[2] for name in kernels if name != "dense"] == ["apply_mask"] * 2


@each("weight", ["fp64", "bf16", "odd width", "transposed", "at an odd byte"])
def test_zeros_are_restored_in_a_weight_of_any_type_and_layout(weight):
    values = thinmat.prune(torch.randn(16, 13 if weight == "odd width" else 32))
    values = values.to({"fp64": torch.float64, "bf16": torch.bfloat16}.get(weight, torch.float32))
    if weight == "transposed":
        values = values.t().contiguous().t()
    if weight == "at an odd byte":  # as one that is mapped from a file can be
        values = torch.frombuffer(bytearray(1) + values.numpy().tobytes(), dtype=values.dtype, offset=1).view(
            16, 32
        )
    model, kept = nn.Sequential(nn.Linear(values.shape[1], 16, bias=False)), values != 0
    model[0].weight = nn.Parameter(values)
    thinmat.train_sparse(model)
    model[0].weight.grad = torch.full_like(values, 100)
    torch.optim.SGD(model.parameters(), 1).step()
    assert (model[0].weight != 0).equal(kept)
    assert model[0].mask.equal(kept)


def test_noise_that_is_added_to_gradients_never_reaches_the_zeros():
    thinmat.train_sparse(model := pruned_model())
    before, optimizer = zeros(model), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    assert zeros(model).equal(before)


@each("how", ["itself", "copy", "pickle", "compiled", "compiled copy"])
def test_zeros_get_no_gradient_without_an_optimiser(how):
    torch.compiler.reset()
    twin = masked_twin(model := pruned_model())
    thinmat.train_sparse(model)
    if how not in ("itself", "compiled"):  # a copy does not belong to the original's
        torch.optim.SGD(model.parameters()).step()
    model = (
        copy.deepcopy(model)
        if "copy" in how
        else pickle.loads(pickle.dumps(model))
        if how == "pickle"
        else model
    )
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if "compiled" in how else model
    x = torch.randn(4, 32)
    run(x).sum().backward()
    twin(x.double()).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad.float())


@pytest.mark.gpu
def test_a_step_in_a_cuda_graph_keeps_the_zeros():
    thinmat.train_sparse(model := pruned_model().cuda())
    before, start, x = zeros(model), weights(model), torch.randn(8, 32, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=True)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(model, optimizer, 1)
    optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        model(x).square().sum().backward()
        optimizer.step()
    graph.replay()
    assert zeros(model).equal(before)
    assert not weights(model)[0].equal(start[0])


def test_dense_layers_of_a_pruned_model_stay_dense_unless_the_mask_moves():
    model, x = pruned_model().append(nn.Linear(32, 32)), torch.randn(4, 32)
    expected = model(x)
    assert "not pruned" in thinmat.train_sparse(model).layers[2].reason
    assert model(x).equal(expected)
    assert all(layer.pattern for layer in thinmat.train_sparse(model, mask="moving").layers)
    assert model[0].mask is None
    assert not model(x).equal(expected)
    with pytest.raises(ValueError, match="no layer is pruned"):
        thinmat.train_sparse(nn.Sequential(nn.Linear(8, 8)), mask="fixed")
    with pytest.raises(ValueError, match="mask is 'still'"):
        thinmat.train_sparse(model, mask="still")


def test_an_unstructured_mask_is_kept_and_ends_in_a_plain_layer():
    before = zeros(model := pruned_model(0.5))
    thinmat.train_sparse(model)
    train(model, torch.optim.Adam(model.parameters()))
    assert "no kernel" in thinmat.freeze(model).layers[0].reason
    assert type(model[0]) is nn.Linear
    assert zeros(model).equal(before)


def test_a_dense_interlude_frees_the_zeros_and_then_restores_them():
    before = zeros(model := pruned_model())
    thinmat.train_sparse(model)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    thinmat.train_dense(model)
    train(model, optimizer)
    assert not zeros(model).any()
    thinmat.train_sparse(model)
    train(model, optimizer)
    assert zeros(model).equal(before)


def test_a_checkpoint_brings_its_own_mask():
    model, other = pruned_model(), pruned_model()
    thinmat.train_sparse(model)
    model.load_state_dict(other.state_dict())
    train(model, torch.optim.Adam(model.parameters()))
    assert zeros(model).equal(zeros(other))


@each("dtype", [torch.int8, torch.float8_e4m3fn])
def test_an_8_bit_model_comes_back_in_its_format(device, dtype):
    model = pruned_model().to(device, torch.bfloat16)
    thinmat.sparsify(model, dtype=dtype, quantize_x=True)
    before = weights(model)
    thinmat.train_sparse(model)
    model[0].weight.data[0] *= 3  # beyond its scale
    thinmat.freeze(model)
    assert (model[0].weight.value_dtype, model[0].weight.quantizes_x) == (dtype, True)
    assert weights(model)[0][1:].equal(before[0][1:])
    torch.testing.assert_close(weights(model)[0][0], 3 * before[0][0], atol=0.01, rtol=0.07)


@each("state", ["packed", "fixed", "moving", "frozen in bf16"])
def test_densify_gives_plain_layers_with_the_same_answers(state):
    model, x, calls = pruned_model(), torch.randn(4, 32), []
    if state == "packed":
        thinmat.sparsify(model)
    else:
        thinmat.train_sparse(model, mask="moving" if state == "moving" else None)
    if state == "frozen in bf16":
        thinmat.freeze(model, torch.bfloat16)
    model[0].register_forward_hook(lambda *_: calls.append(1))
    expected = model(x)
    thinmat.densify(model)
    assert [type(layer) for layer in model[::2]] == [nn.Linear] * 2
    assert set(vars(model[0])) == set(vars(nn.Linear(1, 1)))
    torch.testing.assert_close(model(x), expected, atol=1e-2 if "bf16" in state else 1e-5, rtol=0)
    assert len(calls) == 2
    train(model, torch.optim.SGD(model.parameters(), 0.1), 1)
    assert not zeros(model).any()


def test_densify_refuses_to_lose_a_fused_activation():
    thinmat.sparsify(model := pruned_model())
    model[2].activation = "relu"
    with pytest.raises(ValueError, match="cannot densify 2: it has a fused activation"):
        thinmat.densify(model)
    assert isinstance(model[0], SparseLinear)


# A moving mask.


def test_settings_are_remembered():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    thinmat.train_sparse(model, decay=0.5, skip=["1"])
    model[2].sparse, model[2].decay = "activations", 0.0
    thinmat.train_dense(model)
    thinmat.train_sparse(nn.ModuleList([model]))
    assert (model[0].sparse, model[0].decay, model[2].sparse) == ("weight", 0.5, "activations")
    assert type(model[1]) is nn.Linear
    thinmat.train_sparse(model, skip=[], decay=0)
    assert (type(model[1]), model[0].decay) == (TrainingLinear, 0)


@each("how", ["scaled", "scaled and fused", "accumulated", "closure", "subclass"])
def test_decay_is_added_once_a_step_whatever_the_loop(how):
    class Subclass(torch.optim.SGD):
        def step(self):
            return super().step()

    layer, x = TrainingLinear(16, 16, bias=False, decay=0.5), torch.randn(8, 16)
    start = layer.weight.detach().double()
    dropped = start * (layer.freeze().weight.unpack() == 0)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1, fused="fused" in how)
    optimizer = Subclass(layer.parameters(), 0.1) if how == "subclass" else optimizer
    scaler = torch.amp.GradScaler("cpu", enabled="scaled" in how)

    def backward():
        for part in x.chunk(4 if how == "accumulated" else 1):
            scaler.scale(layer(part).sum()).backward()

    if how == "closure":
        optimizer.step(backward)
    else:
        backward()
        scaler.step(optimizer)
    torch.testing.assert_close(layer.weight.detach(), (start - 0.1 * (x.sum(0) + 0.5 * dropped)).float())


@each("compiled", [False, True])
def test_freeze_keeps_the_mask_of_autocast_and_runs_outside_it(device, compiled):
    torch.compiler.reset()
    model, eye = nn.Sequential(nn.Linear(256, 256, bias=False)).to(device), torch.eye(256, device=device)
    thinmat.train_sparse(model)
    with torch.autocast(device.type, torch.bfloat16):
        trained = (torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model)(eye)
    thinmat.freeze(model)
    assert model(eye).dtype == torch.float32
    assert model(eye).bfloat16().equal(trained)


def test_a_token_with_sparse_activations_learns_nothing_of_the_others(device):
    layer = TrainingLinear(16, 16, device=device, dtype=torch.bfloat16, sparse="activations")
    x = torch.randn(2, 6, 16).to(layer.weight)
    changed = 10 * torch.randn_like(x)
    changed[1, 0] = x[1, 0]
    assert layer(changed)[1, 0].equal(layer(x)[1, 0])
