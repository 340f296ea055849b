"""What a command was given as data, as batches for its kind of model. Held-out data is never trained on."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from thinmat._compress.batches import Batch, batches_for
from thinmat._compress.documents import read_text
from thinmat._compress.pictures import digest_of, find_pictures, picture_batches
from thinmat._compress.text import (
    LEAST_CHARACTERS,
    Reader,
    Sizes,
    calibration_batches,
    of_many_lengths,
    read_windows,
    spread,
)

MASKED_SHARE = 0.15
OVERLAP = 64  # tokens in a row, which two texts do not share by chance
HELD_OUT_PICTURES = 64  # at most, and a quarter of the folder at most


class Data(NamedTuple):
    batches: list[Batch]
    held_out: list[Batch]


def what_it_takes(source: Reader) -> str:
    names = {"text": "a file of text", "pictures": "a folder of pictures"}
    return " or ".join(name for kind, name in names.items() if kind in source.reads)


def _is_pictures(source: Reader, name: str) -> bool:
    """It raises if the model cannot take that kind of data."""
    kind = "pictures" if Path(name).is_dir() else "text"
    if kind not in source.reads:
        hint = what_it_takes(source)
        given = "a folder" if kind == "pictures" else "not a folder"
        raise ValueError(
            f"'{name}' is {given}, and '{source.name}' takes {hint}"
            if hint
            else f"'{source.name}' reads neither text nor pictures, so give it data from Python: "
            "thinmat.prune_model(model, calibration=batches), and thinmat.compare(model, baseline, batches)"
        )
    return kind == "pictures"


def _masked(source: Reader, ids: torch.Tensor, generator: torch.Generator) -> dict[str, Any]:
    is_special = torch.isin(ids, torch.tensor(source.tokenizer.all_special_ids))
    chances = torch.rand(ids.shape, generator=generator).masked_fill(is_special, 2)
    chosen = chances.topk(max(round(MASKED_SHARE * ids.shape[1]), 1), largest=False).indices
    is_masked = torch.zeros_like(is_special).scatter(1, chosen, True)
    masked = ids.masked_fill(is_masked, source.tokenizer.mask_token_id)
    return {"input_ids": masked, "labels": ids.masked_fill(~is_masked, -100)}


def text_batches(
    source: Reader, windows: torch.Tensor, device: torch.device, *, is_scored: bool
) -> list[Batch]:
    """A masked language model is scored on hidden tokens, and a decoder copies its encoder's text."""
    import transformers

    model, batches = source.skeleton, calibration_batches(windows, device)
    if model.config.is_encoder_decoder:
        return batches_for(model, batches)
    masked_kind: Any = transformers.MODEL_FOR_MASKED_LM_MAPPING.get(type(model.config), None)
    if is_scored and type(model) is masked_kind and source.tokenizer.mask_token_id is not None:
        generator = torch.Generator().manual_seed(0)
        return [_masked(source, ids, generator) for ids in batches]
    return list(batches)


def _is_same_text(source: Reader, first: str, second: str, field: str) -> bool:
    """By what they hold, so that another path, a link or a copy is no other text."""
    if first == second:
        return True
    texts = (
        read_text(name, field, LEAST_CHARACTERS, split, source.tokenizer)
        for name, split in ((first, "train"), (second, "test"))
    )
    return next(texts) == next(texts)


def _apart_from(windows: torch.Tensor, scored: torch.Tensor) -> torch.Tensor:
    """One text may hold a part of the other. A window that overlaps it has a run of it at one end."""
    edge = 2 if windows.shape[1] > 8 else 0  # special tokens
    length, stream = min(OVERLAP, windows.shape[1] - 2 * edge), scored.flatten().numpy()
    runs = {stream[at : at + length].tobytes() for at in range(len(stream) - length + 1)}
    bodies = windows[:, edge : windows.shape[1] - edge].numpy()
    return windows[[not {each[:length].tobytes(), each[-length:].tobytes()} & runs for each in bodies]]


def read_data(
    source: Reader,
    name: str | None,
    field: str,
    sizes: Sizes,
    device: torch.device,
    held_out_name: str | None = None,
    dtype: torch.dtype = torch.float32,
    share: slice = slice(None),
) -> Data:
    """Without `held_out_name`, the end of `name` is held out. A size of 0 asks for none of that part.

    `dtype` is that of pictures, and `share` this process's part of the samples.
    """
    if not sizes.held_out:
        held_out_name = None
    sees, sees_held_out = (each is not None and _is_pictures(source, each) for each in (name, held_out_name))
    if (
        name
        and held_out_name
        and not sees
        and not sees_held_out
        and _is_same_text(source, name, held_out_name, field)
    ):
        held_out_name = None
    if (
        name
        and held_out_name
        and sees
        and Path(held_out_name).exists()
        and Path(name).samefile(held_out_name)
    ):
        held_out_name = None
    pictures: list[Path] = []
    windows = torch.empty(0, sizes.window, dtype=torch.int64)
    if held_out_name and sees_held_out:
        pictures = find_pictures(held_out_name)[:HELD_OUT_PICTURES]
    elif held_out_name:
        windows = read_windows(
            source, held_out_name, field, sizes.window, sizes.held_out, "--eval-tokens", "test", 0
        )
        windows = windows[: sizes.held_out]

    batches: list[Batch] = []
    reserved = 0 if held_out_name else sizes.held_out
    if name and sees:
        found = find_pictures(name)
        pictures = found[-min(HELD_OUT_PICTURES, max(len(found) // 4, 1)) :] if reserved else pictures
        taken = set(map(digest_of, pictures))
        chosen = list(
            itertools.islice((each for each in found if digest_of(each) not in taken), sizes.samples)
        )
        if sizes.samples and not chosen[share]:
            raise ValueError(f"'{name}' has too few pictures beside the {len(pictures)} that are held out")
        batches += picture_batches(source, chosen[share], dtype)
    elif name and sizes.samples + reserved:
        flags = "--samples, --window or --eval-tokens" if reserved else "--samples or --window"
        rest = read_windows(source, name, field, sizes.window, sizes.samples + reserved, flags)
        if reserved:
            rest, windows = rest[:-reserved], rest[-reserved:]
        else:
            rest = _apart_from(rest, windows)
        if len(rest) < sizes.samples:
            raise ValueError(f"'{name}' and '{held_out_name}' overlap, and too little of the first is left")
        if sizes.samples:
            rest = spread(rest, sizes.samples)
            is_encoder = not source.is_causal and not source.skeleton.config.is_encoder_decoder
            for each in of_many_lengths(source, rest, share) if is_encoder else [rest[share]]:
                batches += text_batches(source, each, device, is_scored=False)
    if pictures:
        return Data(batches, list(picture_batches(source, pictures, dtype)))
    return Data(batches, text_batches(source, windows, device, is_scored=True) if len(windows) else [])
