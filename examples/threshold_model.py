"""Measures what activation sparsity costs a language model in perplexity, and what it gains in speed.

    python examples/threshold_model.py --calibration train.txt --evaluation test.txt
    python examples/threshold_model.py --calibration train.txt --evaluation test.txt --method cats --save out

Perplexity is over whole windows that do not overlap. Speed is for one sequence, a token at a time.
"""

import argparse
import copy
import inspect
import math
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import thinmat

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
PROMPT_TOKENS = 32


def windows(tokenizer: Any, path: Path, tokens: int, length: int) -> list[torch.Tensor]:
    ids = tokenizer(path.read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids[
        :, :tokens
    ]
    if ids.shape[1] < length:
        raise SystemExit(f"{path} gives {ids.shape[1]} tokens, and a window is {length}")
    return list(ids[:, : ids.shape[1] // length * length].split(length, 1))


def perplexity_and_sparsity(
    model: Any, text: list[torch.Tensor], is_sparse: bool
) -> tuple[float, float, float]:
    """Also the shares of activations and of linear weights that are skipped."""
    losses: list[float] = []
    batches = [{"input_ids": ids, "labels": ids, "use_cache": False} for ids in text]
    with model.register_forward_hook(lambda _, __, output: losses.append(float(output.loss))):
        if is_sparse:
            report = thinmat.measure_sparsity(model, batches)
            return math.exp(statistics.mean(losses)), report.sparsity, report.weights_skipped
        for ids in text:
            model(ids.to(model.device), labels=ids.to(model.device), use_cache=False)
    return math.exp(statistics.mean(losses)), 0, 0


def tokens_a_second(models: list[Any], ids: torch.Tensor, steps: int) -> list[float]:
    """The models take turns at each token of the same text, so that all meet the same machine."""
    ids = ids.to(models[0].device)
    # transformers renamed this argument.
    keyword = "cache" if "cache" in inspect.signature(models[0].forward).parameters else "past_key_values"
    caches = [{keyword: transformers.DynamicCache()} for _ in models]
    seconds: list[list[float]] = [[] for _ in models]
    for tokens in ids[:, : PROMPT_TOKENS + steps].split([PROMPT_TOKENS] + [1] * steps, 1):
        for model, cache, times in zip(models, caches, seconds, strict=True):
            start = time.perf_counter()
            model(tokens, **cache).logits.argmax().item()
            times.append(time.perf_counter() - start)
    return [1 / statistics.median(times[1:]) for times in seconds]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the hub, or a folder",
    )
    parser.add_argument("--calibration", type=Path, required=True, help="a text file")
    parser.add_argument("--evaluation", type=Path, required=True, help="another")
    parser.add_argument("--method", choices=["teal", "cats"], default="teal")
    parser.add_argument("--sparsity", type=float, nargs="+", default=[0.25, 0.4, 0.5])
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--evaluation-tokens", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=64, help="timed tokens")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument(
        "--save", type=Path, help="a folder for the model with the last sparsity's thresholds"
    )
    options = parser.parse_args()
    if not 1 <= options.steps <= options.window - PROMPT_TOKENS:
        parser.error(f"--steps is from 1 to --window less {PROMPT_TOKENS}")
    return options


@torch.no_grad()
def main() -> None:
    options = parse_options()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    calibration = windows(tokenizer, options.calibration, options.calibration_tokens, options.window)
    text = windows(tokenizer, options.evaluation, options.evaluation_tokens, options.window)
    loader: Any = transformers.AutoModelForCausalLM
    dense = loader.from_pretrained(options.model, dtype=DTYPES[options.dtype], use_safetensors=True)
    models = [dense.to(options.device).eval()]
    for sparsity in options.sparsity:
        thresholds = thinmat.calibrate_thresholds(dense, calibration, sparsity, method=options.method)
        models.append(copy.deepcopy(dense))
        thinmat.apply_thresholds(models[-1], thresholds)

    speeds, threads = tokens_a_second(models, text[0], options.steps), torch.get_num_threads()
    print(f"{options.model}, {options.method}, {options.dtype}, {options.device}, {threads} threads")
    print("wanted  reached  weights skipped  perplexity  tokens/s", flush=True)
    for wanted, model, speed in zip([0, *options.sparsity], models, speeds, strict=True):
        perplexity, reached, skipped = perplexity_and_sparsity(model, text, model is not dense)
        print(f"{wanted:6.0%}  {reached:7.1%}  {skipped:15.1%}  {perplexity:10.2f}  {speed:8.1f}", flush=True)
    if options.save:
        models[-1].save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
