"""Times a step of fine-tuning with a fixed mask, beside the dense model's.

    python examples/fine_tuning_speed.py examples/llama3_8b_shape.json --layers 2 --vocabulary 1024

A step is eager: a forward pass, a backward pass and fused AdamW, in bf16 on random weights. MODEL is a
config file, a folder or a name on the hub, of which only the shape is read.
"""

import argparse
import copy
from functools import partial
from typing import Any

import torch
import transformers

import thinmat
from thinmat._bench.timing import take_turns, wall_clock

WINDOW = 512
PATTERNS = {"2:4": None, "block64": 0.5}  # and the share of blocks that are empty


class Learner:
    def __init__(self, dense: Any, pattern: str | None = None) -> None:
        self.model = copy.deepcopy(dense).train()
        if pattern:
            thinmat.prune_model(self.model, pattern, method="magnitude", sparsity=PATTERNS[pattern])
            thinmat.train_sparse(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)

    def step(self, ids: torch.Tensor) -> None:
        """`ids` is [batches, windows, tokens], and the batches' gradients add up."""
        for batch in ids:
            self.model(batch, labels=batch, use_cache=False).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def compare(learners: dict[str, Learner], tokens: int, batches: int, seconds: float) -> str:
    model = learners["dense"].model
    ids = torch.randint(model.config.vocab_size, (batches, max(tokens // WINDOW, 1), min(tokens, WINDOW)))
    steps = {name: partial(each.step, ids.to(model.device)) for name, each in learners.items()}
    for step in steps.values():
        step()
    rounds = 9
    repeats = max(int(seconds * 1e6 / rounds / len(steps) / wall_clock(steps["dense"], model.device)), 1)
    turns = {name: partial(wall_clock, step, model.device, repeats) for name, step in steps.items()}
    times = take_turns(turns, rounds, seconds)
    dense = times.pop("dense").us
    ratios = ", ".join(f"{name} {each.us / dense:.3f}" for name, each in times.items())
    return f"{batches} x {tokens:,} tokens: dense takes {dense / 1e3:.2f} ms; over that, {ratios}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--layers", type=int, help="default: the model's")
    parser.add_argument("--vocabulary", type=int, help="a small one leaves only the blocks' time")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 1024, 2048, 4096, 8192, 16384])
    parser.add_argument("--batches", type=int, default=1, help="in each step, of --tokens each")
    parser.add_argument("--seconds", type=float, default=2, help="for each number of tokens")
    options = parser.parse_args()
    config = transformers.AutoConfig.from_pretrained(options.model)
    config.num_hidden_layers = options.layers or config.num_hidden_layers
    config.vocab_size = options.vocabulary or config.vocab_size
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    learners = {"dense": Learner(dense)} | {each: Learner(dense, each) for each in PATTERNS}
    for tokens in options.tokens:
        print(compare(learners, tokens, options.batches, options.seconds), flush=True)


if __name__ == "__main__":
    main()
