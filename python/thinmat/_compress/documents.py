"""Text from a file or a data set: plain, or rows of JSON that hold text or conversations."""

import contextlib
import gzip
import importlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

DATA_SET_PREFIX = "hf:"
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
# Given every code page, charset-normalizer takes Spanish for Polish, and even UTF-8 for Russian.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
LEAST_BYTES = 2**16  # enough to tell the encoding
# As the ShareGPT layout names them.
ROLES = {"human": "user", "gpt": "assistant"}

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


def _conversation(turns: list[Any], tokenizer: Any, where: str) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError(f"{where} is a conversation, and this model has no chat template")
    try:
        messages = [
            {"role": ROLES.get(each["from"], each["from"]), "content": each["value"]}
            if "from" in each
            else each
            for each in turns
        ]
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # a template may raise anything
        raise ValueError(f"{where} does not fit the model's chat template: {error}") from error


def _text_of(row: Any, field: str, tokenizer: Any, where: str) -> str:
    text = row
    if isinstance(row, dict):
        names = (field, "messages", "conversations") if field == "text" else (field,)
        text = next((row[name] for name in names if name in row), row)
    if isinstance(text, list) and all(isinstance(each, dict) for each in text):
        text = text and _conversation(text, tokenizer, where)
    elif not isinstance(text, str | None):
        fields = (
            f"; its fields are {', '.join(row)}, and --field chooses one" if isinstance(row, dict) else ""
        )
        raise ValueError(f"{where} has no text in {field!r}{fields}")
    return (text or "").replace("\r\n", "\n")


def _joined(rows: Iterable[str], limit: int) -> str:
    kept = []
    for row in filter(str.strip, rows):
        kept.append(row)
        if (limit := limit - len(row) - 2) <= 0:
            break
    return "\n\n".join(kept)


def _json_rows(text: str, is_whole: bool, name: str) -> Iterator[tuple[Any, str]]:
    """Each row of JSON Lines or of one array, with its place. The text may stop in the middle of a row."""
    opening = re.match(r'\s*\[(?!\s*\{\s*"(role|from)")', text)  # a bare conversation is one row
    at, line, counted, decoder = opening.end() if opening else 0, 1, 0, json.JSONDecoder()
    while (at := _BETWEEN_ROWS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if opening and text[at] == "]":
            at += 1
            continue
        line, counted = line + text.count("\n", counted, at), at
        try:
            row, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            if not is_whole and "\n" not in text[error.pos :]:
                return
            raise ValueError(f"{name}, line {line}: expected one JSON object a row: {error.msg}") from None
        except RecursionError:
            raise ValueError(f"{name}, line {line}: the JSON is nested too deeply") from None
        yield row, f"{name}, line {line}"


def _is_json(name: str, text: str) -> bool:
    if Path(name.removesuffix(".gz")).suffix.lower() in JSON_SUFFIXES:
        return True
    with contextlib.suppress(ValueError):
        return isinstance(next(_json_rows(text, False, name), [None])[0], dict)
    return False


def _start_of(name: str, size: int) -> tuple[str, bool]:
    """About `size` bytes as text, and whether that is all of the file."""
    import charset_normalizer

    with gzip.open(name) if name.endswith(".gz") else Path(name).open("rb") as file:
        data = bytearray(file.read(size - size % 4))
        # It stops after a space or a line, so never inside a character.
        while more := file.read(4):
            data += more
            if more.rstrip(b"\0").endswith((b" ", b"\n")):
                break
    fits = charset_normalizer.from_bytes(
        bytes(data), cp_isolation=ENCODINGS, threshold=0.5, preemptive_behaviour=False
    )
    # Its ranking goes by language, which can put Windows-1252 above UTF-8 for English with a few symbols.
    found = next((each for each in fits if "utf_8" in each.could_be_from_charset), fits.best())
    if found is None or "\0" in (text := str(found)):
        raise ValueError(f"'{name}' is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), not more


def _read_file(name: str, field: str, limit: int, tokenizer: Any) -> str:
    size = max(limit, LEAST_BYTES)
    while True:
        try:
            text, is_whole = _start_of(name, size)
        except (EOFError, OSError, zlib.error) as error:
            is_absent = isinstance(error, FileNotFoundError)
            hint = f" (a data set is written {DATA_SET_PREFIX}NAME)" if is_absent else ""
            raise OSError(
                f"cannot read '{name}': {getattr(error, 'strerror', None) or error}{hint}"
            ) from None
        if not _is_json(name, text):
            text = text[:limit] if text.strip() or not is_whole else ""
        else:
            rows = _json_rows(text, is_whole, name)
            text = _joined((_text_of(row, field, tokenizer, where) for row, where in rows), limit)
            if is_whole and not text:
                raise ValueError(f"no row of '{name}' has text in {field!r}; --field chooses another field")
        if is_whole or len(text) + 2 >= limit:
            return text
        size *= 4


def _read_data_set(name: str, field: str, limit: int, usual_split: str, tokenizer: Any) -> str:
    try:
        datasets = importlib.import_module("datasets")
    except ImportError:
        raise RuntimeError(f"{name} needs the datasets package; run: pip install datasets") from None
    path, config, split = [*name.removeprefix(DATA_SET_PREFIX).split(":", 2), "", ""][:3]
    try:
        rows = datasets.load_dataset(path, config or None, split=split or usual_split, streaming=True)
        return _joined((_text_of(row, field, tokenizer, "a row") for row in rows), limit)
    except Exception as error:  # of many kinds, from the network to the schema
        raise ValueError(f"cannot read {name}: {error}") from error


def read_text(name: str, field: str, limit: int, usual_split: str = "train", tokenizer: Any = None) -> str:
    """About `limit` characters, or all there are. Rows that have text are joined by a blank line."""
    if name.startswith(DATA_SET_PREFIX):
        return _read_data_set(name, field, limit, usual_split, tokenizer)
    return _read_file(name, field, limit, tokenizer)
