"""What the model commands share: devices, types, progress and output."""

import argparse
import json
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import torch
import transformers
from torch import nn

from thinmat._backend import _native
from thinmat._backend.runtime import FLOAT_DTYPES, context_of
from thinmat._bench import output
from thinmat._cli.flags import DTYPES, name_of
from thinmat._integrations.transformers.source import MODEL_FILES, Source

# Of a GPU's free memory, what weights may take. The rest is for activations and logits.
WEIGHTS_SHARE = 0.85


def start(options: argparse.Namespace) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()  # type: ignore[attr-defined]
    if options.threads is not None:
        torch.set_num_threads(options.threads)
    if options.json not in (None, "-"):
        target = Path(options.json)
        given = [vars(options).get(flag) for flag in ("model", "baseline", "calibration", "eval", "text")]
        is_input = target.exists() and any(
            target.samefile(each) for each in given if each and Path(each).exists()
        )
        if is_input or target.name in MODEL_FILES or target.suffix == ".safetensors":
            raise ValueError(f"--json names '{target}', which is an input or part of a model")
    output.write(options.json, None)


def describe(device: torch.device) -> str:
    threads = f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    return _native.describe(context_of(device)) + threads


def working_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """Most CPUs are slow at dense 16-bit products, and a GPU has no 2:4 kernel for fp32."""
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if stored == torch.float32 else stored


def float_dtype(name: str | None, source: Source) -> torch.dtype:
    """The type of everything but 8-bit weights."""
    return DTYPES[name] if name and DTYPES[name] in FLOAT_DTYPES else source.dtype


def fit_on(device: torch.device, models: Sequence[nn.Module]) -> bool:
    if device.type == "cpu":
        return True
    torch.cuda.empty_cache()
    needed = sum(
        weight.nbytes for model in models for weight in model.parameters() if weight.device != device
    )
    return needed <= WEIGHTS_SHARE * torch.cuda.mem_get_info(device)[0]


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Progress:
    """One line that changes on a terminal, and a line now and then in a log."""

    SECONDS_BETWEEN_LINES = 20

    def __init__(self, what: str, total: int) -> None:
        self.what, self.total, self.done, self._timed = what, total, 0, 0
        self._start = self._shown = time.monotonic()

    def step(self, *, was_free: bool = False) -> None:
        now, is_terminal = time.monotonic(), sys.stderr.isatty()
        self.done += 1
        self._start, self._timed = (now, 0) if was_free else (self._start, self._timed + 1)
        line = f"{self.what} {self.done} of {self.total}"
        if self._timed and self.done < self.total:
            left = (now - self._start) / self._timed * (self.total - self.done)
            line += f", {left / 60:.0f} min left" if left >= 90 else f", {left:.0f} s left"
        if is_terminal:
            print(f"\r{line}\033[K", end="\n" if self.done == self.total else "", file=sys.stderr, flush=True)
        elif now - self._shown >= self.SECONDS_BETWEEN_LINES:
            self._shown = now
            tell(line)


def table(rows: Sequence[Sequence[object]], text_columns: Sequence[int] = (0,)) -> str:
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[at]) if at in text_columns else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    if isinstance(value, torch.dtype):
        return name_of(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def publish(options: argparse.Namespace, text: str, results: dict[str, Any]) -> None:
    print(text, file=sys.stderr if options.json == "-" else sys.stdout)
    content = {"thinmat": _native.version, "model": options.model, **results}
    output.write(options.json, json.dumps(_as_json(content), indent=1) + "\n")
