"""A model that a command was given. Nothing that its files name is ever run or unpickled."""

import contextlib
import functools
import importlib.util
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from thinmat._backend.devices import working_dtype
from thinmat._backend.runtime import FLOAT_DTYPES, INT4
from thinmat._checkpoint import files, foreign, packed
from thinmat._checkpoint.rewrite import Rewrite, Route, weights_of
from thinmat._checkpoint.shards import Shards, files_in, read_json, write_json, write_shards
from thinmat._compress.examples import is_unused
from thinmat._compress.sampling import context_of, writes_text
from thinmat._integrations.architecture import Architecture
from thinmat._integrations.hub import explained, find_config
from thinmat._integrations.transformers.architecture import TransformersArchitecture
from thinmat._models.swap import swapping
from thinmat._nn.packed import PackedLayer, frozen
from thinmat._nn.sparse import SparseLinear
from thinmat._weights.packed import PackedWeight, pack


def _architecture_of(settings: Mapping[str, Any]) -> Architecture:
    if "_class_name" not in settings:
        return TransformersArchitecture(settings)
    if importlib.util.find_spec("diffusers") is None:
        raise RuntimeError("it needs diffusers; run: pip install diffusers")
    from thinmat._integrations.diffusers.architecture import DiffusersArchitecture

    return DiffusersArchitecture(settings)


