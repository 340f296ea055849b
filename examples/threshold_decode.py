"""Times the decode step of a model of Llama-3-8B's shape as a CUDA graph, dense and with thresholds (TEAL).

    python examples/threshold_decode.py --sparsity 0.5

The weights are random, in bf16, and the two copies need 33 GB. Both run transformers' own Llama with a static
cache, on the same 32 prompt tokens and 128 more.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import thinmat

PROMPT_TOKENS, NEW_TOKENS = 32, 128
CONFIG = Path(__file__).with_name("llama3_8b_shape.json")


class Decoder:
    """Feeds a model the tokens of `ids`. Its position stays on the GPU, so one graph serves every step."""

    def __init__(self, model: Any, ids: torch.Tensor) -> None:
        self.model, self.ids = model, ids
        self.places = torch.arange(ids.shape[1], device=ids.device)
        self.position = self.places[:1].clone()
        self.cache = transformers.StaticCache(model.config, max_cache_len=ids.shape[1])
        self.prefill()
        self.step()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.logits = self.step()

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        visible = (self.places <= positions[:, None])[None, None]
        output = self.model(self.ids[:, positions], visible, positions[None], self.cache)
        logits: torch.Tensor = output.logits
        return logits

    def prefill(self) -> None:
        self.cache.reset()
        self.forward(self.places[:PROMPT_TOKENS])
        self.position.fill_(PROMPT_TOKENS)

    def step(self) -> torch.Tensor:
        logits = self.forward(self.position)
        self.position += 1
        return logits

    def milliseconds_a_token(self) -> float:
        self.prefill()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(NEW_TOKENS):
            self.graph.replay()
        torch.cuda.synchronize()
        if not self.logits.isfinite().all():
            raise SystemExit("the logits are not finite")
        return 1e3 * (time.perf_counter() - start) / NEW_TOKENS


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sparsity", type=float, default=0.5)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this example needs a GPU")
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.from_pretrained(CONFIG, num_hidden_layers=options.layers)
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        calibration, ids = torch.randint(config.vocab_size, (5, PROMPT_TOKENS + NEW_TOKENS)).split([4, 1])
    sparse = copy.deepcopy(dense)
    thinmat.apply_thresholds(sparse, thinmat.calibrate_thresholds(dense, [calibration], options.sparsity))

    decoders = [Decoder(dense, ids), Decoder(sparse, ids)]
    rounds = [[each.milliseconds_a_token() for each in decoders] for _ in range(options.rounds)]
    dense_ms, sparse_ms = map(statistics.median, zip(*rounds, strict=True))
    report = thinmat.measure_sparsity(sparse, ids)
    print(torch.cuda.get_device_name())
    print(f"{report.sparsity:.1%} of the sequence's activations are skipped")
    print(f"dense {dense_ms:.2f} ms a token, sparse {sparse_ms:.2f} ms: {dense_ms / sparse_ms:.2f}x")


if __name__ == "__main__":
    main()
