"""A folder of pictures, as a model's batches."""

import hashlib
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from thinmat._compress.documents import read_text
from thinmat._compress.text import Reader

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
CAPTION_CHARACTERS = 200


def find_pictures(folder: str) -> list[Path]:
    """At any depth, in an order that is always the same, and mixes the subfolders."""
    found = {
        each: each.relative_to(folder)
        for each in Path(folder).rglob("*")
        if each.suffix.lower() in SUFFIXES and each.is_file()
    }
    shown = [each for each, name in found.items() if not any(part.startswith(".") for part in name.parts)]
    if not shown:
        raise ValueError(f"'{folder}' holds no pictures: no file ends in {', '.join(sorted(SUFFIXES))}")
    return sorted(shown, key=lambda each: hashlib.sha256(bytes(found[each])).digest())


def digest_of(picture: Path) -> bytes:
    return hashlib.sha256(picture.read_bytes()).digest()


def _opened(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as picture:
            return (ImageOps.exif_transpose(picture) or picture).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the picture '{path}': {error}") from None


def _caption_of(picture: Path) -> str:
    """The text file of the same name, or else the name itself."""
    file = picture.with_suffix(".txt")
    text = read_text(str(file), "text", CAPTION_CHARACTERS).strip() if file.is_file() else ""
    return text or picture.stem.replace("_", " ")


def _arguments(source: Reader, picture: Any, caption: str) -> dict[str, Any]:
    model, processor = source.skeleton, source.processor
    if "input_ids" not in inspect.signature(model.forward).parameters:
        return dict(getattr(processor, "image_processor", processor)(images=[picture], return_tensors="pt"))
    if not model.can_generate():
        return dict(processor(images=[picture], text=[caption], truncation=True, return_tensors="pt"))
    if getattr(processor, "chat_template", None):
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": caption}]}
        caption = processor.apply_chat_template([turn], tokenize=False)
    else:
        caption = f"{getattr(processor, 'image_token', '')}{caption}"
    return dict(processor(images=[picture], text=[caption], return_tensors="pt"))


def picture_batches(source: Reader, paths: Sequence[Path], dtype: torch.dtype) -> list[dict[str, Any]]:
    """One for each picture, since models differ in how they pad them."""
    batches = []
    for path in paths:
        picture, caption = _opened(path), _caption_of(path)
        try:
            batch = _arguments(source, picture, caption)
        except Exception as error:  # processors raise errors of many kinds
            raise ValueError(f"cannot prepare '{path}' for '{source.name}': {error}") from error
        floats = {
            key: each for key, each in batch.items() if torch.is_tensor(each) and each.is_floating_point()
        }
        batches.append(batch | {key: each.to(dtype) for key, each in floats.items()})
    return batches
