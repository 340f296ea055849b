"""What the model commands share: devices, types, progress and output."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import torch
import torch.distributed as dist
import transformers

from thinmat._backend import _native
from thinmat._backend.runtime import FLOAT_DTYPES
from thinmat._bench import output
from thinmat._checkpoint import files
from thinmat._cli.flags import choose_device
from thinmat._integrations.source import Source
from thinmat._weights.formats import DTYPES, name_of

MODEL_FILES: tuple[str, ...] = ("config.json", "*_config.json", "model_index.json", "*.safetensors*")
MODEL_FILES += files.TOKENIZER_FILES + files.TOKENIZER_EXTRAS


def start(options: argparse.Namespace) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()  # type: ignore[attr-defined]
    if options.threads is not None:
        torch.set_num_threads(options.threads)
    if options.json not in (None, "-"):
        target = Path(options.json)
        given = [
            vars(options).get(flag)
            for flag in ("model", "baseline", "teacher", "calibration", "eval", "text")
        ]
        is_input = target.exists() and any(
            target.samefile(each) for each in given if each and Path(each).exists()
        )
        if is_input or files.is_among(target, MODEL_FILES):
            raise ValueError(f"--json names '{target}', which is an input or part of a model")
    output.write(options.json, None)


@contextlib.contextmanager
def processes(options: argparse.Namespace) -> Iterator[tuple[torch.device, int, int]]:
    """This process's device and rank, and the number of processes, which is more than one under torchrun."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield choose_device(options.device), 0, 1
        return
    has_gpu = options.device in (None, "cuda") and torch.cuda.is_available()
    device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else options.device)
    dist.init_process_group("nccl" if has_gpu else "gloo")
    try:
        yield device, dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def check_vocabularies(one: Source, other: Source) -> None:
    """Two models' predictions can be compared only if their ids stand for the same tokens."""
    tokens = [each.tokenizer.get_vocab() for each in (one, other) if each.tokenizer is not None]
    if one.vocabulary != other.vocabulary or tokens[:1] != tokens[-1:]:
        raise ValueError(f"'{one.name}' and '{other.name}' have different vocabularies")


def float_dtype(name: str | None, source: Source) -> torch.dtype:
    """The type of everything but quantised weights."""
    return DTYPES[name] if name and DTYPES[name] in FLOAT_DTYPES else source.dtype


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
