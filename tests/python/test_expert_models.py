"""Mixtures of experts in transformers: pruning, packing, running, saving and the commands."""

import contextlib
import copy
import json
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import thinmat
from architectures import of_transformers
from thinmat._compress.prune import experts as pruning
from thinmat._compress.prune.defaults import first_tokens
from thinmat._nn.kinds import dense_weight_of
from thinmat._nn.stacks import stack_names, stacks_in
from tiny_models import command, prose, save_tiny_model, tokens, transformers

pytestmark = pytest.mark.filterwarnings("ignore")

FP8 = torch.float8_e4m3fn
IDS, BATCHES = tokens(2, 12, seed=1), tokens(8).split(4)
KINDS = {
    "Mixtral": {},
    "Qwen3Moe": {},
    "DeepseekV3": {},  # with shared experts, and a dense first block
    "GraniteMoe": {},
    "GptOss": {},  # transposed, interleaved and biased
    "NemotronH": {
        "layers_block_type": ["attention", "moe"],
        "moe_shared_expert_intermediate_size": 16,
    },  # no gate
    "Ergo": {},  # with a norm after each expert
}


def dense_model(kind="Mixtral", **changes):
    """Its experts are large enough to decide its logits."""
    model = of_transformers(f"{kind}ForCausalLM", **KINDS[kind] | changes).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if ".experts." in name and "_proj" in name:
            parameter.normal_(std=0.15)
    return model


def pruned_model(kind="Mixtral", **changes):
    thinmat.prune_model(model := dense_model(kind, **changes), method="magnitude")
    return model


def exact_logits(model, routing=()):
    """By the architecture's own loop over its experts, in fp64. `routing` overrules the routers."""
    model = copy.deepcopy(model).cpu()
    thinmat.densify(model)
    model.set_experts_implementation("eager")
    for module, choices in zip(filter(stack_names, model.modules()), routing, strict=False):
        module.register_forward_pre_hook(lambda _, given, choices=choices: (given[0], *choices))
    return model.double()(IDS).logits.detach()


def routing_of(model):
    """In 16 bits a near tie can send a token to another expert, even in a dense model."""
    seen = []
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in filter(stack_names, model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, given: seen.append(given)))
        model(IDS.to(model.device))
    return [(ids.cpu(), gates.cpu().double()) for _, ids, gates in seen]


def error_of(model, expected):
    with torch.no_grad():
        return float((model(IDS.to(model.device)).logits.cpu() - expected).norm() / expected.norm())


