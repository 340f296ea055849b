"""Measures what sparsify_attention costs real models, against the share of blocks that it keeps.

    python examples/attention_quality.py --text wikitext2.test.txt --images a.png b.png --out quality

A language model reads prompts that fill its context. It is scored on the tokens that follow, which attend
densely as decoding does, and on recalling a number planted in the prompt. A vision model is scored on its
features. The results go to quality.json and quality.png. Each head's true error is printed too.
"""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
import transformers
from PIL import Image

import thinmat

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FOLLOWING = 128
SETTINGS: dict[str, list[dict[str, Any]]] = {
    "error=, fill=True": [{"error": error, "fill": True} for error in (0.01, 0.02, 0.05, 0.1, 0.2)],
    "error=, fill=False": [{"error": error, "fill": False} for error in (0.02, 0.05, 0.1, 0.2)],
    "keep=": [{"keep": keep} for keep in (0.6, 0.4, 0.25, 0.15)],
}
PANELS = {
    "kl": f"Language: KL of the next {FOLLOWING} tokens",
    "recall": "Language: planted numbers recalled",
    "features": "Vision: relative error of the features",
}
Row = dict[str, Any]


def sweep(model: Any, score: Callable[[], Row]) -> list[Row]:
    rows = [{"line": "dense", "kept": 1.0} | score()]
    for line, settings in SETTINGS.items():
        for setting in settings:
            report = thinmat.sparsify_attention(model, min_tokens=2 * FOLLOWING, **setting)
            rows.append({"line": line} | setting | score() | {"kept": report.kept})
            report.undo()
            print(rows[-1])
    return rows


def check_heads(title: str, model: Any, inputs: torch.Tensor, **options: Any) -> None:
    """Compares auto_attention with fp32 attention, on every head of a dense pass."""
    error, heads = 0.05, []

    def check(module: Any, q: Any, k: Any, v: Any, *rest: Any, **settings: Any) -> Any:
        o, stats = thinmat.auto_attention(q, k, v, error, return_stats=True, **options)
        keys, values = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        exact = torch.nn.functional.scaled_dot_product_attention(
            q.float(), keys, values, is_causal="causal" in options
        )
        true = (o - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))
        heads.append(torch.stack([stats.kept, true / error]).flatten(1))
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, *rest, **settings)

    transformers.AttentionInterface.register("check", check)
    model.set_attn_implementation("check")
    model(inputs)
    model.set_attn_implementation("sdpa")
    kept, ratio = torch.cat(heads, 1)
    print(
        f"{title}: {len(kept)} heads kept {kept.mean():.1%}. Their errors over {error}: median "
        f"{ratio.median():.2f}, 95th percentile {ratio.quantile(0.95):.2f}, worst {ratio.max():.2f}"
    )


def measure_language(name: str, text: str, prompts: int) -> list[Row]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    tokenizer, length = transformers.AutoTokenizer.from_pretrained(name), model.config.max_position_embeddings
    model.to(DEVICE)

    def encode(words: str) -> torch.Tensor:
        return torch.tensor(tokenizer.encode(words, add_special_tokens=False, verbose=False), device=DEVICE)

    def predict(batch: torch.Tensor, last: int) -> torch.Tensor:
        """The log-probabilities of the last tokens, after the rest as a prompt."""
        first = model(batch[:, :-last], logits_to_keep=1)
        later = model(batch[:, -last:-1], past_key_values=first.past_key_values)
        return torch.cat([first.logits, later.logits], 1).float().log_softmax(2)

    ids = encode(text[: 8 * prompts * length])
    if len(ids) < prompts * length:
        raise SystemExit(f"the text gives {len(ids)} tokens, and {prompts} prompts need {prompts * length}")
    windows, planted = ids[: prompts * length].view(prompts, length), []
    for number, window in enumerate(windows):
        key = str(random.Random(number).randrange(10000, 100000))
        fact = encode(f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n")
        question, place = (
            encode(f"\nWhat is the pass key? The pass key is {key}"),
            (2 * number + 1) * (length - 256) // (2 * prompts),
        )
        planted.append(
            torch.cat([window[:place], fact, window[place + len(fact) : -len(question)], question])
        )
    asked, answer = torch.stack(planted), len(encode(key))
    for tokens in length // 2, length:
        check_heads(f"{tokens} tokens", model.base_model, windows[:4, :tokens], causal=True)
    dense = torch.cat([predict(batch, FOLLOWING) for batch in windows.split(4)])

    def score() -> Row:
        ours = torch.cat([predict(batch, FOLLOWING) for batch in windows.split(4)])
        said = torch.cat([predict(batch, answer).argmax(2) for batch in asked.split(4)])
        recall = (said == asked[:, -answer:]).all(1).float().mean()
        return {"kl": (dense.exp() * (dense - ours)).sum(2).mean().item(), "recall": recall.item()}

    return sweep(model, score)


def measure_vision(name: str, paths: list[Path], side: int) -> list[Row]:
    model: Any = transformers.AutoModel.from_pretrained(name, dtype=torch.float16).to(DEVICE)
    images = [Image.open(path).convert("RGB").resize((side, side)).tobytes() for path in paths]
    pixels = torch.frombuffer(bytearray().join(images), dtype=torch.uint8).view(-1, side, side, 3) / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    pixels = pixels.permute(0, 3, 1, 2).to(DEVICE, torch.float16)
    dense, grid = model(pixels)[0].float(), (side // model.config.patch_size,) * 2
    tiles = {"grid": grid, "grid_start": dense.shape[1] - grid[0] * grid[1]}
    check_heads("Images in rows", model, pixels, fill=False)
    check_heads("Images in tiles", model, pixels, fill=False, **tiles)
    check_heads("Images in tiles, with the fill", model, pixels, **tiles)
    return sweep(model, lambda: {"features": ((model(pixels)[0] - dense).norm() / dense.norm()).item()})


def plot(rows: list[Row], path: Path) -> None:
    figure, panels = plt.subplots(1, len(PANELS), figsize=(12, 3.6), layout="constrained")
    for panel, (field, title) in zip(panels, PANELS.items(), strict=True):
        for line in SETTINGS:
            points = [row for row in rows if field in row and row["line"] in (line, "dense")]
            panel.plot(
                [100 * row["kept"] for row in points], [row[field] for row in points], "o-", label=line
            )
        panel.set(title=title, xlabel="Visible blocks kept, %", xlim=(0, 102))
        panel.set_ylim(0, 1.05 if field == "recall" else None)
        panel.grid(alpha=0.3)
    panels[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--language", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--vision", default="facebook/dinov2-small")
    parser.add_argument("--images", type=Path, nargs="+", required=True)
    parser.add_argument("--side", type=int, default=1344, help="of an image, in pixels")
    parser.add_argument("--out", type=Path, default=Path("quality"))
    given = parser.parse_args()
    with torch.no_grad():
        rows = measure_language(given.language, given.text.read_text(encoding="utf-8"), given.prompts)
        rows += measure_vision(given.vision, given.images, given.side)
    given.out.with_suffix(".json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    plot(rows, given.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
