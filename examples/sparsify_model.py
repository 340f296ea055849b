"""Prunes a pretrained Hugging Face model to 2:4, packs it, and compares it with the same zeros run densely.

    python examples/sparsify_model.py openai-community/gpt2
    python examples/sparsify_model.py sentence-transformers/all-MiniLM-L6-v2 --batch 64 --tokens 128

This shows that packing changes no answers, so it prunes in the quickest way, by magnitude. For a model that
you mean to use, leave `method` out: see docs/guides/pruning.md.
"""

import argparse
import copy
import sys
from functools import partial
from typing import Any

import torch
import transformers

import thinmat
from thinmat._bench.timing import captured, take_turns, wall_clock
from thinmat._weights.formats import DTYPES

TEXT = "Half of these weights are zero, so only the other half has to be read from memory and multiplied. "


def load(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    config = transformers.AutoConfig.from_pretrained(name)
    generates = any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in config.architectures or ())
    loader: Any = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    return loader.from_pretrained(name, dtype=dtype, use_safetensors=True).to(device).eval()


def megabytes(model: torch.nn.Module) -> float:
    return sum(parameter.nbytes for parameter in model.parameters()) / 1e6


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", nargs="?", default="openai-community/gpt2", help="a name on the hub, or a folder"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device)
    parser.add_argument(
        "--dtype", choices=["fp32", "fp16", "bf16"], help="default: fp16 on a GPU, fp32 on the CPU"
    )
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=21, help="timed calls of each model")
    options = parser.parse_args()
    device = options.device
    dtype = DTYPES[options.dtype or ("fp16" if device.type == "cuda" else "fp32")]

    dense = load(options.model, dtype, device)
    thinmat.prune_model(dense, "2:4", method="magnitude")
    sparse = copy.deepcopy(dense)
    print(thinmat.sparsify(sparse))

    words = transformers.AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids[0]
    count = options.batch * options.tokens
    ids = words.repeat(count // len(words) + 1)[:count].view(options.batch, -1).to(device)

    # Both models round, and deep models magnify that, so each is measured against the same weights in fp64.
    twin = copy.deepcopy(dense).double()
    twin.set_experts_implementation("eager")  # the others have no fp64
    exact = twin(ids)[0]
    with thinmat.record_kernels() as kernels:
        errors = [((model(ids)[0] - exact).norm() / exact.norm()).item() for model in (dense, sparse)]

    forwards = {"dense": lambda: dense(ids), "sparse": lambda: sparse(ids)}
    rows = {"size, MB": [megabytes(dense), megabytes(sparse)], "relative error": errors}
    # Replaying a CUDA graph leaves out Python, which is most of a small model's time on a GPU.
    for label in ["time, ms"] + ["as a CUDA graph, ms"] * (device.type == "cuda"):
        calls = {name: captured(each) if "graph" in label else each for name, each in forwards.items()}
        turns = {name: partial(wall_clock, each, device) for name, each in calls.items()}
        rows[label] = [each.us / 1e3 for each in take_turns(turns, max(options.rounds, 2)).values()]
    print(f"\n{options.batch} x {options.tokens} tokens, {dtype} on {device}")
    print("kernels:", *sorted(set(kernels)))
    print(f"{'':20} {'dense':>10} {'sparse':>10}")
    for label, (before, after) in rows.items():
        print(f"{label:20} {before:10.4g} {after:10.4g}")

    matches = bool(kernels) and errors[1] <= 3 * errors[0] + torch.finfo(dtype).eps
    print("The outputs match." if matches else "The outputs DO NOT match, or no layer was packed.")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