def packed_stacks(model):
    return {name: each for name, each in stacks_in(model).items() if isinstance(each, thinmat.GroupedLinear)}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_packed_experts_match_dense_ones_and_reload(kind, device, tmp_path):
    dtype, limit = (torch.float32, 1e-5) if device.type == "cpu" else (torch.float16, 1e-2)
    model = pruned_model(kind).to(device, dtype)
    dense = copy.deepcopy(model)
    report = thinmat.sparsify(model)
    expected = exact_logits(dense, routing_of(model) if dtype == torch.float16 else ())
    stacks = [each.name for each in report.layers if each.role == "experts" and each.pattern == "2:4"]
    assert stacks == list(stacks_in(model)) == list(packed_stacks(model)) != []
    assert {each.pattern for each in report.layers + report.others if each.role == "router"} == {None}
    with thinmat.record_kernels() as kernels:
        assert error_of(model, expected) < limit
    assert sum("grouped" in name for name in kernels) == len(stacks)

    model.save_pretrained(tmp_path)
    loaded = load(tmp_path).to(device)
    assert list(packed_stacks(loaded)) == stacks
    assert error_of(loaded, expected) < limit
    thinmat.densify(loaded)
    # transformers loads the bias of DeepSeek's router in fp32.
    torch.testing.assert_close(loaded.to(dtype).state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert all(each.config is loaded.config for each in loaded.modules() if hasattr(each, "config"))


@pytest.mark.parametrize("kind", ["Mixtral", "GptOss"])
@pytest.mark.parametrize("skip", ["*.down_proj", "*.gate_up_proj", "*.0.*"])
def test_some_stacks_may_stay_dense(kind, skip, tmp_path):
    model = dense_model(kind)
    thinmat.prune_model(model, calibration=BATCHES[:1], method="sparsegpt", skip=[skip])
    expected = exact_logits(model)
    thinmat.sparsify(model)
    model.save_pretrained(tmp_path)
    assert len(packed_stacks(loaded := load(tmp_path))) == 2
    assert error_of(loaded, expected) < 1e-5


@pytest.mark.parametrize("dtype", [FP8, torch.int8, torch.int4])
def test_rounded_experts(dtype, tmp_path):
    dense, model = dense_model(), dense_model()
    thinmat.prune_model(model, calibration=BATCHES, dtype=dtype)
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert {each.weight.value_dtype for each in packed_stacks(loaded).values()} == {dtype}
    assert error_of(loaded, exact_logits(model)) < 1e-5
    assert error_of(loaded, expected := exact_logits(dense)) < error_of(pruned_model(), expected)


def test_a_packed_model_is_an_ordinary_one(device):
    dtype, limit = (torch.float32, 1e-5) if device.type == "cpu" else (torch.float16, 1e-2)
    model = pruned_model("GptOss" if device.type == "cpu" else "Qwen3Moe").to(device, dtype)
    expected, twin = exact_logits(model), copy.deepcopy(model)
    thinmat.sparsify(model)
    model.set_experts_implementation("batched_mm")
    assert error_of(pickle.loads(pickle.dumps(model)), expected) < limit
    settings = {
        "max_new_tokens": 3,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    ours, theirs = (each.generate(IDS[:1].to(device), **settings).logits[1] for each in (model, twin))
    assert (ours - theirs).norm() < limit * theirs.norm()

    gradients = []
    for each in (model, twin):
        router = next(weight for name, weight in each.named_parameters() if weight.shape == (4, 32))
        router.requires_grad_()
        gradients += torch.autograd.grad(each(IDS.to(device)).logits.float().square().sum(), router)
    assert (gradients[0] - gradients[1]).norm() < 10 * limit * gradients[1].norm()

    x = torch.randn(1, 5, 32, device=device, dtype=dtype)
    with torch.no_grad():
        compiled = torch.compile(block := model.model.layers[0].mlp, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x), block(x))


def test_other_experts_stay_dense_and_say_why():
    report = thinmat.prune_model(of_transformers("Llama4ForCausalLM"), method="magnitude")
    reasons = {each.reason for each in report.layers if each.role == "experts"}
    assert reasons == {"its module multiplies the experts in a way of its own"}
    report = thinmat.prune_model(dense_model(), "block16", sparsity=0.5)
    assert {each.reason for each in report.layers if each.role == "experts"} == {
        "experts can be sparse only as 2:4"
    }
    model = pruned_model()
    experts = model.model.layers[0].mlp.experts
    experts.__class__ = type(
        "Own", (type(experts),), {"forward": lambda self, x, *_: x @ self.down_proj[0, :, :32]}
    )
    thinmat.sparsify(model)
    assert all(".1." in name for name in packed_stacks(model))


# ---- Fine-tuning ----


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("DeepseekV3", {"target_modules": "all-linear"}),
        ("GptOss", {"target_modules": ["o_proj", "down_proj"], "target_parameters": ["gate_up_proj"]}),
    ],
)
def test_lora_on_packed_experts_is_as_on_dense_ones(kind, targets, tmp_path):
    peft = pytest.importorskip("peft")

    def packed():
        thinmat.sparsify(model := pruned_model(kind))
        return model

    models = []
    for model in (pruned_model(kind), packed()):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets)))
        models[-1](IDS, labels=IDS).loss.backward()
    torch.testing.assert_close(
        *({name: each.grad for name, each in one.named_parameters() if "lora_" in name} for one in models)
    )
    models[0].save_pretrained(tmp_path)
    expected = exact_logits(models[0].merge_and_unload())
    loaded = peft.PeftModel.from_pretrained(packed(), tmp_path)
    (native := packed()).load_adapter(str(tmp_path))
    assert max(error_of(each, expected) for each in (models[1], loaded, native)) < 1e-5
    assert len(packed_stacks(loaded)) == len(stacks_in(loaded))
    with loaded.disable_adapter():
        assert error_of(loaded, exact_logits(pruned_model(kind))) < 1e-5
    thinmat.densify(models[1])
    assert error_of(models[1].merge_and_unload(), expected) < 1e-5


