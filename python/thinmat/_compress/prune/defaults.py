"""The method and the calibration text that the user need not choose."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from thinmat._backend.devices import fit_on
from thinmat._compress.batches import Batch, device_of
from thinmat._compress.prune.pattern import Pattern
from thinmat._compress.replay import visiting
from thinmat._compress.sampling import Writer, context_of, writes_text
from thinmat._compress.text import SAMPLES, WINDOW, calibration_batches

# Windows and their length, where recovery follows. It makes up for less text, and a GPU writes many short
# windows in the time of a few.
BRIEF = {"cuda": (256, 512), "cpu": (SAMPLES["cpu"], WINDOW["cpu"])}

# A state-space layer pads each text to a whole chunk, so a batch of first tokens is kept small.
TOKENS_PER_FIRST, FIRSTS_AT_ONCE = 16, 128


def best_method(pattern: Pattern, has_data: bool) -> str:
    return "refit" if has_data and not pattern.is_blocks else "magnitude"


def language_model_in(model: nn.Module) -> nn.Module | None:
    """The model, if it can write its own text, or such a model that it merely wraps, as peft does."""
    found = next(filter(writes_text, model.modules()), None)
    return found if found is not None and len([*found.parameters()]) == len([*model.parameters()]) else None


def first_tokens(batches: Sequence[Batch]) -> list[torch.Tensor]:
    """Some of the batches' tokens, each as a text of its own.

    A language model makes a text's first token into an attention sink, and may route it to one expert for
    that. Windows hold too few first tokens to keep that route, and without its sink the model falls apart.
    """
    chosen: list[int] = []
    for batch in batches:
        given = batch if isinstance(batch, Mapping) else {"input_ids": batch}
        if (ids := given.get("input_ids")) is not None:
            mask = given.get("attention_mask")
            is_real = mask != 0 if mask is not None and mask.shape == ids.shape else torch.ones_like(ids) > 0
            # Counted along each row, so that the choice is the same however the rows are batched.
            is_due = is_real.cumsum(-1) % TOKENS_PER_FIRST == TOKENS_PER_FIRST // 2 + 1
            chosen += ids[is_real & is_due].tolist()
    return list(torch.tensor(chosen)[:, None].split(FIRSTS_AT_ONCE)) if chosen else []


def own_text(
    model: nn.Module,
    device: torch.device | None,
    group: "dist.ProcessGroup | None" = None,
    *,
    samples: int | None = None,
    window: int | None = None,
    tokenizer: Any = None,
    is_brief: bool = False,
) -> list[torch.Tensor]:
    """This process's batches of text that the model writes: on `device` if it fits, and else where it is."""
    fits = device is not None and fit_on(device, [model])
    with visiting(model, device if fits else None):
        place = device_of(model)
        usual = BRIEF[place.type] if is_brief else (SAMPLES[place.type], WINDOW[place.type])
        sizes = [(samples or usual[0], window or context_of(model, usual[1]))]
        rank, processes = 0, 1
        if group is not None:
            rank, processes = dist.get_rank(group), dist.get_world_size(group)
            dist.broadcast_object_list(sizes, group=group, group_src=0)
        samples, window = sizes[0]
        with Writer(model, window, tokenizer) as writer:
            windows = writer.write(range(rank, max(samples, processes), processes))
    return calibration_batches(windows, device or place)
