"""Draws where some heads of a real language model attend, and which blocks auto_attention keeps of them.

python examples/attention_blocks.py --text book.txt --out blocks.png
"""

import argparse
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
import transformers
from matplotlib.colors import LogNorm

import thinmat

BLOCK = 64


def operands_of(model: Any, ids: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """Each layer's q, k and v."""
    layers: list[tuple[torch.Tensor, ...]] = []

    def record(module: Any, *operands: Any, **options: Any) -> Any:
        layers.append(operands[:3])
        return transformers.AttentionInterface()["sdpa"](module, *operands, **options)

    transformers.AttentionInterface.register("record", record)
    model.set_attn_implementation("record")
    model(ids)
    return layers


def draw_head(
    panels: Any, name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, error: float
) -> None:
    future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    weights = (q.float() @ k.float().mT * q.shape[3] ** -0.5).masked_fill(future, -torch.inf).softmax(3)
    exact = weights @ v.float()
    o, stats = thinmat.auto_attention(q, k, v, error, causal=True, block=BLOCK, return_stats=True)
    mass = torch.nn.functional.avg_pool2d(weights, BLOCK)[0, 0] * BLOCK
    panels[0].imshow(mass.cpu(), norm=LogNorm(1e-4, 1, clip=True), cmap="Blues")
    panels[0].set_title(f"{name}: its attention")
    panels[1].imshow(stats.mask[0, 0].cpu(), cmap="Blues")
    true = (o - exact).norm() / exact.norm()
    panels[1].set_title(f"{stats.kept.item():.0%} kept; error {true:.3f}, estimated {stats.error.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument(
        "--layers", type=int, nargs="+", default=[2, 11, 20], help="each shows its first head"
    )
    parser.add_argument("--error", type=float, default=0.05)
    parser.add_argument("--out", type=Path, default=Path("blocks.png"))
    given = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = transformers.AutoModel.from_pretrained(given.model, dtype=torch.bfloat16)
    text = given.text.read_text(encoding="utf-8")[: 8 * given.tokens]
    ids = transformers.AutoTokenizer.from_pretrained(given.model)(
        text, return_tensors="pt", verbose=False
    ).input_ids
    figure, panels = plt.subplots(
        2, len(given.layers), figsize=(4 * len(given.layers), 8), layout="constrained", squeeze=False
    )
    with torch.no_grad():
        layers = operands_of(model.to(device), ids[:, : given.tokens].to(device))
        for column, layer in zip(panels.T, given.layers, strict=True):
            q, k, v = (each[:, :1] for each in layers[layer])
            draw_head(column, f"Layer {layer}", q, k, v, given.error)
    figure.supxlabel("Block of keys")
    figure.supylabel("Block of queries")
    figure.savefig(given.out, dpi=80)


if __name__ == "__main__":
    main()
