"""The data on which layers are judged. A language model is judged by the tokens that follow a prompt."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from thinmat._compress.batches import Batch, batches_for
from thinmat._compress.prune.defaults import language_model_in, own_text
from thinmat._compress.quality import IGNORED
from thinmat._compress.sampling import context_of

OWN_WINDOWS, OWN_WINDOW = 16, 512
SHORTEST, LONGEST = 16, 2048  # of a sequence; the backward pass keeps all of its activations
MOST_SCORED = 128
FIRST_TOKENS, DENSE_TOKENS = 4, 64  # up to 64 tokens take no longer than one, whose time is the weight's


class Sample(NamedTuple):
    batch: Batch
    dense_tokens: tuple[int, int] = (0, 0)  # the scored ones among them
    scored: int = 0  # only this many tokens at the end count; with 0, the whole output does


def ends_for(prompt: int) -> tuple[int, int]:
    """The tokens that stay dense: the attention sinks, and those that the answer depends on most."""
    both = max(min(DENSE_TOKENS, prompt // 4), 2)
    first = min(FIRST_TOKENS, both // 2)
    return first, both - first


def _sequences(batch: Batch) -> Iterator[dict[str, Any]]:
    """Plain text comes a row at a time, without its padding."""
    given = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    if not torch.is_tensor(ids := given.get("input_ids")) or ids.dim() != 2 or ids.is_floating_point():
        raise ValueError("each batch of a language model needs input_ids, [sequences, tokens]")
    if given.keys() - {"input_ids", "attention_mask", "labels"}:
        yield given
        return
    for row, is_real in zip(ids, given.get("attention_mask", torch.ones_like(ids)), strict=True):
        yield {"input_ids": row[is_real.bool()][None, :LONGEST]}


def _prompted(batch: dict[str, Any]) -> Sample:
    """The tokens at the end run densely, as they would if they were decoded."""
    ids = batch["input_ids"]
    scored = min(MOST_SCORED, ids.shape[1] // 4)
    first, last = ends_for(ids.shape[1] - scored)
    labels = ids.long().clone()
    labels[:, :-scored] = IGNORED
    return Sample(batch | {"labels": labels}, (first, last + scored), scored)


def samples_for(model: nn.Module, data: Iterable[Batch] | None) -> list[Sample]:
    if (writer := language_model_in(model)) is None:
        if data is None:
            raise ValueError(f"a {type(model).__name__} cannot write its own text, so give it data")
        return [Sample(each) for each in batches_for(model, data)]
    if data is None:
        data = own_text(writer, None, samples=OWN_WINDOWS, window=context_of(writer, OWN_WINDOW))
    sequences = (each for batch in batches_for(model, data) for each in _sequences(batch))
    if not (samples := [_prompted(each) for each in sequences if each["input_ids"].shape[1] >= SHORTEST]):
        raise ValueError(f"data has no sequence of {SHORTEST} tokens or more; a few hundred are best")
    return samples
