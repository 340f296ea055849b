"""Times the decode step of a model of Llama-3-8B's shape as a CUDA graph, dense and with thresholds (TEAL).

    python examples/threshold_decode.py --sparsity 0.5

The weights are random, in bf16, and the two copies need 33 GB. Both run transformers' own Llama with a static
cache, on the same 32 prompt tokens and 128 more.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
import transformers

import thinmat
from thinmat._bench.timing import captured, take_turns, wall_clock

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
        self.replay = captured(self.step)

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        visible = (self.places <= positions[:, None])[None, None]
        output = self.model(self.ids[:, positions], visible, positions[None], self.cache)
        logits: torch.Tensor = output.logits
        return logits

    def prefill(self) -> None:
        self.cache.reset()
        self.forward(self.places[:PROMPT_TOKENS])
        self.position.fill_(PROMPT_TOKENS)

    def step(self) -> None:
        self.logits = self.forward(self.position)
        self.position += 1

    def turn(self) -> float:
        self.prefill()
        us = wall_clock(self.replay, self.ids.device, NEW_TOKENS)
        if not self.logits.isfinite().all():
            raise SystemExit("the logits are not finite")
        return us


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

    turns = {"dense": Decoder(dense, ids).turn, "sparse": Decoder(sparse, ids).turn}
    dense_ms, sparse_ms = (each.us / 1e3 for each in take_turns(turns, max(options.rounds, 2)).values())
    report = thinmat.measure_sparsity(sparse, ids)
    print(torch.cuda.get_device_name())
    print(f"{report.sparsity:.1%} of the sequence's activations are skipped")
    print(f"dense {dense_ms:.2f} ms a token, sparse {sparse_ms:.2f} ms: {dense_ms / sparse_ms:.2f}x")


if __name__ == "__main__":
    main()
