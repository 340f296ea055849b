"""Calibration and held-out text, from a file or a data set to windows of tokens."""

import gzip
import importlib
import io
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

DATA_SET_PREFIX = "hf:"
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}

# Tokenising is slow, so only the start of a large text is read: this much, or more if the tokens need it.
LEAST_CHARACTERS = 2**22
CHARACTERS_PER_TOKEN = 16
BATCH_TOKENS = {"cuda": 8192, "cpu": 1024}


class Reader(Protocol):
    """The model that will read the text."""

    name: str
    context: int | None
    vocabulary: int

    @property
    def tokenizer(self) -> Any: ...


class Sizes(NamedTuple):
    window: int
    samples: int  # windows for calibration
    held_out: int  # windows for scoring


def choose_sizes(
    source: Reader, device: torch.device, window: int | None, samples: int | None, eval_tokens: int | None
) -> Sizes:
    """The window is never the model's whole context, which can be far longer than any text."""
    usual_window, usual_samples, usual_tokens = (
        (512, 32, 8192) if device.type == "cpu" else (2048, 128, 65536)
    )
    context = source.context if source.context and source.context > 1 else None
    if window and context and window > context:
        raise ValueError(f"--window is {window}, and this model's context is {context} tokens")
    window = window or min(usual_window, context or usual_window)
    if eval_tokens and eval_tokens < window:
        raise ValueError(f"--eval-tokens is {eval_tokens}, which is less than one window of {window}")
    return Sizes(window, samples or usual_samples, max((eval_tokens or usual_tokens) // window, 1))


def _text_of(row: Any, field: str, where: str) -> str:
    text = row.get(field, row) if isinstance(row, dict) else row
    if isinstance(text, str | None):
        return (text or "").replace("\r\n", "\n")
    fields = f"; its fields are {', '.join(row)}, and --field chooses one" if isinstance(row, dict) else ""
    raise ValueError(f"{where} has no text in {field!r}{fields}")


def _joined(rows: Iterable[str], limit: int) -> str:
    kept = []
    for row in rows:
        kept.append(row)
        if (limit := limit - len(row) - 2) <= 0:
            break
    return "\n\n".join(kept)


def _json_rows(lines: Iterable[str], field: str, name: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                row = json.loads(line)
            except ValueError as error:
                raise ValueError(f"{name}, line {number}: expected one JSON object a line: {error}") from None
            yield _text_of(row, field, f"{name}, line {number}")


def _starts_with_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except ValueError:
        return False


def _read_file(name: str, field: str, limit: int) -> str:
    path = Path(name)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))  # type: ignore[attr-defined]
            start = file.read(limit)
            if "\0" in start:
                raise ValueError(f"'{name}' is not text: it holds zero bytes")
            if not (
                Path(name.removesuffix(".gz")).suffix.lower() in JSON_SUFFIXES or _starts_with_object(start)
            ):
                return start
            lines = itertools.chain((start + file.readline()).removesuffix("\n").split("\n"), file)
            return _joined(_json_rows(lines, field, name), limit)
    except UnicodeError:
        raise ValueError(f"'{name}' is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except (EOFError, OSError, zlib.error) as error:
        hint = (
            f" (a data set is written {DATA_SET_PREFIX}NAME)" if isinstance(error, FileNotFoundError) else ""
        )
        raise OSError(f"cannot read '{name}': {getattr(error, 'strerror', None) or error}{hint}") from None


def _read_data_set(name: str, field: str, limit: int, usual_split: str) -> str:
    try:
        datasets = importlib.import_module("datasets")
    except ImportError:
        raise RuntimeError(f"{name} needs the datasets package; run: pip install datasets") from None
    path, config, split = [*name.removeprefix(DATA_SET_PREFIX).split(":", 2), "", ""][:3]
    try:
        rows = datasets.load_dataset(path, config or None, split=split or usual_split, streaming=True)
        return _joined((_text_of(row, field, "a row") for row in rows), limit)
    except Exception as error:  # of many kinds, from the network to the schema
        raise ValueError(f"cannot read {name}: {error}") from error


def read_text(name: str, field: str, limit: int, usual_split: str = "train") -> str:
    """About `limit` characters at most. Rows are joined by a blank line."""
    if name.startswith(DATA_SET_PREFIX):
        return _read_data_set(name, field, limit, usual_split)
    return _read_file(name, field, limit)


def read_windows(
    source: Reader, name: str, field: str, window: int, needed: int, flags: str, usual_split: str = "train"
) -> torch.Tensor:
    """The text, tokenised once and cut into [windows, window]. There are at least `needed`."""
    if source.tokenizer is None:
        raise ValueError(f"'{source.name}' has no tokenizer")
    text = read_text(name, field, max(LEAST_CHARACTERS, CHARACTERS_PER_TOKEN * needed * window), usual_split)
    tokens = torch.tensor(
        source.tokenizer(text.encode(errors="replace").decode()).input_ids, dtype=torch.int64
    )
    if len(tokens) < needed * window:
        characters = needed * window * (len(text) / len(tokens) if len(tokens) > 100 else 4)
        raise ValueError(
            f"'{name}' has {len(tokens):,} tokens, and {needed} windows of {window} need {needed * window:,} "
            f"(about {characters:,.0f} characters); give more text, or lower {flags}"
        )
    if tokens.max() >= source.vocabulary:
        raise ValueError(
            f"the tokenizer of '{source.name}' gives ids past the model's {source.vocabulary} tokens"
        )
    return tokens[: len(tokens) // window * window].view(-1, window)


def spread(windows: torch.Tensor, count: int) -> torch.Tensor:
    """`count` of the windows, evenly spaced, so that calibration sees many subjects."""
    return windows[torch.arange(count) * len(windows) // count]


def calibration_batches(windows: torch.Tensor, device: torch.device) -> list[torch.Tensor]:
    return list(windows.split(max(BATCH_TOKENS[device.type] // windows.shape[1], 1)))
