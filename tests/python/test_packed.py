import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import thinmat
from reference import assert_linear, randn, two_four

DATA = Path(__file__).parent / "data"


def test_prune_keeps_the_largest_two(device):
    weight = torch.randn(33, 64).to(device)
    groups = weight.view(33, 16, 4)
    expected = groups.scatter(-1, groups.abs().topk(2, largest=False).indices, 0).view(33, 64)
    assert torch.equal(thinmat.prune(weight, "2:4", method="magnitude"), expected)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda w: thinmat.pack(w + 1), ValueError, "row 0, columns 0-3 hold 4 non-zeros"),
        (lambda w: thinmat.pack(w, "3:4"), ValueError, "pattern is '3:4'"),
        (lambda w: thinmat.pack(w.double()), TypeError, "torch.float64"),
        (lambda w: thinmat.pack(w[0]), ValueError, r"expected \[out, in\]"),
        (lambda w: thinmat.pack(w.to("meta")), TypeError, "with data"),
        (lambda w: thinmat.pack(w.to_sparse()), TypeError, "dense tensor"),
        (lambda w: thinmat.pack(thinmat.pack(w)), TypeError, "got a PackedWeight"),
        (lambda w: thinmat.prune(w, method="luck"), ValueError, "method is 'luck'"),
        (lambda w: thinmat.prune(w.tolist()), TypeError, "is a list"),
        (lambda w: thinmat.pack(w) * 2, NotImplementedError, "unpack"),
        (lambda w: thinmat.pack(w).double(), TypeError, "torch.float64"),
        (lambda w: thinmat.pack(w)[:, 2:], ValueError, "multiple of 4"),
        (lambda w: thinmat.pack(w)[:4].copy_(w[:4]), RuntimeError, "would be lost"),
        (lambda w: thinmat.pack(w).copy_(w[:4]), ValueError, r"cannot copy a \[4, 16\]"),
    ],
)
def test_bad_arguments(device, call, error, words):
    with pytest.raises(error, match=words):
        call(two_four(8, 16, device))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_behaves_as_a_tensor(device, mode):
    weight = two_four(128, 192, device)
    packed = thinmat.pack(weight)
    assert (packed.shape, packed.dtype, packed.device, packed.pattern) == (
        weight.shape,
        weight.dtype,
        device,
        "2:4",
    )
    assert packed.nbytes == weight.nbytes * 9 // 16
    assert "2:4" in repr(packed)
    with mode():
        for change in (
            lambda w: w.detach(),
            lambda w: w.clone(),
            lambda w: w.bfloat16(),
            lambda w: w.to("cpu", torch.float32),
            lambda w: w[5:70:2],
            lambda w: w[:, 12:99],
            lambda w: w.narrow(1, 64, 64)[-3:],
            lambda w: w.chunk(3, dim=1)[2],
            lambda w: w.split([100, 28])[1],
            torch.zeros_like,
            copy.deepcopy,
        ):
            result = change(packed)
            assert isinstance(result, thinmat.PackedWeight)
            torch.testing.assert_close(result.unpack(), change(weight), rtol=0, atol=0)
        assert torch.equal(torch.empty_like(weight).copy_(packed), weight)


def test_copy_writes_in_place_or_not_at_all(device):
    old, new = two_four(20, 30, device), two_four(20, 30, dtype=torch.float32)
    packed = thinmat.pack(old)
    alias, clone = packed.detach(), packed.clone()
    with pytest.raises(ValueError, match="not 2:4"):
        packed.copy_(new + 1)
    assert torch.equal(packed.unpack(), old)
    packed.copy_(new)
    assert torch.equal(alias.unpack().cpu(), new.half())
    assert torch.equal(clone.unpack(), old)


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def test_pickles_as_the_stored_form(device):
    weight = two_four(20, 30, device)
    loaded = through_a_file(thinmat.pack(weight), weights_only=True, map_location="cpu")
    assert loaded.device.type == "cpu"
    assert torch.equal(loaded.unpack(), weight.cpu())


def dense_layer(device):
    layer = nn.Linear(30, 20).to(device, torch.float16)
    layer.weight.data = two_four(20, 30, device)
    return layer


