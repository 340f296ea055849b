"""Times auto_attention beside dense cuDNN on a GPU, on random data in bf16.

    python examples/attention_speed.py          # single calls
    python examples/attention_speed.py --wan    # a compiled denoising step of Wan2.1-1.3B's shape

Random data has no structure, so an error of 0.05 keeps every block. That is the worst case.
"""

import argparse
import copy
import functools
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import thinmat

# Heads, key heads, tokens, head size, causal.
SHAPES = [
    (12, 12, 32760, 128, False),
    (32, 8, 32768, 128, True),
    (32, 8, 16384, 128, True),
    (32, 8, 12288, 128, True),
    (32, 8, 8192, 128, True),
    (24, 24, 12288, 128, False),
    (16, 16, 16384, 64, False),
]
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
Contenders = dict[str, Callable[[], object]]


def race(contenders: Contenders, rounds: int, repeats: int) -> dict[str, float]:
    """Median milliseconds. Contenders take turns in shuffled order, so that all meet the same clocks."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(repeats):
                contenders[name]()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / repeats)
    return {name: statistics.median(each) for name, each in times.items()}


def show(title: str, times: dict[str, float]) -> None:
    cells = (f"{name} {time:.2f} ms ({times['dense'] / time:.2f}x)" for name, time in times.items())
    print(f"{title}: {', '.join(cells)}", flush=True)


def captured(call: Callable[[], object]) -> Callable[[], object]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def single_calls(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> Contenders:
    auto = functools.partial(thinmat.auto_attention, q, k, v, causal=causal)
    return {
        "dense": lambda: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True),
        "error=0.05": auto,
        "keep=0.4": functools.partial(auto, keep=0.4),
        "keep=0.2": functools.partial(auto, keep=0.2),
    }


def operands(heads: int, key_heads: int, tokens: int, size: int) -> list[torch.Tensor]:
    shapes = ((1, tokens, each, size) for each in (heads, key_heads, key_heads))
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for shape in shapes]


def denoising_steps() -> Contenders:
    """81 frames of 480 x 832 are 32,760 tokens."""
    import diffusers

    with torch.device("cuda"):
        dense: Any = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)  # type: ignore[no-untyped-call]
        latents, prompt = torch.randn(1, 16, 21, 60, 104).bfloat16(), torch.randn(1, 512, 4096).bfloat16()
        timestep = torch.tensor([500])
    sparse, both = copy.deepcopy(dense.bfloat16().eval()), copy.deepcopy(dense)
    thinmat.prune_model(both, "2:4", method="magnitude")
    thinmat.sparsify(both, dtype=torch.float8_e4m3fn, quantize_x=True)
    steps: Contenders = {}
    for name, model in {"dense": dense, "keep=0.2": sparse, "keep=0.2 and 2:4 fp8": both}.items():
        if model is not dense:
            thinmat.sparsify_attention(model, keep=0.2)
        model.compile_repeated_blocks(fullgraph=True)
        steps[name] = functools.partial(model, latents, timestep, prompt)
        steps[name]()
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--wan", action="store_true")
    wan = parser.parse_args().wan
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU")
    print(torch.cuda.get_device_name())
    with torch.no_grad(), sdpa_kernel(CUDNN_FIRST, set_priority=True):
        if wan:
            show("A denoising step", race(denoising_steps(), rounds=3, repeats=1))
            return
        for heads, key_heads, tokens, size, causal in SHAPES:
            q, k, v = operands(heads, key_heads, tokens, size)
            calls = single_calls(q, k, v, causal)
            times = race({name: captured(call) for name, call in calls.items()}, rounds=5, repeats=4)
            show(f"{heads} heads on {key_heads}, {tokens} tokens, size {size}{', causal' * causal}", times)


if __name__ == "__main__":
    main()