def test_an_adapter_is_not_merged_into_packed_experts():
    peft = pytest.importorskip("peft")
    thinmat.sparsify(model := pruned_model(), skip=["*attn*"])
    settings = {"target_modules": ["q_proj"], "target_parameters": ["down_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    before = model(IDS).logits
    with pytest.raises(ValueError, match="lose its pattern"):
        model.merge_and_unload()
    assert model(IDS).logits.equal(before)


@pytest.mark.parametrize("skip", [[], ["*attn*"]])
@pytest.mark.parametrize("is_packed", [False, True])
def test_sparse_training_keeps_the_zeros_of_experts(skip, is_packed, tmp_path):
    pytest.importorskip("accelerate")
    thinmat.prune_model(model := dense_model().requires_grad_(), method="magnitude", skip=skip)
    before = copy.deepcopy(model)
    if is_packed:
        thinmat.sparsify(model)
    thinmat.train_sparse(model)
    assert error_of(model, expected := exact_logits(before)) < 1e-5
    settings = {"max_steps": 1, "learning_rate": 0.01, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **settings)
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert error_of(model.eval(), expected) > 1e-3
    thinmat.densify(model)
    for name, stack in stacks_in(before).items():
        assert model.get_parameter(name).eq(0).equal(stack.weight == 0)


# ---- Calibration ----


class Layer(torch.nn.Module):
    """A model's experts, with the routing given."""

    def __init__(self, kind="Mixtral"):
        super().__init__()
        self.experts = dense_model(kind).model.layers[0].mlp.experts

    def forward(self, x, ids, gates):
        return self.experts(x, ids, gates)


def weights_after(method, *parts, group=None):
    """Each part is x, the one expert that it goes to, and its gate."""
    batches = [
        {"x": x, "ids": torch.full((len(x), 1), expert), "gates": torch.full((len(x), 1), gate)}
        for x, expert, gate in parts
    ]
    report = thinmat.prune_model(layer := Layer(), method=method, calibration=batches, process_group=group)
    return layer.experts.gate_up_proj, layer.experts.down_proj, report


def loud_in(columns, count=256):
    x = torch.randn(count, 8, 4) * 0.01
    x[:, :, columns] *= 1000
    return x.flatten(1)


def kept_columns(weight):
    return (weight != 0).unflatten(-1, (-1, 4)).float().mean((0, 1)).round().nonzero().flatten().tolist()


def test_each_expert_learns_from_its_own_tokens_by_their_gates():
    first, last = loud_in([0, 1], 2048), loud_in([2, 3], 2048)
    up, *_ = weights_after("wanda", (first, 0, 1.0), (last, 1, 1.0), (first, 2, 0.01), (last, 2, 0.9))
    assert [kept_columns(each) for each in up[:3]] == [[0, 1], [2, 3], [2, 3]]


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "refit"])
def test_an_expert_with_few_tokens_leans_on_the_others(method):
    up, down, report = weights_after(method, (loud_in([1, 2]), 0, 1.0), (torch.randn(1, 32), 1, 1.0))
    assert [kept_columns(each) for each in up] == [[1, 2]] * 4
    assert thinmat.pack(down).unpack().count_nonzero() == down.numel() // 2
    assert "3 of its 4 experts saw few tokens, and lean on the layer's shared statistics" in str(report)


