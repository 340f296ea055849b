"""A language model's decode step with all its state at fixed addresses, so that it can be a CUDA graph.

The model builds its own masks and positions, so it computes what it always does. Only its cache is ours.
"""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils as caches

from thinmat._backend.calls import forward_hooks, recompiling
from thinmat._backend.console import tell
from thinmat._compress.capture import Replayed
from thinmat._compress.replay import find_blocks, find_parts, intercepted
from thinmat._integrations.transformers import auto_attention
from thinmat._integrations.transformers.step_attention import BLOCK, in_place_of_sdpa, layout_for
from thinmat._models.survey import packed_layers

SPARE_PLACES = 1024  # a step reads the whole cache, so that grows by this many at a time, with a new graph
MOST_COMPILATIONS = 64  # of blocks of any model, shape and type in a process

_standing_in = threading.RLock()  # for a model's blocks, and for transformers' attention


def why_not_static(model: Any) -> str | None:
    """What keeps a model's step from being a graph, if anything does."""
    if model.config.is_encoder_decoder:
        return "a model with an encoder"
    layers = {type(each) for each in caches.DynamicCache(config=model.config).layers}
    if getattr(model, "_is_stateful", False) or layers - {
        caches.DynamicLayer,
        caches.DynamicSlidingWindowLayer,
    }:
        return "a model with a recurrent state, or another kind of cache"
    if not getattr(model, "_can_compile_fullgraph", False):
        return f"a {type(model).__name__}, for which transformers has no static cache"
    attention = model.config.get_text_config()._attn_implementation
    if attention not in ("sdpa", "eager") and not str(attention).startswith(auto_attention.NAME):
        return f"attn_implementation={attention!r}"
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "a model on several devices"
    ropes = " ".join(str(vars(each).get("rope_type")) for each in model.modules())
    return (
        "rotary positions that change with the length" if "dynamic" in ropes or "longrope" in ropes else None
    )


def accepted(model: Any, **arguments: Any) -> dict[str, Any]:
    """Architectures and releases of transformers differ in which of these they take."""
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


class _Layer(caches.StaticLayer):
    """It keeps every token, even under a sliding window, since transformers counts a window's on the host."""

    keys: Tensor
    values: Tensor

    def __init__(self, earlier: Any, size: int, place: Tensor) -> None:
        super().__init__(size)
        self.keys, self.values = (
            F.pad(each, (0, 0, 0, size - each.shape[2])).contiguous()
            for each in (earlier.keys, earlier.values)
        )
        self.cumulative_length, self.is_initialized = place, True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        place = self.cumulative_length.view(1)
        # Under autocast, some releases of transformers keep the prompt's values in the type of its keys.
        self.values.index_copy_(2, place, value_states.to(self.values.dtype))
        return self.keys.index_copy_(2, place, key_states), self.values


