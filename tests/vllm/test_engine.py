"""Whole engines on a GPU, with compilation and CUDA graphs. They can run side by side, with `-n 10`."""

import os
import socket
import subprocess
import sys
import time

import httpx
import pytest
import torch
import transformers

import thinmat

pytestmark = [pytest.mark.gpu, pytest.mark.download]

MODEL = os.environ.get("THINMAT_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ROOM = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.05}
TEXT = (
    "A lighthouse is a tower that sends out light from a system of lamps and lenses. It marks dangerous "
    "coasts and safe entries to harbours. Keepers once trimmed the wicks by hand, but most are automatic. "
)
NEW_TOKENS = 16
HEADS = {"num_key_value_heads": 2, "head_dim": 64}
MIXTURES = {
    "qwen3_moe": {**HEADS, "num_experts": 16, "moe_intermediate_size": 128},
    "gpt_oss": {**HEADS, "num_local_experts": 16, "intermediate_size": 128},  # interleaved and biased
    # With latent attention, a dense first block, shared experts, and experts chosen by groups.
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 128, "first_k_dense_replace": 1}
    | {"intermediate_size": 256, "moe_intermediate_size": 128, "n_routed_experts": 16, "n_group": 2}
    | {"topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}


def checkpoint(folder, **how):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).cuda()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(TEXT * 8).input_ids
    thinmat.prune_model(model, calibration=[torch.tensor([ids]).cuda()], method="wanda")
    thinmat.sparsify(model, **how)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ids


def mixture(folder, kind, **how):
    """Tiny and random. In fp16 the libraries seldom route a token differently, but sinks need bf16."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"initializer_range": 0.05, "num_experts_per_tok": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes, **MIXTURES[kind])
    dtype = torch.bfloat16 if kind == "gpt_oss" else torch.float16
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_(std=0.3)
    thinmat.prune_model(model, method="magnitude")
    thinmat.sparsify(model, **how)
    model.save_pretrained(folder)
    return torch.randint(512, [320]).tolist()


def compare(folder, sequences, served):
    """`served` has the log-probability of each token but a sequence's first.

    Rounding differs from library to library, so the measure is transformers' own distance from dense fp64.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).cuda()

    @torch.no_grad()
    def scores():
        rows = [torch.tensor([each]).cuda() for each in sequences]
        each = [
            model(ids).logits[0, :-1].double().log_softmax(-1).gather(1, ids[0, 1:, None]) for ids in rows
        ]
        return torch.cat(each).flatten().cpu()

    theirs = scores()
    thinmat.densify(model.cpu().float())
    model.set_experts_implementation("eager")
    model.double().cuda()
    exact, ours = scores(), torch.tensor(served)
    gap, our_error, their_error = (
        (a - b).abs().mean() for a, b in ((ours, theirs), (ours, exact), (theirs, exact))
    )
    print(f"{len(ours)} tokens, mean {exact.mean():.3f}; vLLM to transformers {gap:.4f}, ", end="")
    print(f"vLLM to fp64 {our_error:.4f}, transformers to fp64 {their_error:.4f}")
    assert our_error < 1.5 * their_error
    assert gap < 2 * their_error
    assert their_error < 0.2 * exact.std()  # or the bounds would say little


@pytest.mark.parametrize(
    "how",
    [
        pytest.param({}, id="bf16"),
        pytest.param({"dtype": torch.float8_e4m3fn}, id="fp8"),
        pytest.param({"dtype": torch.float8_e4m3fn, "quantize_x": True}, id="fp8-by-fp8"),
        pytest.param(
            {"dtype": torch.int8, "quantize_x": True, "skip": ["*.k_proj"]}, id="int8-by-int8-mixed"
        ),
        pytest.param({"dtype": torch.int4}, id="int4"),
    ],
)
def test_log_probabilities(tmp_path, monkeypatch, how):
    check_engine(tmp_path, checkpoint(tmp_path, **how), monkeypatch)


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        pytest.param("qwen3_moe", {}, id="qwen3-fp16"),
        pytest.param("qwen3_moe", {"dtype": torch.float8_e4m3fn, "quantize_x": True}, id="qwen3-fp8-by-fp8"),
        pytest.param("gpt_oss", {"dtype": torch.int4}, id="gpt-oss-int4"),
        pytest.param("deepseek_v3", {"dtype": torch.int8}, id="deepseek-int8"),
    ],
)
def test_experts(tmp_path, monkeypatch, kind, how):
    check_engine(tmp_path, mixture(tmp_path, kind, **how), monkeypatch)


def check_engine(folder, ids, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    from vllm import LLM, SamplingParams

    graphs = {"cudagraph_capture_sizes": [1, 4]}
    engine = LLM(str(folder), **ROOM, skip_tokenizer_init=True, compilation_config=graphs)
    options = SamplingParams(
        seed=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, prompt_logprobs=0, detokenize=False
    )
    sequences, served = [], []
    for prompts in ([ids], [ids[:9], ids[5:40], ids[20:120]]):
        for result in engine.generate([{"prompt_token_ids": each} for each in prompts], options):
            sequences.append([*result.prompt_token_ids, *result.outputs[0].token_ids])
            steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
            served += [step[token].logprob for step, token in zip(steps, sequences[-1][1:], strict=True)]
    compare(folder, sequences, served)


def test_the_server_answers(tmp_path):
    ids = checkpoint(tmp_path, dtype=torch.float8_e4m3fn, quantize_x=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        tmp_path,
        "--served-model-name=sparse",
    ]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-num-seqs=4"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in ROOM.items()]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    with subprocess.Popen(command) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None
                time.sleep(0.5)
            request = {"model": "sparse", "max_tokens": NEW_TOKENS, "seed": 0, "ignore_eos": True}
            chat = client.post(
                "/v1/chat/completions", json=request | {"messages": [{"role": "user", "content": "Hi"}]}
            )
            text = client.post("/v1/completions", json=request | {"prompt": ids, "echo": True, "logprobs": 0})
        finally:
            server.terminate()
    assert chat.raise_for_status().json()["usage"]["completion_tokens"] == NEW_TOKENS
    compare(
        tmp_path,
        [ids],
        text.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"][1 : len(ids)],
    )


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
