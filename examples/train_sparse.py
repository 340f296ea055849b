"""Trains one small language model twice from one seed, dense and then with 2:4 weights.

    python examples/train_sparse.py [--text FILE] [--width N] [--steps N]

The model predicts bytes. With no --text it reads the source of Python's standard library.
"""

import argparse
import statistics
import sysconfig
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import thinmat

HEAD_SIZE = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            self.qkv(self.attention_norm(x)).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2).chunk(3, dim=1)
        )
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        y: torch.Tensor = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return y


class Model(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(Block(width), Block(width), nn.RMSNorm(width))
        self.head = nn.Linear(width, 256)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte from those before it."""
        with torch.autocast("cuda", dtype=torch.bfloat16, enabled=windows.is_cuda):
            logits = self.head(self.blocks(self.bytes(windows[:, :-1]) + self.positions.weight))
            return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def train(windows: torch.Tensor, options: argparse.Namespace, sparse: bool) -> None:
    torch.manual_seed(0)
    windows = windows[torch.randperm(len(windows))]
    held_out, seen = windows[: options.batch], windows[options.batch :]
    with windows.device:
        model = Model(options.width, options.context)
    if sparse:
        thinmat.train_sparse(model.blocks, decay=options.decay)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5 / options.width, total_steps=options.steps)

    seconds = []
    for _ in range(options.steps):
        batch = seen[torch.randint(len(seen), (options.batch,))]
        start = time.perf_counter()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        last_loss = loss.item()  # waits for the GPU
        seconds.append(time.perf_counter() - start)
        schedule.step()

    if sparse:
        thinmat.freeze(model, torch.bfloat16 if windows.is_cuda else None)
    with torch.no_grad():
        print(
            f"{'sparse' if sparse else 'dense':6}  training loss {last_loss:.3f}  "
            f"held-out loss {model(held_out):.3f}  step {statistics.median(seconds) * 1e3:.1f} ms"
        )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description="Trains a small language model, dense and with 2:4 weights.")
    parser.add_argument("--text", type=Path, help="a file to learn from")
    parser.add_argument("--width", type=int, default=2048 if on_gpu else 128, help="a multiple of 64")
    parser.add_argument("--context", type=int, default=128 if on_gpu else 64, help="bytes in a window")
    parser.add_argument("--batch", type=int, default=128 if on_gpu else 16, help="windows in a step")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--decay", type=float, default=2e-4, help="on pruned weights")
    options = parser.parse_args()
    if min(options.width, options.context, options.batch, options.steps) < 1 or options.width % HEAD_SIZE:
        parser.error(f"sizes must be positive, and --width a multiple of {HEAD_SIZE}")

    files = [options.text] if options.text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    try:
        text = bytearray(b"".join(file.read_bytes() for file in files))
    except OSError as error:
        parser.error(str(error))
    length = options.context + 1
    if len(text) < 2 * options.batch * length:
        parser.error(f"the text has {len(text)} bytes, and two batches need {2 * options.batch * length}")
    windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, length, length).long()
    print(f"{len(text) / 1e6:.1f} MB of text, on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}")
    for sparse in (False, True):
        train(windows.cuda() if on_gpu else windows, options, sparse)


if __name__ == "__main__":
    main()
