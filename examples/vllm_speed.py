"""Times a model in vLLM, with its own bf16 and fp8 and with 2:4 weights.

    python examples/vllm_speed.py [MODE ...]
    python examples/vllm_speed.py --shape qwen3_30b_a3b --distinct-layers 3

The weights are random. The engines start side by side, which needs 70 GB, and are then timed one at a time.
On a smaller GPU, name fewer modes. One mixture of experts would fill the card, so `--distinct-layers` has its
layers take turns with a few sets of experts. Three are far larger than the L2, so no work is saved.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import thinmat

SHAPES = {"llama3_8b": "LlamaForCausalLM", "qwen3_30b_a3b": "Qwen3MoeForCausalLM"}
PACKINGS: dict[str, dict[str, Any]] = {
    "sparse-bf16": {},
    "sparse-fp8": {"dtype": torch.float8_e4m3fn},
    "sparse-fp8-x": {"dtype": torch.float8_e4m3fn, "quantize_x": True},
}
USUAL_MODES = ["bf16", "fp8", "sparse-bf16", "sparse-fp8-x"]
ATTENTION = [f"self_attn.{each}_proj" for each in "qkvo"]
MLP = [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# Requests, tokens in each prompt, and new tokens.
LOADS = [(1, 32, 128), (16, 32, 128), (64, 128, 128), (256, 32, 64), (32, 2048, 1)]
KV_TOKENS = 32768  # a token's key and value take 512 bytes for each head of each layer


def config_of(shape: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(Path(__file__).with_name(f"{shape}_shape.json").read_text())
    return config | {"architectures": [SHAPES[shape]]}


def packed_layers(config: dict[str, Any]) -> dict[str, Any]:
    def in_each_block(names: list[str]) -> list[str]:
        return [f"model.layers.{at}.{name}" for at in range(config["num_hidden_layers"]) for name in names]

    if "num_experts" in config:
        return {"version": 2, "layers": in_each_block(ATTENTION), "experts": in_each_block(EXPERTS)}
    return {"version": 1, "layers": in_each_block(ATTENTION + MLP)}


def register_random_weights(packing: dict[str, Any]) -> None:
    """vLLM's dummy weights, pruned, and loaded in the stored form as a checkpoint's are."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def stored(shape: tuple[int, ...], device: torch.device) -> dict[str, torch.Tensor]:
        # Drawn in bf16, the values would lean to one sign, which selects slower kernels.
        dense = torch.empty(shape, dtype=torch.float32, device=device).uniform_(-1e-3, 1e-3).bfloat16()
        return thinmat.pack(thinmat.prune(dense.flatten(0, -2), "2:4").view(shape), **packing).stored()

    class RandomLoader(DummyModelLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            super().load_weights(model, model_config)
            device = next(model.parameters()).device
            for layer in model.modules():
                if hasattr(layer, "weight_values"):
                    for key, tensor in stored((layer.output_size, layer.input_size), device).items():
                        parameter = layer.get_parameter(f"weight_{key}")
                        parameter.weight_loader(parameter, tensor)
                for stem, shape in getattr(getattr(layer, "quant_method", None), "shapes", {}).items():
                    for key, tensor in stored(shape, device).items():
                        layer.quant_method.receive(stem, key, tensor)

    register_model_loader("dummy")(RandomLoader)


def repeat_experts(distinct: int) -> None:
    """Layer i gets the router and the experts of layer i % distinct."""
    from vllm.model_executor.models import qwen3_moe
    from vllm.model_executor.models.utils import extract_layer_index

    made: dict[int, Any] = {}

    class Repeated(qwen3_moe.Qwen3MoeSparseMoeBlock):
        def __new__(cls, vllm_config: Any, prefix: str) -> Any:
            return made.setdefault(extract_layer_index(prefix) % distinct, super().__new__(cls))

        def __init__(self, vllm_config: Any, prefix: str) -> None:
            if not vars(self):
                super().__init__(vllm_config, prefix)

    qwen3_moe.Qwen3MoeSparseMoeBlock = Repeated


@torch.inference_mode()
def spread_tokens(model: Any) -> None:
    """Else vLLM's fp8 model sends every token to the same experts.

    Its dummy loader fills a router again once that is quantised, with values that round to zero.
    """
    model.model.embed_tokens.weight.normal_()
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.fill_(1)
        elif name.endswith("weight_scale"):
            parameter.fill_(1e-3 / 448)
        elif parameter.dtype == torch.float8_e4m3fn:
            parameter.copy_(torch.empty_like(parameter, dtype=torch.float16).uniform_(-448, 448))


def start(mode: str, config: dict[str, Any], folder: Path) -> Any:
    from vllm import LLM

    if mode in PACKINGS:
        config = config | {"quantization_config": {"quant_method": "thinmat", **packed_layers(config)}}
        register_random_weights(PACKINGS[mode])
    (folder / "config.json").write_text(json.dumps(config))
    engine = LLM(
        str(folder),
        load_format="dummy",
        quantization="fp8" if mode == "fp8" else None,
        skip_tokenizer_init=True,
        max_model_len=4096,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=KV_TOKENS * config["num_hidden_layers"] * config["num_key_value_heads"] * 512,
        gpu_memory_utilization=0.05,  # so that vLLM does not ask for a GPU of its own
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": [requests for requests, *_ in LOADS]},
    )
    if "num_experts" in config:
        engine.apply_model(spread_tokens)
    return engine


def seconds_for(engine: Any, requests: int, prompt: int, new: int) -> float:
    from vllm import SamplingParams

    tokens = torch.randint(engine.llm_engine.model_config.get_vocab_size(), (requests, prompt))
    prompts = [{"prompt_token_ids": ids} for ids in tokens.tolist()]
    options = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    engine.generate(prompts, options, use_tqdm=False)
    return time.perf_counter() - began


def measure(mode: str, options: argparse.Namespace, all_started: Any, turn: Any) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CACHE_ROOT=folder)
        try:
            if options.distinct_layers:
                repeat_experts(options.distinct_layers)
            engine = start(mode, config_of(options.shape), Path(folder))
            for requests, prompt, new in LOADS:  # Triton compiles a kernel when it is first needed
                seconds_for(engine, requests, prompt, min(new, 4))
        finally:
            all_started.wait()
        with turn:
            times = [min(seconds_for(engine, *load) for _ in range(options.repeats)) for load in LOADS]
        print(f"{mode}: {', '.join(f'{1e3 * each:.0f} ms' for each in times)}", flush=True)
        return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    known = ["bf16", "fp8", *PACKINGS]
    parser.add_argument("modes", nargs="*", metavar="MODE", default=USUAL_MODES, help=", ".join(known))
    parser.add_argument("--shape", choices=SHAPES, default="llama3_8b")
    parser.add_argument("--distinct-layers", type=int, help="how many layers have experts of their own")
    parser.add_argument("--repeats", type=int, default=3, help="each time is the best of so many")
    options = parser.parse_args()
    modes = options.modes
    if unknown := set(modes) - set(known):
        parser.error(f"{min(unknown)} is not one of {', '.join(known)}")
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(modes), spawn) as pool:
        all_started, turn = manager.Barrier(len(modes)), manager.Lock()
        runs = {mode: pool.submit(measure, mode, options, all_started, turn) for mode in modes}
        times = {mode: run.result() for mode, run in runs.items()}
    loads = " | ".join(f"{requests} x ({prompt} + {new})" for requests, prompt, new in LOADS)
    print(f"\n{torch.cuda.get_device_name()}\n\n| Speed-up | {loads} | Geometric mean |")
    print("|---" * (len(LOADS) + 2) + "|")
    for baseline in (each for each in modes if each not in PACKINGS):
        for mode in modes[modes.index(baseline) + 1 :]:
            gains = [theirs / ours for theirs, ours in zip(times[baseline], times[mode], strict=True)]
            cells = " | ".join(f"{each:.2f}" for each in (*gains, statistics.geometric_mean(gains)))
            print(f"| {mode} over {baseline} | {cells} |")


if __name__ == "__main__":
    main()