def test_layer_survives_conversions_and_copies(device):
    dense, x = dense_layer(device), randn(4, 30, device=device)
    layer = thinmat.SparseLinear.from_dense(dense, activation="silu")
    assert layer.bias is dense.bias
    for changed in (
        copy.deepcopy(layer),
        through_a_file(layer, weights_only=False),
        layer.cpu().float().half().to(device),
    ):
        assert [(name, value.requires_grad) for name, value in changed.named_parameters()] == [
            ("weight", False),
            ("bias", True),
        ]
        assert_linear(changed(x), x, dense.weight, dense.bias, "silu")
    with pytest.raises(TypeError, match="float64"):
        layer.double()
    assert_linear(layer(x), x, dense.weight, dense.bias, "silu")


def test_assigning_data_replaces_the_weight(device):
    layer, x = thinmat.SparseLinear(30, 20, bias=False, dtype=torch.float16), randn(4, 30, device=device)
    for convert in (thinmat.pack, torch.clone):
        weight = two_four(20, 30, device)
        layer.weight.data = convert(weight)
        assert_linear(layer(x), x, weight)


def test_unfreezing_the_weight_is_refused():
    with pytest.raises(RuntimeError, match="frozen"):
        thinmat.SparseLinear(8, 8).requires_grad_()(torch.ones(8))


def test_layer_can_share_its_memory():
    assert thinmat.SparseLinear.from_dense(dense_layer("cpu")).share_memory().weight._data.is_shared()


@pytest.mark.parametrize("source", ["stored", "dense"])
@pytest.mark.parametrize("way", ["copy", "assign", "to_empty"])
def test_state_dict(device, source, way):
    dense, x = dense_layer(device), randn(4, 30, device=device)
    state = (thinmat.SparseLinear.from_dense(dense) if source == "stored" else dense).state_dict()
    assert all(type(value) is torch.Tensor for value in state.values())
    files = pytest.importorskip("safetensors.torch")
    state = {key: value.to(device) for key, value in files.load(files.save(state)).items()}
    layer = thinmat.SparseLinear(30, 20, device=device if way == "copy" else "meta", dtype=torch.float16)
    if way == "to_empty":
        layer.to_empty(device=device)
    layer.load_state_dict(state, assign=way == "assign")
    assert_linear(layer(x), x, dense.weight, dense.bias)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda state: state["0.weight_mask"][3, 1].fill_(0x37),
            "0.weight: .*row 3, columns 8-11 hold 3 mask bits",
        ),
        (lambda state: state["0.weight_version"].fill_(4), r"0.weight: .*version \[4\].*upgrade"),
        (lambda state: state.pop("0.weight_shape"), r"0.weight: .*lacks the tensors \['shape'\]"),
        (lambda state: state["0.weight_shape"].fill_(2**40), r"0.weight: .*needs values"),
        (lambda state: state.update({"0.weight_values": state["0.weight_values"][:9]}), r"got \[9, 16\]"),
    ],
)
def test_damaged_state_dict_changes_nothing(device, damage, words):
    dense = dense_layer(device)
    model = nn.Sequential(thinmat.SparseLinear.from_dense(dense))
    state = nn.Sequential(thinmat.SparseLinear.from_dense(dense_layer(device))).state_dict()
    damage(state)
    with pytest.raises(RuntimeError, match=words):
        model.load_state_dict(state)
    assert torch.equal(model[0].weight.unpack(), dense.weight)


VERSION_1 = [[1, 0, -2, 0, 0, 3, 0, 4, 0, 5], [0, 0, 0, 0, 0, 0, 6, 0, 7, -8]]


def test_files_of_version_1_still_open(device):
    """The files are never regenerated."""
    layer = thinmat.SparseLinear(10, 2, device=device, dtype=torch.float16)
    layer.load_state_dict(pytest.importorskip("safetensors.torch").load_file(DATA / "layer_v1.safetensors"))
    pickled = torch.load(DATA / "layer_v1.pt", weights_only=False, map_location=device)
    for each in (layer, pickled):
        assert each.weight.unpack().tolist() == VERSION_1
        assert each(torch.ones(10, dtype=torch.float16, device=device)).tolist() == [11.5, 4]
