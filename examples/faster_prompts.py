"""Measures what sparsify_inputs costs a language model or an encoder, and what it gains a large model.

    python examples/faster_prompts.py HuggingFaceTB/SmolLM2-360M-Instruct --text test.txt --save layers.json
    python examples/faster_prompts.py sentence-transformers/all-MiniLM-L6-v2 --text test.txt --data train.txt
    python examples/faster_prompts.py examples/llama3_8b_shape.json --layers layers.json

The last form times a prompt in a model with random weights. Those say nothing of which layers can spare
their inputs, so it takes the ones that a real model with as many blocks chose.
"""

import argparse
import copy
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import thinmat
from thinmat._bench.timing import take_turns, wall_clock

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
SCORED, NEIGHBOURS = 128, 10
MIN_TOKENS = 256  # as on a CPU, so that a GPU prunes small models and short prompts too
PROMPT_BUDGETS: dict[str, dict[str, Any]] = {
    "default": {},
    "error=0.05": {"error": 0.05},
    "share=0.5": {"share": 0.5},
}
ENCODER_BUDGETS: dict[str, dict[str, Any]] = {
    "default": {},
    "error=0.2": {"error": 0.2},
    "share=0.5": {"share": 0.5},
}


def windows(tokenizer: Any, path: Path, count: int, length: int) -> torch.Tensor:
    ids = tokenizer(path.read_text()[: 8 * count * length], verbose=False).input_ids
    return torch.tensor(ids[: count * length], device=DEVICE).view(count, length)


def after_the_prompt(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """The log-probabilities of the last tokens, in a call so short that it is dense, as decoding is."""
    cache = model(ids[:, :-SCORED], use_cache=True, logits_to_keep=1).past_key_values
    return F.log_softmax(model(ids[:, -SCORED:], past_key_values=cache).logits.float(), -1)


def judge_prompts(dense: Any, tokenizer: Any, options: argparse.Namespace) -> None:
    data = options.data and windows(tokenizer, options.data, 16, 512).split(4)
    tests = [windows(tokenizer, options.text, options.windows, length + SCORED) for length in (384, 2048)]
    model, chosen = copy.deepcopy(dense), {}
    for name, budget in PROMPT_BUDGETS.items():
        report = thinmat.sparsify_inputs(model, data, min_tokens=MIN_TOKENS, **budget)
        chosen[name] = report.layers
        print(f"\n{name}\n{report}")
        for ids in tests:
            divergence = agreement = 0.0
            for batch in ids.split(4):
                ours, theirs = after_the_prompt(model, batch), after_the_prompt(dense, batch)
                divergence += float(F.kl_div(ours, theirs, log_target=True, reduction="sum"))
                agreement += float((ours.argmax(-1) == theirs.argmax(-1)).sum())
            count, length = len(ids) * SCORED, ids.shape[1] - SCORED
            print(f"After {length}: KL {divergence / count:.4f}, same top token {agreement / count:.1%}")
    if options.save:
        options.save.write_text(json.dumps(chosen))


def sentences(tokenizer: Any, path: Path, count: int) -> list[dict[str, torch.Tensor]]:
    lines = [each.strip() for each in path.read_text().split(" . ") if 60 < len(each) < 300][:count]
    batches = (lines[at : at + 32] for at in range(0, len(lines), 32))
    return [dict(tokenizer(each, padding=True, return_tensors="pt").to(DEVICE)) for each in batches]


def judge_encoder(model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
    data, test = sentences(tokenizer, options.data, 128), sentences(tokenizer, options.text, 2048)

    def embed() -> tuple[torch.Tensor, torch.Tensor]:
        """Each sentence's embedding, and its nearest neighbours."""
        sums = [(model(**each)[0].float() * each["attention_mask"][..., None]).sum(1) for each in test]
        vectors = F.normalize(torch.cat(sums))
        return vectors, (vectors @ vectors.T).topk(NEIGHBOURS + 1).indices[:, 1:]

    theirs, their_neighbours = embed()
    for name, budget in ENCODER_BUDGETS.items():
        print(f"\n{name}\n{thinmat.sparsify_inputs(model, data, min_tokens=MIN_TOKENS, **budget)}")
        ours, our_neighbours = embed()
        kept = (our_neighbours[:, :, None] == their_neighbours[:, None]).any(-1).float().mean()
        print(
            f"Cosine to the dense embedding {(ours * theirs).sum(1).mean():.4f}, neighbours kept {kept:.1%}"
        )


def prefills(shape: Path, layers: Path | None, tokens: int) -> dict[str, Callable[[], object]]:
    """Compiled models that share their weights. Each has run once."""
    config = transformers.AutoConfig.from_pretrained(shape)
    with DEVICE:
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    names = [name for name, _ in dense.named_modules() if name.endswith("_proj")]
    choices = json.loads(layers.read_text()) if layers else {}
    choices["all but k and v"] = [name for name in names if not name.endswith(("k_proj", "v_proj"))]
    ids, models = torch.randint(config.vocab_size, (1, tokens), device=DEVICE), {"dense": dense}
    for label, chosen in choices.items():
        model = copy.deepcopy(dense, {id(each): each for each in dense.parameters()})
        report = thinmat.sparsify_inputs(model, [ids[:, :32]], share=1, skip=set(names) - set(chosen))
        models[f"{label}, {report.share:.0%} sparse"] = model
    torch._dynamo.config.recompile_limit = 64  # blocks that prune different layers compile apart
    calls: dict[str, Callable[[], object]] = {}
    for label, model in models.items():
        for block in model.model.layers:
            block.compile()
        calls[label] = functools.partial(model, ids, use_cache=False, logits_to_keep=1)
        calls[label]()
    return calls


def race(calls: dict[str, Callable[[], object]]) -> None:
    times = take_turns({label: functools.partial(wall_clock, call, DEVICE) for label, call in calls.items()})
    for label, time in times.items():
        print(f"{label}: {time.us / 1e3:.1f} ms +-{time.spread / 2:.1%}, {times['dense'].us / time.us:.3f}x")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a model to judge, or a config.json to time")
    parser.add_argument("--text", type=Path, help="the text to judge on")
    parser.add_argument("--data", type=Path, help="the text to choose on; a language model can write its own")
    parser.add_argument("--windows", type=int, default=40, help="how many prompts of each length to judge on")
    parser.add_argument("--save", type=Path, help="writes the layers that each budget chose")
    parser.add_argument("--layers", type=Path, help="reads them")
    parser.add_argument("--tokens", type=int, default=8192, help="the length of the timed prompt")
    options = parser.parse_args()
    if options.model.endswith(".json"):
        return race(prefills(Path(options.model), options.layers, options.tokens))
    is_causal = transformers.AutoConfig.from_pretrained(options.model).architectures[0].endswith("CausalLM")
    if not options.text or not (is_causal or options.data):
        parser.error("give --text, and for an encoder also --data")
    kind: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    model = kind.from_pretrained(options.model, dtype=DTYPE).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    return (judge_prompts if is_causal else judge_encoder)(model, tokenizer, options)


if __name__ == "__main__":
    main()
