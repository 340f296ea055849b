"""Decoding many sequences with all state at fixed addresses, so that a step can be a CUDA graph.

The cache lives in an attention function of our own, which transformers lets most architectures call. Its
static cache would read every place at every step, and copy the keys once for each head that shares them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from thinmat._compress.batches import device_of
from thinmat._compress.capture import Replayed

PLACES_PER_GRAPH = 64  # each graph reads this many more places of the cache than the one before
CHECKED_TOKENS = 12
_NAME = "thinmat_own"
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextlib.contextmanager
def attending(model: Any, function: Callable[..., Any]) -> Iterator[None]:
    """The model's attention layers call `function`, and transformers builds no mask for them."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    config = model.config.get_text_config()
    before, is_outermost = config._attn_implementation_internal, _NAME not in ALL_ATTENTION_FUNCTIONS
    ALL_ATTENTION_FUNCTIONS[_NAME], config._attn_implementation_internal = function, _NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = before
        if is_outermost:
            del ALL_ATTENTION_FUNCTIONS[_NAME]


def agree(logits: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two ways to compute logits differ by no more than rounding."""
    ours, theirs = (each.float() - each.float().mean(-1, keepdim=True) for each in (logits, expected))
    return bool((ours - theirs).norm() <= (1e-3 if expected.dtype == torch.float32 else 0.1) * theirs.norm())


class Decoder:
    """Fills `tokens` from its first column on. choose(logits, place) gives the tokens of that place."""

    def __init__(
        self, model: Any, tokens: torch.Tensor, choose: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    ) -> None:
        self.model, self.tokens, self.choose = model, tokens, choose
        self.place = tokens.new_zeros(1)
        self.caches: list[list[torch.Tensor]] = []
        self.graphs: dict[int, Replayed] = {}

    def run(self) -> None:
        self.place.zero_()
        length = self.tokens.shape[1]
        with attending(self.model, self._attend), sdpa_kernel(_BACKENDS):
            for place in range(length - 1):
                visible = min((place // PLACES_PER_GRAPH + 1) * PLACES_PER_GRAPH, length)
                if visible not in self.graphs:
                    work, last = functools.partial(self._step, visible), [None, *self.graphs.values()][-1]
                    self.graphs[visible] = Replayed(work, self.tokens.device, "sampling", last)
                self.graphs[visible]()

    def close(self) -> None:
        """The graphs refer to this object, so its memory would otherwise wait for the collector."""
        self.graphs.clear()
        self.caches.clear()

    def _step(self, visible: int) -> None:
        self.visible, self.layer = visible, 0
        self.masks: dict[int | None, torch.Tensor] = {}
        last = self.tokens.index_select(1, self.place)
        logits = self.model(input_ids=last, position_ids=self.place[None], use_cache=False).logits[:, 0]
        self.place += 1
        self.tokens.index_copy_(1, self.place, self.choose(logits, self.place))

    def _attend(
        self, _: object, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *__: object, **options: Any
    ) -> tuple[torch.Tensor, None]:
        if self.layer == len(self.caches):
            length = self.tokens.shape[1]
            self.caches.append([new.new_zeros(*new.shape[:2], length, new.shape[3]) for new in (k, v)])
        keys, values = (
            cache.index_copy_(2, self.place, new)[:, :, : self.visible]
            for cache, new in zip(self.caches[self.layer], (k, v), strict=True)
        )
        self.layer += 1
        if (window := options.get("sliding_window")) not in self.masks:
            age = self.place - torch.arange(self.visible, device=q.device)
            hidden = (age < 0) | (age >= (window or self.visible))
            self.masks[window] = q.new_zeros(1, 1, 1, self.visible).masked_fill(hidden, -torch.inf)
        # Heads that share keys become the queries of one head, so the cache is read once.
        queries = q.reshape(len(q), k.shape[1], -1, q.shape[3]).to(keys.dtype)
        out = F.scaled_dot_product_attention(
            queries, keys, values, self.masks[window], scale=options.get("scaling")
        )
        return out.reshape(len(q), 1, q.shape[1], -1), None


def cache_bytes_per_token(model: Any, vocabulary: int, length: int) -> int | None:
    """None if a Decoder would compute another model, as it would one with a recurrent state."""
    shape, seen = (2, min(CHECKED_TOKENS, length)), []
    tokens = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0)).to(device_of(model))

    def keep(logits: torch.Tensor, place: torch.Tensor) -> torch.Tensor:
        seen.append(logits)
        return tokens.index_select(1, place)

    decoder = Decoder(model, tokens, keep)
    try:
        with attending(model, decoder._attend), sdpa_kernel(_BACKENDS):
            for _ in range(shape[1] - 1):
                decoder._step(shape[1])
    except Exception:  # of any kind, from an architecture that attends in its own way
        return None
    expected = model(input_ids=tokens, use_cache=False).logits[:, :-1]
    if not decoder.caches or not agree(torch.stack(seen, 1), expected):
        return None
    return sum(each.nbytes for pair in decoder.caches for each in pair) // tokens.numel()