class _BlockCache:
    """One block's share. It never looks at a layer's number, so all blocks can share one compilation."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: Any, cache_kwargs: Any = None, kwargs: Any = None
    ) -> Any:
        return self.layer.update(keys, values)

    def get_seq_length(self, layer_idx: Any = None) -> Any:
        return self.layer.cumulative_length


def _call_block(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(block).forward(block, *args, **kwargs)


@functools.cache
def _compiled_call() -> Callable[..., Any]:
    """Small kernels that do not depend on each other, such as those for q, k and v, share a launch."""
    return torch.compile(_call_block, options={"combo_kernels": True})


def compiling_blocks(model: Any, cache: Any = None) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes contexts in which blocks are compiled. Like ones share a compilation, which saves minutes.

    A block runs as it is if it has a `forward` of its own, or does not use the cache's layer of its number.
    In a step every launch counts, so with a cache the last norm and the rotary positions are compiled too.
    """
    blocks, thread = list(find_blocks(model.get_decoder()).values()), threading.get_ident()
    fit = [
        "forward" not in vars(block)
        and (cache is None or (len(blocks) == len(cache.layers) and _numbers_in(block) == {index}))
        for index, block in enumerate(blocks)
    ]
    parts = blocks + ([] if cache is None else _small_parts(model.get_decoder()))
    fit += [True] * (len(parts) - len(blocks))

    def run(index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not fit[index] or threading.get_ident() != thread:
            return forward(*args, **kwargs)
        if cache is not None and index < len(blocks):
            own = _BlockCache(cache.layers[index])
            args = tuple(own if each is cache else each for each in args)
            kwargs = {name: own if each is cache else each for name, each in kwargs.items()}
        return _compiled_call()(parts[index], args, kwargs)

    @contextlib.contextmanager
    def compiling() -> Iterator[None]:
        with _standing_in, intercepted(parts, run), recompiling(MOST_COMPILATIONS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32")  # bad advice for the angles of positions
            yield

    return compiling


def _small_parts(decoder: Any) -> list[Any]:
    """Those around the blocks that hold no matrix."""
    parts = (each for each in find_parts(decoder) if "forward" not in vars(each))
    return [each for each in parts if all(weight.dim() < 2 for weight in each.parameters())]


def _numbers_in(block: Any) -> set[object]:
    return {vars(each).get("layer_idx") for each in block.modules()} - {None}


class _Step:
    """One token for each sequence, on a cache of one size."""

    def __init__(self, model: Any, is_compiled: bool, state: dict[str, Tensor], cache: Any) -> None:
        self.model, self.state, self.cache = model, state, cache
        self.compiling = compiling_blocks(model, cache) if is_compiled else None
        self.layout = layout_for(state["mask"].shape[1], model.device, bool(packed_layers(model)))

    def __call__(self) -> None:
        state = self.state
        with _standing_in, in_place_of_sdpa(self.layout):
            try:
                with (self.compiling or contextlib.nullcontext)():
                    logits = self._logits()
            except Exception as error:  # a compiler can refuse a model in many ways
                if not self.compiling or isinstance(error, torch.OutOfMemoryError):
                    raise
                tell(f"decoding is not compiled, and so slower: {repr(error)[:200]}")
                self.compiling, logits = None, self._logits()
        state["logits"].copy_(logits)
        state["place"] += 1
        state["positions"] += 1

    def _logits(self) -> Tensor:
        state = self.state
        return _forward(
            self.model, state["tokens"], self.cache, state["mask"], state["positions"], state["place"][None]
        )


def _forward(
    model: Any, tokens: Tensor, cache: Any, mask: Tensor | None, positions: Tensor, places: Tensor
) -> Tensor:
    arguments = accepted(model, position_ids=positions, cache_position=places, logits_to_keep=1)
    arguments |= accepted(model, cache=cache) or {"past_key_values": cache}
    logits: Tensor = model(tokens, attention_mask=mask, use_cache=True, return_dict=True, **arguments).logits
    return logits[:, -1]


class Steps:
    """Decodes sequences of up to `most` tokens. Its logits are fp32, and hold until the next."""

    cache: Any

    def __init__(self, model: Any, most: int, is_compiled: bool) -> None:
        self.model, self.most, self.is_compiled = model, most, is_compiled
        # A replay would not call them. Those of transformers only collect outputs that are asked for.
        homes = (getattr(hook, "__module__", "") for each in model.modules() for hook in forward_hooks(each))
        self.is_hooked = any(not str(home).startswith("transformers.") for home in homes)
        if self.is_hooked and model.device.type == "cuda":
            tell("this model has hooks, so it decodes without a CUDA graph, and more slowly")

    def prefill(self, tokens: Tensor, mask: Tensor | None = None, positions: Tensor | None = None) -> Tensor:
        device, self.length = self.model.device, tokens.shape[1]
        tokens, mask = tokens.to(device), None if mask is None else mask.to(device)
        places, self.cache, self.size = torch.arange(self.length, device=device), caches.DynamicCache(), 0
        positions = places[None] if positions is None else positions.to(device)
        logits = _forward(self.model, tokens, self.cache, mask, positions, places)
        self.state = {
            "tokens": tokens[:, -1:].clone(),
            "positions": positions[..., -1:] + 1,
            "place": places[-1] + 1,
            "mask": torch.ones_like(tokens) if mask is None else mask,
            "logits": logits.to(torch.float32, copy=True),
        }
        return self.state["logits"]

    def next(self, tokens: Tensor) -> Tensor:
        if self.length >= self.size:
            self._grow()
        self.state["tokens"].copy_(tokens[:, None])
        self.replay()
        self.length += 1
        return self.state["logits"]

    def rewind(self, count: int) -> None:
        """Forgets the last tokens."""
        self.length -= count
        self.state["place"] -= count
        self.state["positions"] -= count

    @property
    def is_graph(self) -> bool:
        return isinstance(self.replay, Replayed) and self.replay.graph is not None

    def _grow(self) -> None:
        if self.size and self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)  # the old graph may be running
        self.size = -(-min(self.length + SPARE_PLACES, self.most) // BLOCK) * BLOCK
        layers, mask = self.cache.layers, self.state["mask"]
        for index, earlier in enumerate(layers):  # one at a time, so that there are never two whole caches
            layers[index] = _Layer(earlier, self.size, self.state["place"])
        self.cache = caches.Cache(layers=layers)
        self.state["mask"] = F.pad(mask, (0, self.size - mask.shape[1]), value=1)
        self.step = step = _Step(self.model, self.is_compiled and not self.is_hooked, self.state, self.cache)
        self.replay: Callable[[], None] = (
            step if self.is_hooked else Replayed(step, self.model.device, "decoding")
        )