class Source:
    """Making one finds the files and checks their headers. `kind` is dense, thinmat or compressed-tensors.

    `root` is the folder that was named. It differs from `folder` for a pipeline.
    """

    def __init__(self, name: str, *, config_only: bool = False) -> None:
        self.root, self._config_file = find_config(name, config_only)
        self.name, self.folder, self._settings = name, self._config_file.parent, read_json(self._config_file)
        self._settings.pop("transformers_weights", None)  # it can name any other file
        holders = [self._settings, *(each for each in self._settings.values() if isinstance(each, dict))]
        packings = [each.pop(key, None) for each in holders for key in foreign.CONFIG_KEYS]
        self._packing: Any = None if config_only else next(filter(None, packings), None)
        with explained(f"read '{name}'"):
            self.kind = self._kind_of(self._packing)
            self._architecture = _architecture_of(self._settings)
        self.files = [] if config_only else files_in(self.folder, self._architecture.stem)
        self._shards = Shards(self.files)
        if not config_only and (self.folder / "adapter_config.json").exists():
            raise ValueError(f"'{name}' holds an adapter; merge it into its model first")
        self.dtype = self._usual_dtype()
        self.reads, self.vocabulary = self._architecture.reads, self._architecture.vocabulary

    @staticmethod
    def _kind_of(packing: Any) -> str:
        if not packing:
            return "dense"
        method = packing.get("quant_method", foreign.METHODS[0])
        if method == packed.METHOD:
            packed.description(**packing)
            return packed.METHOD
        if method not in foreign.METHODS:
            raise ValueError(f"it is quantised by {method}; start from the 16-bit model")
        foreign.check_settings(packing)
        return foreign.METHODS[0]

    def _usual_dtype(self) -> torch.dtype:
        """The type of most of the weights, which a config does not always say truly."""
        counts: Counter[torch.dtype] = Counter()
        for key, tensor in self._shards.items():
            if tensor.dtype in FLOAT_DTYPES and not key.endswith(("_scale", ".scale_packed")):
                counts[tensor.dtype] += tensor.numel()
        declared = getattr(torch, str(self._settings.get("dtype") or self._settings.get("torch_dtype")), None)
        return (
            counts.most_common(1)[0][0] if counts else declared if declared in FLOAT_DTYPES else torch.float32
        )

    def working_dtype(self, device: torch.device) -> torch.dtype:
        """A model whose class keeps some layers in fp32 would overflow fp16."""
        overflows = getattr(self._architecture.kind, "_keep_in_fp32_modules", None)
        return working_dtype(torch.bfloat16 if overflows else self.dtype, device)

    @property
    def file_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    @functools.cached_property
    def other_files(self) -> list[Path]:
        return files.other_files(self.root, self.folder)

    @functools.cached_property
    def skeleton(self) -> Any:
        """The model with no weights, which tells what kind it is."""
        return self.random_model(torch.float32, torch.device("meta"))

    @property
    def is_causal(self) -> bool:
        return "text" in self.reads and writes_text(self.skeleton)

    @property
    def context(self) -> int | None:
        stated = self._architecture.context
        return context_of(self.skeleton, stated) if isinstance(stated, int) and stated > 1 else None

    @functools.cached_property
    def tokenizer(self) -> Any:
        """None if it has none."""
        if not isinstance(self._architecture, TransformersArchitecture) or not any(
            (self.folder / name).is_file() for name in files.TOKENIZER_FILES
        ):
            return None
        with explained(f"load the tokenizer of '{self.name}'"):
            return transformers.AutoTokenizer.from_pretrained(
                self.folder, config=self._architecture.config(), trust_remote_code=False
            )

    @functools.cached_property
    def processor(self) -> Any:
        """What turns pictures into the model's arguments."""
        with explained(f"load the image processor of '{self.name}'"):
            return transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    def random_model(self, dtype: torch.dtype, device: torch.device) -> Any:
        with explained(f"build '{self.name}'"), device:
            return self._architecture.build(dtype).eval().requires_grad_(False)

    def _routes(self, model: Any, stored: Mapping[str, torch.Tensor]) -> dict[str, Route]:
        return self._architecture.routes(model, stored, weights_of(model))

    def load(self, dtype: torch.dtype | None) -> Any:
        """On the CPU. Only layers that the files hold packed, or quantised, come back packed.

        With no `dtype`, each weight has its stored type, so the model can be saved, but perhaps not run.
        """
        usual, is_foreign = dtype or self.dtype, self.kind in foreign.METHODS
        state, roundings = foreign.read_dense(self._shards, usual) if is_foreign else ({}, {})
        stored: Mapping[str, torch.Tensor] = state or self._shards
        with explained(f"load '{self.name}'"):
            model, loading = self._architecture.load(
                dict(state) or self.folder, stored, None if is_foreign else self._packing, usual
            )
            if is_foreign and (self.folder / "generation_config.json").is_file():
                model.generation_config = transformers.GenerationConfig.from_pretrained(self.folder)
        model.eval().requires_grad_(False)
        if mismatched := sorted(loading["mismatched_keys"]):
            name, found, expected = mismatched[0]
            raise self._shards.fault(name, f"it is {list(found)}; expected {list(expected)}")
        if (missing := sorted(loading["missing_keys"])) and not is_unused(model, missing):
            raise ValueError(f"'{self.name}' lacks {len(missing)} of its tensors, such as {missing[0]}")
        if roundings or dtype is None:
            routes = self._routes(model, stored)
            for key, (name, *_) in (
                (key, each.names) for key, each in routes.items() if not each.is_converted
            ):
                if key in roundings:
                    _pack_rounded(model, name, *roundings[key], dtype or stored[key].dtype)
                elif dtype is None and stored[key].dtype in set(FLOAT_DTYPES) - {usual}:
                    _restore_type(model, name, key, stored)
        return model

    def save(self, model: Any, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Writes a copy of these files, with the changes that the model has had since `load`.

        Changed tensors go back to their stored types. A 16- or 32-bit `dtype` replaces the model's usual one.
        """
        asked = dtype if dtype in FLOAT_DTYPES else self.dtype
        assert asked is not None
        for name in self.other_files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / name, folder / name)
        folder /= self.folder.relative_to(self.root)
        folder.mkdir(exist_ok=True)

        is_foreign = self.kind in foreign.METHODS
        stored = foreign.read_dense(self._shards, asked)[0] if is_foreign else self._shards
        revert = functools.partial(self._architecture.revert, model)
        tensors = Rewrite(model, stored, self._routes(model, stored), revert, self.dtype, asked)
        write_shards(tensors, folder, self._architecture.stem)

        settings = _with_dtype(self._settings, asked) if dtype in FLOAT_DTYPES else dict(self._settings)
        if tensors.layers or tensors.experts:
            settings["quantization_config"] = packed.description(tensors.layers, tensors.experts)
        if settings == read_json(self._config_file):
            shutil.copyfile(self._config_file, folder / files.CONFIG)
        else:
            write_json(folder / files.CONFIG, settings)


def _with_dtype(settings: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    name = str(dtype).removeprefix("torch.")
    inner = {key: _with_dtype(each, dtype) for key, each in settings.items() if isinstance(each, dict)}
    return {**settings, **inner, **{key: name for key in ("dtype", "torch_dtype") if settings.get(key)}}


def _pack_rounded(
    model: Any, name: str, values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
) -> None:
    """With its very own values. One that is not 2:4 stays dense, as reports say."""
    name = name.removesuffix(".weight")
    if isinstance(layer := model.get_submodule(name), torch.nn.Linear):
        with contextlib.suppress(ValueError), swapping(model) as swap:
            weight = pack(values, dtype=INT4 if scale.dim() == 2 else None, scale=scale, x_dtype=dtype)
            swap(SparseLinear.from_packed(weight, layer.bias).eval(), name)


def _restore_type(model: Any, name: str, key: str, stored: Mapping[str, torch.Tensor]) -> None:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    if isinstance(layer := module if attribute == "weight" else getattr(module, attribute), PackedLayer):
        layer.weight = frozen(PackedWeight.from_stored(packed.parts_of(stored, key.removesuffix(".weight"))))
    elif (tensor := getattr(module, attribute)).shape == stored[key].shape:
        tensor.data = stored[key].clone()
