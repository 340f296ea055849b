"""2:4 weights with int4 values."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinmat
from thinmat._bench.int4 import as_multiplied
from thinmat._models.survey import packed_layers
from thinmat._reference import product_error
from tiny_models import command, refusal, tiny_model, transformers

from safetensors.torch import load_file, save_file  # isort: skip

DATA = Path(__file__).parent / "data"
SIZES = (32, 64, 128, -1)
load = transformers.AutoModelForCausalLM.from_pretrained


def known_weight(rows, columns, group_size, dtype=torch.float16):
    """Values and scales that no random generator has a say in, since stored files hold them too."""
    place = torch.arange(rows * columns).view(rows, columns)
    noise = (place * place * 7919 + place * 104729) % 65521
    masks = torch.tensor([3, 5, 6, 9, 10, 12])[noise[:, ::4] % 6].repeat_interleave(4, 1)[:, :columns]
    values = (noise // 6 % 16 - 8) * (masks >> torch.arange(columns) % 4 & 1)
    groups = 1 if group_size < 0 else -(-columns // group_size)
    return values.to(torch.int8), ((1024 + noise[:, :groups] % 1021) * 2.0**-18).to(dtype)


def exact(values, scale, group_size):
    columns = values.shape[1]
    return (
        values * scale.double().repeat_interleave(columns if group_size < 0 else group_size, 1)[:, :columns]
    )


def known(rows, columns, group_size, device="cpu"):
    values, scale = known_weight(rows, columns, group_size)
    packed = thinmat.pack(values.to(device), dtype=torch.int4, scale=scale, group_size=group_size)
    return packed, exact(values, scale, group_size).to(device)


def assert_same(ours, theirs):
    ours, theirs = ours.stored(), theirs.stored()
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        torch.testing.assert_close(tensor, theirs[key], rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("size", SIZES)
def test_values_and_scales_keep_their_bits(device, size):
    packed, weight = known(70, 302, size, device)
    assert (packed.dtype, packed.value_dtype, packed.group_size) == (torch.float16, torch.int4, size)
    assert torch.equal(packed.unpack(), weight.half())
    assert torch.equal(packed.stored()["scale"].cpu(), known_weight(70, 302, size)[1])
    for again in (pickle.loads(pickle.dumps(packed)), packed.cpu(), packed.float().half(), packed.clone()):
        assert_same(again, packed)
    assert not torch.zeros_like(packed).unpack().any()
    for count in (1, 19, 150):
        x = torch.randn(count, 302, dtype=torch.float16, device=device)
        assert product_error(thinmat.linear(x, packed), x, weight.half() if x.is_cuda else weight) <= 1


@pytest.mark.parametrize("size", SIZES)
def test_rounding_is_near_and_rounding_again_changes_nothing(device, size):
    weight = thinmat.prune(torch.randn(20, 200, dtype=torch.bfloat16, device=device))
    weight[3] = 0
    packed = thinmat.pack(weight, dtype=torch.int4, group_size=size)
    step = exact(torch.ones_like(weight), packed.stored()["scale"].abs(), size)
    assert ((packed.unpack() - weight).abs() <= 1.04 * step).all()  # a whole step only where +8 is cut to 7
    assert (packed.unpack() - weight).float().norm() < 0.1 * weight.float().norm()
    assert torch.equal(packed.unpack().abs().amax(1), weight.abs().amax(1))
    again = thinmat.pack(packed.unpack(), dtype=torch.int4, group_size=size)
    assert torch.equal(again.unpack(), packed.unpack())


def test_slices_keep_their_numbers():
    packed, weight = known(9, 300, 128)
    for first, last, size in ((0, 131, 128), (128, 300, 128), (64, 197, 64), (96, 290, 32)):
        piece = packed[2:7, first:last]
        assert piece.group_size == size
        assert torch.equal(piece.unpack(), weight[2:7, first:last].half())
    with pytest.raises(ValueError, match="multiple of 32"):
        packed[:, 8:]
    packed, weight = known(9, 300, -1)
    assert torch.equal(packed[:, 4:22].unpack(), weight[:, 4:22].half())


def test_fused_products_autocast_and_gradients(device):
    (gate, _), (other, _) = known(64, 256, 64, device), known(64, 256, 128, device)
    x = torch.randn(3, 256, dtype=torch.float16, device=device)
    for up, products in ((gate.clone(), 1), (other, 2)):
        with thinmat.record_kernels() as kernels:
            y = thinmat.gated_linear(x, gate, up)
        assert len(kernels) == products
        expected = F.silu(x.float() @ as_multiplied(gate).float().T) * (
            x.float() @ as_multiplied(up).float().T
        )
        torch.testing.assert_close(y.float(), expected, rtol=3e-3, atol=1e-4)
    with torch.autocast(device.type, torch.bfloat16):
        y = thinmat.linear(x.float(), gate)
    torch.testing.assert_close(y.float(), thinmat.linear(x, gate).float(), rtol=0.02, atol=0.01)
    thinmat.linear(x.requires_grad_(), gate).sum().backward()
    torch.testing.assert_close(x.grad[0], gate.unpack().sum(0))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"group_size": 48}, "expected 32, 64, 128"),
        ({"dtype": torch.int8, "group_size": 64}, "only for the dtype int4"),
        ({"quantize_x": True}, "needs an 8-bit weight"),
        ({"pattern": "block16"}, "only 2:4"),
        ({"scale": torch.ones(4, 5)}, r"expected \[4, 1\]"),
        ({"scale": torch.full((4, 2), torch.nan)}, "must be finite"),
        ({"weight": torch.full((4, 64), torch.inf)}, "must be finite"),
        ({"weight": torch.ones(4, 64)}, "not 2:4"),
        ({"weight": torch.eye(4, 64, dtype=torch.int8) * 8, "scale": torch.ones(4)}, "from -8 to 7"),
    ],
)
def test_bad_requests(options, words):
    with pytest.raises(ValueError, match=words):
        thinmat.pack(**{"weight": torch.eye(4, 64), "dtype": torch.int4} | options)


def test_version_3_still_opens_and_is_checked():
    stored = load_file(DATA / "layer_v3.safetensors")
    layer = thinmat.SparseLinear(70, 5, bias=False, dtype=torch.float16)
    layer.load_state_dict(stored)
    assert_same(layer.weight, known(5, 70, 32)[0])
    parts = {key.removeprefix("weight_"): tensor for key, tensor in stored.items()}
    for change, words in (
        ({"group_size": torch.tensor([64])}, r"expected float16 \[5, 2\]"),
        ({"group_size": torch.tensor([0])}, "group_size is 0"),
        ({"values": parts["values"].view(torch.int8)}, "in uint8"),
        ({"scale": parts["scale"] * torch.inf}, "must be finite"),
    ):
        with pytest.raises(ValueError, match=words):
            thinmat.PackedWeight.from_stored(parts | change)


@pytest.mark.parametrize(("method", "size"), [("sparsegpt", 32), ("refit", 128), ("refit", -1)])
def test_rounding_in_the_sweep_beats_rounding_after_it(device, method, size):
    """The weight is 2:4 already, since the error of pruning would drown that of rounding."""
    weight = thinmat.prune(torch.randn(48, 200, device=device).half())
    x = (torch.randn(2000, 200, device=device) @ torch.randn(200, 200, device=device).div(14).triu()).half()
    during = thinmat.prune(weight, method=method, inputs=x, dtype=torch.int4, group_size=size)
    after = thinmat.pack(weight, dtype=torch.int4, group_size=size)
    errors = [(x.float() @ (each.unpack() - weight).float().T).norm() for each in (during, after)]
    assert during.group_size == size
    assert errors[0] < 0.95 * errors[1]


def test_training_and_freezing_keep_what_did_not_change():
    packed = known(16, 128, 32)[0].float()
    model = nn.Sequential(thinmat.SparseLinear.from_packed(packed), nn.ReLU())
    thinmat.train_sparse(model, include=["0"])
    with torch.no_grad():
        model[0].weight[0] *= 3
    wanted = model[0].weight[0].detach().clone()
    thinmat.freeze(model)
    assert torch.equal(model[0].weight[1:].unpack(), packed[1:].unpack())
    assert (model[0].weight.unpack()[0] - wanted).norm() < 0.1 * wanted.norm()


def test_the_commands(tmp_path, capsys):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "dense")
    flags = "--method", "magnitude", "--no-compare", "--dtype", "int4", "--group-size", "32"
    command(capsys, "prune", tmp_path / "dense", "--out", tmp_path / "first", *flags)
    command(capsys, "convert", tmp_path / "first", "--out", tmp_path / "same", "--dtype", "int4")
    command(capsys, "convert", tmp_path / "first", "--out", tmp_path / "rows", *flags[3:6], "-1")
    first, same, rows = (packed_layers(load(tmp_path / name)) for name in ("first", "same", "rows"))
    assert first
    for name, layer in first.items():
        assert (layer.weight.group_size, rows[name].weight.group_size) == (32, -1)
        assert_same(layer.weight, same[name].weight)
    assert "only for the dtype int4" in refusal(
        capsys, "convert", tmp_path / "first", "--out", tmp_path / "no", *flags[5:]
    )


@pytest.mark.parametrize(
    ("name", "dtype"), [("marlin_24", torch.float16), ("pack_quantized", torch.bfloat16)]
)
def test_compressed_tensors_files_keep_their_values_and_scales(tmp_path, capsys, name, dtype):
    """marlin-24 has fp16 scales, even though this model is bf16."""
    command(capsys, "convert", DATA / "compressed_tensors" / name, "--out", tmp_path / "packed")
    tensors, model = load_file(tmp_path / "packed/model.safetensors"), load(tmp_path / "packed")
    layers = packed_layers(model)
    assert len(layers) == 7
    assert not [key for key in tensors if key.endswith(("packed", "meta"))]
    for stem, layer in layers.items():
        size = 128 if layer.in_features > 64 else -1
        values, scale = known_weight(*layer.weight.shape, size, dtype)
        stored = {key.removeprefix(f"{stem}.weight_"): each for key, each in tensors.items() if stem in key}
        assert torch.equal(stored["scale"], scale)
        assert torch.equal(
            thinmat.PackedWeight.from_stored(stored).unpack(), exact(values, scale, size).to(dtype)
        )
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()


@pytest.mark.parametrize(
    ("name", "scheme", "part", "tensor", "words"),
    [
        ("pack_quantized", {"symmetric": False}, None, None, "zero point"),
        ("pack_quantized", {"actorder": "group"}, None, None, "reordered"),
        ("pack_quantized", {"group_size": 16}, None, None, "groups of 16"),
        ("marlin_24", {"num_bits": 8}, None, None, "only 4-bit"),
        ("pack_quantized", {}, "weight_zero_point", torch.ones(8, 3), "zero point"),
        ("pack_quantized", {}, "weight_g_idx", torch.arange(384) % 3, "reordered"),
        ("pack_quantized", {}, "weight_shape", torch.tensor([64, 8]), "does not fit"),
        ("marlin_24", {}, "meta", torch.zeros(12, 128, dtype=torch.int16), "do not rise"),
        ("marlin_24", {}, "scale_packed", torch.ones(5, 64), "do not fit"),
    ],
)
def test_other_int4_files_are_refused(tmp_path, capsys, name, scheme, part, tensor, words):
    folder = shutil.copytree(DATA / "compressed_tensors" / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["weights"] |= scheme
    (folder / "config.json").write_text(json.dumps(config))
    if part:
        tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
        save_file(tensors | {f"model.layers.0.mlp.down_proj.{part}": tensor}, folder / "model.safetensors")
    assert words in refusal(capsys, "convert", folder, "--out", tmp_path / "out")
