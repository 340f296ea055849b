"""Checkpoints in vLLM's own models, on the CPU. The plug-in is found through its entry point."""

import gc
import json
import logging
import re
from pathlib import Path

import host
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.model_executor.model_loader.reload import initialize_layerwise_reload
from vllm.platforms.interface import DeviceCapability

import thinmat
from thinmat import _cli
from thinmat._integrations.vllm.swiglu import SwigluPass
from thinmat._ops import fused

FP8, INT8 = torch.float8_e4m3fn, torch.int8
IDS = torch.arange(3, 23)
SIZES = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.1, "max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1}
GATED = {"intermediate_size": 128, "num_key_value_heads": 2, "eos_token_id": 2}
MODELS = {
    "llama": {**GATED, "attention_bias": True, "mlp_bias": True},
    "qwen3": {**GATED, "head_dim": 16, "num_key_value_heads": 1},  # two ranks share that head
    "phi3": GATED,  # whose files hold fused layers
    "gpt2": {"eos_token_id": 2},
    "falcon": {"multi_query": False, "bias": True},  # whose q, k and v are interleaved by heads
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 32, "init_std": 0.1},
}
EXPERTS = {
    "mixtral": {**GATED, "num_local_experts": 4},
    "qwen3_moe": {**GATED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "qwen2_moe": {**GATED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "granitemoe": {**GATED, "num_local_experts": 4},  # whose files have a layout of their own
    "gpt_oss": {**GATED, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "deepseek_v3": {**GATED, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
EXPERTS["deepseek_v3"] |= {
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
EXPERTS["deepseek_v3"] |= {"first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": None}
EXPERTS["deepseek_v3"] |= {
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
EXPERTS["qwen2_moe"]["shared_expert_intermediate_size"] = 64
EXPERTS["gpt_oss"]["rope_parameters"] = {
    "rope_type": "yarn",
    "factor": 1.0,
    "rope_theta": 1e4,
    "truncate": False,
}
EXPERTS["gpt_oss"]["rope_parameters"] |= {
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "original_max_position_embeddings": 64,
}
MODELS |= EXPERTS


def pruned(kind="llama", pattern="2:4", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).half().eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
        elif name.endswith("sinks"):  # which host.py's attention lacks
            parameter.fill_(-1e3)
    thinmat.prune_model(model, pattern, method="magnitude", **({} if pattern == "2:4" else {"sparsity": 0.5}))
    return model


def saved(folder, model=None, **how):
    thinmat.sparsify(model := model or pruned(), **how)
    model.save_pretrained(folder)
    return folder


def mixed(folder):
    """The first block's q is fp8, its k dense and its v 16-bit. Three more layers are dense."""
    model = pruned()
    thinmat.sparsify(model, dtype=FP8, skip=["*.[kvo]_proj", "*.mlp.*", "*.1.*"])
    return saved(folder, model, skip=["*.0.*k_proj", "*.0.*up_proj", "*.1.*o_proj", "*.1.*q_proj"])


def error_of(logits, folder):
    """Against transformers' dense model in fp64."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    thinmat.densify(model)
    model.set_experts_implementation("eager")
    expected = model.double()(IDS[None]).logits[0].detach()
    return float((logits - expected).norm() / expected.norm())


def check(folder, limit=4e-3, **options):
    served = host.Served(folder, **options)
    with thinmat.record_kernels() as kernels:
        logits = served.logits(IDS)
    assert kernels
    assert error_of(logits, folder) < limit
    return served, kernels


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """For a checkpoint, in a world of one process."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    with host.world(tmp_path / "store"):
        yield tmp_path / "model"


@pytest.mark.parametrize("kind", MODELS)
def test_architectures(folder, kind):
    check(saved(folder, pruned(kind)))


def as_rank(rank, folders, store):
    with host.world(store, 2, rank):
        options = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
        for folder, limit in folders["good"].items():
            check(folder, limit, **options)
        for folder in folders["experts"]:
            check(folder, **options, enable_expert_parallel=True)
        with pytest.raises(ValueError, match="down_proj: each rank would get 10 of its 20 columns"):
            host.Served(folders["uneven"], **options)


def test_two_ranks(tmp_path):
    good = {saved(tmp_path / kind, pruned(kind)): 4e-3 for kind in MODELS}
    good[mixed(tmp_path / "mixed")] = 4e-3
    good[saved(tmp_path / "half_byte", pruned(intermediate_size=24), dtype=INT8)] = 4e-3
    good[saved(tmp_path / "inside_a_group", dtype=torch.int4)] = 4e-3
    good[saved(tmp_path / "int4_experts", pruned("qwen3_moe"), dtype=torch.int4, group_size=32)] = 4e-3
    good[saved(tmp_path / "rounds_x", dtype=FP8, quantize_x=True)] = 0.08
    folders = {"good": good, "uneven": saved(tmp_path / "uneven", pruned(intermediate_size=20))}
    folders["experts"] = [tmp_path / "qwen2_moe", tmp_path / "gpt_oss"]
    gc.freeze()  # a child that collected an earlier test's process group would wait for its threads forever
    torch.multiprocessing.start_processes(as_rank, (folders, tmp_path / "store"), 2, start_method="fork")


@pytest.mark.parametrize(
    ("dtype", "quantize_x", "limit"),
    [
        (None, False, 4e-3),
        (FP8, False, 4e-3),
        (INT8, False, 4e-3),
        (FP8, True, 0.08),
        (INT8, True, 0.03),
        (torch.int4, False, 4e-3),
    ],
)
def test_types_stay_packed(folder, dtype, quantize_x, limit):
    served, kernels = check(saved(folder, dtype=dtype, quantize_x=quantize_x), limit)
    assert len(kernels) == 2 * 4
    held = [each for name, each in served.model.named_parameters() if "_proj." in name and "bias" not in name]
    assert {each.dtype for each in held if each.numel()} == {torch.uint8}
    assert (error_of(served.logits(IDS), folder) > 4e-3) == quantize_x


def test_experts_stay_packed(folder):
    served, kernels = check(saved(folder, pruned("qwen3_moe"), dtype=FP8))
    assert sum("grouped" in each for each in kernels) == 2 * 2
    assert {each.dtype for name, each in served.model.named_parameters() if "experts." in name} == {
        torch.uint8
    }


def test_experts_that_cannot_be_served(folder):
    with pytest.raises(ValueError, match="needs both of a block's stacks packed, or neither"):
        host.Served(saved(folder, pruned("mixtral"), skip=["*.1.*down_proj"]))
    tensors = load_file(file := saved(folder, pruned("mixtral"), skip=["*attn*"]) / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.down_proj.weight_mask"]
    file.unlink()
    save_file(tensors, file)
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts.down_proj: .*lacks the tensors \['mask'\]"):
        host.Served(folder)
    with pytest.raises(ValueError, match="need vLLM's default load format"):
        host.Served(folder, load_format="dummy")


def test_experts_that_no_layer_takes(folder):
    tensors = load_file(file := saved(folder, pruned("mixtral"), skip=["*attn*"]) / "model.safetensors")
    file.unlink()
    save_file({re.sub(r"layers(?=.*experts)", "blocks", name): tensors[name] for name in tensors}, file)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("model.layers.", "model.blocks."))
    with pytest.raises(ValueError, match=r"model.blocks.0.mlp.experts.down_proj is packed, and no layer"):
        host.Served(folder)


def test_another_type_of_x(folder):
    check(saved(folder, pruned().float()), 0.03, dtype="bfloat16")


def test_mixed_layers_and_the_log(folder, monkeypatch):
    records = []
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda _, record: records.append(record.getMessage()))
    _, kernels = check(mixed(folder))
    (line,) = (each for each in records if "thinmat:" in each)
    assert "10 of 14 linear layers are sparse (9 are 2:4, 1 are 2:4 fp8)" in line
    assert kernels[-1] in line
    assert not [each for each in records if ".weight_" in each]


def test_a_weight_may_span_files(folder):
    tensors = load_file(saved(folder, dtype=FP8) / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for at in range(3):
        save_file(dict([*tensors.items()][at::3]), folder / f"{at}.safetensors", {"format": "pt"})
    places = {name: f"{at % 3}.safetensors" for at, name in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    check(folder)


@pytest.mark.parametrize("name", ["two_four", "bitmask", "fp8", "int8"])
def test_compressed_tensors_after_conversion(folder, name):
    source = Path(__file__).parents[1] / "python/data/compressed_tensors" / name
    assert _cli.main(["convert", str(source), "--out", str(folder)]) == 0
    check(folder, dtype="float16")


def test_convert_makes_layers_round_x(folder, capsys):
    source, target = saved(folder / "a", dtype=FP8), folder / "b"
    assert _cli.main(["convert", str(source), "--quantize-x", "--out", str(target)]) == 0
    check(target, 0.08)
    before, after = (load_file(each / "model.safetensors") for each in (source, target))
    changed = [name for name in before if not torch.equal(before[name].float(), after[name].float())]
    assert [(name.rpartition(".")[2], after[name][1]) for name in changed] == [("weight_mode", 1)] * 14
    assert _cli.main(["convert", str(saved(folder / "c")), "--quantize-x", "--out", str(folder / "d")]) == 2
    assert "needs 8-bit weights" in capsys.readouterr().err


def test_compiled_once_with_swiglu_fused(folder, monkeypatch):
    calls, product = [], fused._product
    monkeypatch.setattr(fused, "_product", lambda *given: calls.append(given) or product(*given))
    saved(folder, pruned(num_hidden_layers=1), dtype=FP8, quantize_x=True)
    served = host.Served(folder, enforce_eager=False)
    served.logits(IDS[:5])
    calls.clear()
    assert error_of(served.logits(IDS), folder) < 0.08
    assert len(calls) == 4
    assert [call[5:7] for call in calls if len(call[2]) == 2] == [("silu", True)]


@pytest.mark.parametrize(
    ("finish", "is_fused"),
    [
        (lambda y: F.silu(y[..., :64]) * y[..., 64:], True),
        (lambda y: F.silu(y[..., 64:]) * y[..., :64], False),
        (lambda y: F.silu(y[..., :32]) * y[..., 32:64], False),
        (lambda y: F.gelu(y[..., :64]) * y[..., 64:], False),
        (lambda y: F.silu((y + 1)[..., :64]) * (y + 1)[..., 64:], False),  # as an adapter would add to it
    ],
)
def test_only_swiglu_is_fused(finish, is_fused):
    weights = [thinmat.pack(thinmat.prune(torch.randn(64, 32).half(), "2:4")) for _ in range(2)]
    operands = [each._data for each in weights], [each._descriptor for each in weights], [None, None]
    x = torch.randn(3, 32).half()
    trace = make_fx(lambda x: finish(fused.product_of_fields(x, *operands)), select_decomp_table())
    module = trace(x)
    expected = module(x)
    SwigluPass()(module.graph)
    module.recompile()
    assert ("'silu', True" in module.code) == is_fused
    torch.testing.assert_close(module(x), expected, rtol=4e-3, atol=4e-3)


def test_the_compile_cache_tells_types_apart(folder):
    hows = [
        {},
        {"dtype": FP8},
        {"dtype": INT8},
        {"dtype": FP8, "quantize_x": True},
        {"skip": ["*.k_proj"]},
        {},
    ]
    keys = [str(aot_compile_hash_factors(host.Served(saved(folder, **how)).config)) for how in hows]
    assert len(set(keys)) == len(keys) - 1
    assert keys[0] == keys[-1]


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("mask", lambda mask: mask | 7, "is not 2:4"),
        ("mask", None, r"lacks the tensors \['mask'\]"),
        ("version", lambda version: version + 8, "upgrade thinmat"),
        ("values", lambda values: values[1:], "needs values"),
    ],
)
def test_bad_tensors(folder, part, change, words):
    tensors = load_file(file := saved(folder) / "model.safetensors")
    tensor = tensors.pop(name := f"model.layers.1.self_attn.k_proj.weight_{part}")
    tensors |= {name: change(tensor)} if change else {}
    file.unlink()
    save_file(tensors, file)
    with pytest.raises(ValueError, match=f"layers.1.self_attn.qkv_proj: .*{words}"):
        host.Served(folder)


def test_an_old_gpu_is_named(folder, monkeypatch):
    monkeypatch.setattr(host.Host, "get_device_capability", lambda *_: DeviceCapability(7, 5))
    with pytest.raises(ValueError, match="Minimum capability: 80. Current capability: 75"):
        host.configure(saved(folder))


def test_what_cannot_be_served(folder):
    with pytest.raises(ValueError, match="float32 is not supported"):
        host.Served(saved(folder), dtype="float32")
    with pytest.raises(ValueError, match="cannot take a dummy one"):
        host.Served(folder, load_format="dummy")
    initialize_layerwise_reload(model := host.Served(folder).model)
    with pytest.raises(ValueError, match="cannot be loaded again"):
        model.load_weights(load_file(folder / "model.safetensors").items())
    with pytest.raises(ValueError, match="it is block16, and vLLM runs only 2:4"):
        host.Served(saved(folder, pruned(pattern="block16"), pattern="block16"))
    with pytest.raises(ValueError, match="query_key_value is packed, and vLLM.s own bloom"):
        host.Served(saved(folder, pruned("bloom")))
    model = pruned()
    model.lm_head.weight.copy_(thinmat.prune(model.lm_head.weight, "2:4"))
    with pytest.raises(ValueError, match="lm_head is packed"):
        host.Served(saved(folder, model, include=["lm_head"]))