def test_without_shared_tokens_an_expert_is_pruned_as_a_layer_is(monkeypatch):
    monkeypatch.setattr(pruning, "SHARED_WORTH", 1e-9)
    x, dense = torch.randn(500, 32), Layer().experts
    up, down, _ = weights_after("sparsegpt", (x, 1, 0.5), (torch.randn(99, 32), 0, 1.0))
    expected = thinmat.prune(dense.gate_up_proj[1], method="sparsegpt", inputs=x)
    torch.testing.assert_close(up[1], expected, atol=1e-4, rtol=0)
    gate, value = (x @ up[1].T).chunk(2, 1)
    hidden = torch.nn.functional.silu(gate) * value
    expected = thinmat.prune(dense.down_proj[1], method="sparsegpt", inputs=hidden)
    torch.testing.assert_close(down[1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("how", [{"method": "wanda"}, {"method": "sparsegpt"}, {}, {"dtype": torch.int8}])
def test_experts_solved_together_are_as_if_alone(how, device, monkeypatch):
    x, results = torch.randn(600, 32), []
    batch = {"x": x, "ids": x[:, :2].gt(1).sum(1, keepdim=True), "gates": torch.rand(600, 1)}  # uneven shares
    for together in (1, 3):
        monkeypatch.setattr(pruning, "VALUES_AT_ONCE", together * 96**2)
        thinmat.prune_model(layer := Layer("GptOss"), calibration=[batch], device=device, **how)
        thinmat.densify(layer)
        results.append(torch.cat([each.flatten(1) for each in layer.parameters()], 1))
    # Rounding may flip a near tie in the mask.
    assert ((results[0] - results[1]).norm(dim=1) < 0.04 * results[0].norm(dim=1)).all()


def test_memory_does_not_grow_with_the_experts(monkeypatch):
    alive, most, real = weakref.WeakSet(), [], pruning.Statistics
    monkeypatch.setattr(pruning, "VALUES_AT_ONCE", 8 * 32**2)

    def counted(*arguments, **options):
        alive.add(statistics := real(*arguments, **options))
        most.append(len(alive))
        return statistics

    monkeypatch.setattr(pruning, "Statistics", counted)
    model = dense_model("Qwen3Moe", num_experts=128, num_hidden_layers=1)
    thinmat.prune_model(model, method="sparsegpt", calibration=BATCHES[:1])
    assert len(most) == 1 + 2 * 128  # the one is the layer's
    assert max(most) < 2 * 8


def test_a_language_model_is_also_calibrated_on_first_tokens():
    ids, seen = tokens(2, 48), []
    model = dense_model()
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    thinmat.prune_model(model, calibration=[ids])
    expected = ids[:, 8::16].reshape(-1, 1)
    assert any(torch.equal(each, expected) for each in seen)

    padded = torch.cat([ids[:, :5], ids], 1)
    mask = (torch.arange(53) >= 5).expand(2, -1)
    assert torch.equal(*first_tokens([{"input_ids": padded, "attention_mask": mask}]), expected)


def test_padding_is_left_out():
    ids, models = tokens(4), [dense_model(), dense_model()]
    padded = {
        "input_ids": torch.cat([ids, ids + 50], 1),
        "attention_mask": (torch.arange(64) < 32).expand(4, -1),
    }
    for model, batch in zip(models, (ids, padded), strict=True):
        thinmat.prune_model(model, method="wanda", calibration=[batch])
    torch.testing.assert_close(*(each.state_dict() for each in models), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["Qwen3Moe", "GptOss"])
def test_better_methods_are_closer(kind, device):
    expected, errors = exact_logits(dense_model(kind)), []
    for method in ("sparsegpt", "refit"):
        model = dense_model(kind)
        thinmat.prune_model(model, method=method, calibration=BATCHES, device=device)
        errors.append(error_of(model, expected))
    assert errors[1] < errors[0] < error_of(pruned_model(kind), expected)


@pytest.mark.parametrize("share", [0.5, 0.9])  # which has room for one stack more
def test_the_most_sensitive_experts_are_spared(share):
    model = dense_model()
    model.model.layers[0].mlp.experts.down_proj *= 1e-3
    report = thinmat.prune_model(model, method="wanda", calibration=BATCHES, skip="*attn*", keep_dense=share)
    spared = {each.name for each in report.layers if each.reason == "it is among the most sensitive"}
    assert spared == {name for name in stacks_in(model) if ".1." in name}


def as_member(rank, store):
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    torch.manual_seed(rank)
    up, *_ = weights_after(
        "wanda", (loud_in([2 * rank, 2 * rank + 1], 2048), rank, 1.0), group=dist.group.WORLD
    )
    assert [kept_columns(each) for each in up[:2]] == [[0, 1], [2, 3]]
    dist.destroy_process_group()


def test_processes_pool_their_tokens(tmp_path):
    torch.multiprocessing.start_processes(as_member, (tmp_path / "store",), 2, start_method="fork")


# ---- Checkpoints and commands ----


def test_a_checkpoint_of_version_2_loads():
    folder = Path(__file__).parent / "data/checkpoint_v2"
    model, expected = load(folder).float(), load_file(folder / "logits.safetensors")
    assert [each.weight.value_dtype for each in packed_stacks(model).values()] == [torch.float32, FP8]
    torch.testing.assert_close(model(expected["ids"]).logits, expected["logits"])


def test_a_checkpoint_is_never_loaded_wrongly(tmp_path, monkeypatch):
    thinmat.sparsify(model := pruned_model(), skip=["*attn*"])
    model.save_pretrained(tmp_path)
    tensors, stem = load_file(file := tmp_path / "model.safetensors"), "model.layers.1.mlp.experts.down_proj"
    tensors = {name: each.clone() for name, each in tensors.items()}
    assert "model.layers.0.block_sparse_moe.gate.weight" in tensors  # the name that vLLM knows
    with monkeypatch.context() as patch:
        patch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "thinmat")
        with pytest.raises(RuntimeError, match="mismatch"):
            load(tmp_path)
    assert len(packed_stacks(transformers.AutoModel.from_pretrained(tmp_path))) == 4
    fewer = thinmat.pack(model.get_submodule(stem).weight.unpack()[:3]).stored()
    for changes, words in (
        (
            {f"{stem}.weight_{key}": each for key, each in fewer.items()},
            r"it is \[3, 32, 48\]; expected \[4,",
        ),
        ({f"{stem}.weight_mask": tensors[f"{stem}.weight_mask"] | 7}, f"{stem}.weight_.*not 2:4"),
    ):
        save_file(tensors | changes, file, {"format": "pt"})
        with pytest.raises(ValueError, match=words):
            load(tmp_path)


def test_the_commands(tmp_path, capsys):
    source = save_tiny_model(tmp_path / "dense", "mixtral", torch.bfloat16, num_hidden_layers=2)
    (text := tmp_path / "text.txt").write_text(prose(400))
    sizes = "--window", 32, "--samples", 4, "--eval-tokens", 64, "--device", "cpu", "--no-compare"
    results = command(capsys, "prune", source, "--calibration", text, *sizes, "--out", tmp_path / "packed")
    assert [each["pattern"] for each in results["layers"] if each["role"] == "experts"] == ["2:4"] * 4
    settings = json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]
    assert (settings["version"], len(settings["experts"])) == (2, 4)

    command(capsys, "convert", tmp_path / "packed", "--to", "dense", "--out", tmp_path / "zeros")
    original, zeros = (load_file(tmp_path / each / "model.safetensors") for each in ("dense", "zeros"))
    assert {name: each.shape for name, each in zeros.items()} == {n: e.shape for n, e in original.items()}
    command(capsys, "convert", tmp_path / "zeros", "--out", tmp_path / "again")
    packed, again = (load_file(tmp_path / each / "model.safetensors") for each in ("packed", "again"))
    torch.testing.assert_close(again, packed, rtol=0, atol=0)

    command(
        capsys, "convert", tmp_path / "packed", "--dtype", "int8", "--quantize-x", "--out", tmp_path / "int8"
    )
    assert all(each.weight.quantizes_x for each in packed_stacks(load(tmp_path / "int8")).values())
    rows = command(capsys, "inspect", tmp_path / "int8", "--device", "cpu")["layers"]
    rows = [each for each in rows if each["role"] == "experts"]
    assert [(each["value_dtype"], "grouped" in each["decode_kernel"]) for each in rows] == [
        ("int8", True)
    ] * 4
    assert all(0.5 <= each["zeros"] < 0.55 for each in rows)


