"""A model that a command was given. Nothing that its files name is ever run or unpickled."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from thinmat._backend.runtime import FLOAT_DTYPES
from thinmat._checkpoint import foreign
from thinmat._checkpoint.shards import INDEX, Shards, files_in, read_json
from thinmat._integrations.transformers.quantizer import METHOD, ThinmatConfig
from thinmat._models.swap import swapping
from thinmat._nn.sparse import SparseLinear
from thinmat._weights.packed import pack

DOWNLOADS = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
MODEL_FILES = ("config.json", "generation_config.json", INDEX, *TOKENIZER_FILES)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """transformers and the hub raise errors of many kinds for bad files."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot {what}: {error}") from error


def _find_config(name: str, config_only: bool) -> Path:
    path = Path(name)
    if path.is_file() and config_only:
        return path
    if path.is_file():
        raise ValueError(f"'{name}' is a file; expected a model's folder, or its name on the hub")
    if not path.is_dir():
        with _explained(f"find '{name}' as a folder or on the hub"):
            patterns = ["config.json"] if config_only else DOWNLOADS
            path = Path(
                huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"])
            )
    if not (path / "config.json").is_file():
        raise FileNotFoundError(f"'{name}' has no config.json")
    return path / "config.json"


class Source:
    """Making one finds the files and checks their headers. `kind` is dense, thinmat or compressed-tensors."""

    def __init__(self, name: str, *, config_only: bool = False) -> None:
        path = _find_config(name, config_only)
        self.name, self.folder, self._settings = name, path.parent, read_json(path)
        packing = self._settings.pop("quantization_config", None) or self._settings.pop(
            "compression_config", None
        )
        # These can name a repository of kernels, or another file of weights.
        for key in list(self._settings):
            if key.endswith(("_implementation", "_implementation_internal")) or key == "transformers_weights":
                del self._settings[key]
        self.kind = "dense" if config_only else self._kind_of(packing)
        self._packing = packing
        self.files = [] if config_only else files_in(self.folder)
        self._shards = Shards(self.files)
        if not config_only and (self.folder / "adapter_config.json").exists():
            raise ValueError(f"'{name}' holds an adapter; merge it into its model first")
        config = self.config()
        self.dtype: torch.dtype = config.dtype if config.dtype in FLOAT_DTYPES else self._dtype_of_files()
        self.context: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.vocabulary: int = config.get_text_config().vocab_size

    def _kind_of(self, packing: Any) -> str:
        if not packing:
            return "dense"
        with _explained(f"read '{self.name}'"):
            method = packing.get("quant_method", foreign.METHODS[0])
            if method == METHOD:
                ThinmatConfig(**packing)
                return METHOD
            if method not in foreign.METHODS:
                raise ValueError(f"it is quantised by {method}; start from the 16-bit model")
            foreign.check_settings(packing)
        return foreign.METHODS[0]

    def _dtype_of_files(self) -> torch.dtype:
        dtypes = (self._shards[name].dtype for name in self._shards.file_of)
        return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), torch.float32)

    @property
    def file_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def config(self) -> Any:
        kind = self._settings.get("model_type")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"'{self.name}' has the model type {kind!r}, which transformers does not have built in"
            )
        with _explained(f"read the config of '{self.name}'"):
            config = transformers.CONFIG_MAPPING[kind].from_dict(dict(self._settings))
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"'{self.name}' is a {kind} model; expected a decoder language model")
        return config

    @functools.cached_property
    def tokenizer(self) -> Any:
        """None if it has none."""
        if not any((self.folder / name).is_file() for name in TOKENIZER_FILES):
            return None
        with _explained(f"load the tokenizer of '{self.name}'"):
            return transformers.AutoTokenizer.from_pretrained(
                self.folder, config=self.config(), trust_remote_code=False
            )

    def random_model(self, dtype: torch.dtype, device: torch.device) -> Any:
        with _explained(f"build '{self.name}'"), device:
            model = transformers.AutoModelForCausalLM.from_config(
                self.config(), dtype=dtype, trust_remote_code=False
            )
        return model.eval().requires_grad_(False)

    def load(self, dtype: torch.dtype) -> Any:
        """On the CPU. Only layers that the files hold packed, or in 8 bits, come back packed."""
        config, folder, state = self.config(), self.folder, None
        roundings: dict[str, foreign.Rounded] = {}
        if self.kind == METHOD:
            config.quantization_config = self._packing
        elif self.kind != "dense":
            state, roundings = foreign.read_dense(self._shards, dtype)
        kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if kind.config_class is type(config.get_text_config()):
            config = config.get_text_config()
        with _explained(f"load '{self.name}'"):
            model, loading = kind.from_pretrained(
                None if state else folder,
                config=config,
                state_dict=state,
                dtype=dtype,
                use_safetensors=True,
                use_kernels=False,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,  # so that they can be named below
                output_loading_info=True,
            )
            if state and (folder / "generation_config.json").is_file():
                model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        if mismatched := sorted(loading["mismatched_keys"]):
            name, found, expected = mismatched[0]
            raise self._shards.fault(name, f"it is {list(found)}; expected {list(expected)}")
        if missing := sorted(loading["missing_keys"]):
            raise ValueError(f"'{self.name}' lacks {len(missing)} of its tensors, such as {missing[0]}")
        with swapping(model) as swap:
            for name, (values, scale) in roundings.items():
                if isinstance(layer := model.get_submodule(name), torch.nn.Linear):
                    with contextlib.suppress(ValueError):  # one that is not 2:4 stays dense, as reports say
                        swap(
                            SparseLinear.from_packed(pack(values, scale=scale, x_dtype=dtype), layer.bias),
                            name,
                        )
        return model.eval().requires_grad_(False)
