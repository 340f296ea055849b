"""What the files of a model's folder are, by their names."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

CONFIG, PIPELINE_INDEX = "config.json", "model_index.json"
# What transformers and diffusers call their safetensors files.
STEMS = ("model", "diffusion_pytorch_model")
WEIGHTS = tuple(
    stem + end for stem in STEMS for end in (".safetensors", ".safetensors.index.json", "-*-of-*.safetensors")
)
PICKLED_WEIGHTS = tuple(
    stem + end for stem in ("pytorch_model", STEMS[1]) for end in (".bin", ".bin.index.json", "-*-of-*.bin")
)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
TOKENIZER_EXTRAS = ("merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.*")

# The same weights in other formats and types, and an optimiser's state: all stale after a change.
OTHER_WEIGHTS = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*", "optimizer.*"),
    *(f"{stem}.{end}" for stem in STEMS for end in ("*.safetensors", "safetensors.index.*.json")),
    *(f"{STEMS[1]}*.bin*", "*.onnx*", "*.gguf", "*.ckpt", "*.tflite", "*.msgpack", "*.nemo"),
)
EXPORT_FOLDERS = ("onnx", "openvino", "coreml", "original", "metal", "checkpoint-*")


def is_among(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)


def is_read_by_loaders(path: Path) -> bool:
    """As a licence, a model card or someone's notes are not."""
    suffixes = (".json", ".jinja", ".model", ".tiktoken", ".spm", ".safetensors", ".bin")
    return path.suffix in suffixes or is_among(path, TOKENIZER_FILES + TOKENIZER_EXTRAS)


def holds_model(folder: Path) -> bool:
    has_weights = any(is_among(each, WEIGHTS + PICKLED_WEIGHTS) for each in folder.iterdir())
    return (has_weights and (folder / CONFIG).is_file()) or (folder / PIPELINE_INDEX).is_file()


def files_under(folder: Path) -> list[Path]:
    """Relative to the folder."""
    return sorted(each.relative_to(folder) for each in folder.rglob("*") if each.is_file())


def other_files(root: Path, folder: Path) -> list[Path]:
    """What goes along with the model in `folder`, relative to `root`: that folder, or its pipeline's."""
    found = []
    for place, folders, names in os.walk(root, followlinks=True):
        here = Path(place)
        folders[:] = [name for name in folders if _goes_along(here / name, root, folder)]
        files = [here / name for name in names if (here / name).is_file()]
        stale: tuple[str, ...] = ()
        if here == folder:
            stale = (CONFIG, *WEIGHTS, *OTHER_WEIGHTS)
        elif here == root:  # a pipeline's own folder may hold all its weights again, in one file
            stale = ("*.safetensors", *OTHER_WEIGHTS)
        found += [each.relative_to(root) for each in files if not is_among(each, stale)]
    return sorted(found)


def _goes_along(inner: Path, root: Path, folder: Path) -> bool:
    """Not .git, an export of the old weights, or another model that was saved inside this one."""
    if is_among(inner, (".*", "__pycache__", *EXPORT_FOLDERS)) or inner.parent.resolve().is_relative_to(
        inner.resolve()
    ):
        return False
    config = (inner / CONFIG).read_bytes() if (inner / CONFIG).is_file() else b""
    return root != folder or not (b'"architectures"' in config or b'"_class_name"' in config)