def test_timing_a_model(tmp_path, capsys, device):
    source = save_tiny_model(tmp_path, "mixtral", torch.bfloat16, num_hidden_layers=1)
    results = command(capsys, "bench", source, "--measure", "decode", "--device", device)
    assert results["logits_error"] < results["most_logits_error"]
    assert results["decode"]["speedup"] > 0


# ---- Recovery ----


def recovered(kind, how, device="cpu", group=None):
    dtype = torch.float32 if str(device) == "cpu" else torch.bfloat16
    teacher, model = (each(kind).to(device, dtype) for each in (dense_model, pruned_model))
    if how is not None:
        thinmat.sparsify(model, **how)
    kinds, before = [type(each) for each in model.modules()], copy.deepcopy(model)
    thinmat.recover(model, teacher, tokens(64).split(4), steps=12, rate=1e-2, process_group=group)
    assert [type(each) for each in model.modules()] == kinds
    expected = exact_logits(teacher)
    assert error_of(model, expected) < error_of(before, expected)
    for each in (model, before):
        thinmat.densify(each)
    for old, new in zip(
        *(map(dense_weight_of, stacks_in(each).values()) for each in (before, model)), strict=True
    ):
        assert thinmat.pack(new).shape == old.shape
        assert all(0 < (a - b).norm() < 0.7 * a.norm() for a, b in zip(old, new, strict=True))


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("GptOss", None),
        ("Mixtral", {}),
        ("Qwen3Moe", {"dtype": torch.int8, "quantize_x": True}),
        ("Mixtral", {"dtype": torch.int4, "group_size": 32}),
    ],
    ids=["dense", "packed", "rounded", "int4"],
)
def test_recovery_trains_every_expert(kind, how, device):
    recovered(kind, how, device)


def recover_as_member(rank, store):
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    recovered("GptOss", {}, group=dist.group.WORLD)
    dist.destroy_process_group()


def test_processes_share_out_the_experts(tmp_path):
    torch.multiprocessing.start_processes(recover_as_member, (tmp_path / "store",), 2, start_method="fork")
