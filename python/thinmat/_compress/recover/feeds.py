"""The batches of a run. Each step's depends on its number alone, so a resumed run sees the same ones."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import nn

from thinmat._compress.batches import Batch, batches_for, tensors_in
from thinmat._compress.openings import Openings
from thinmat._compress.recover.world import World, as_tree, rows_in, some_rows

HELD_OUT_BATCHES = 4
PASSAGE_LENGTHS = (16, 24, 32, 48, 64, 128, 16, 24, 32, 48, 64, 256)  # in turn; sentences lose the most
NOISE = (0.0, 0.04, 0.08, 0.08, 0.15, 0.25, 0.45)  # shares of a passage's tokens that are replaced
PASSAGE_RATE = 1.7


class Feed(NamedTuple):
    batch: Callable[[int], Batch]
    held_out: list[Batch]
    examples: list[Batch]  # with every shape that a step's batch may have
    rate: float = 1.0  # a multiple of the usual one


class ShortText(NamedTuple):
    """A user's [windows, length] tokens, too few for the budget, to which the teacher adds its own."""

    windows: torch.Tensor


def ahead(feed: Feed, first: int) -> Iterator[Batch]:
    """The batches from step `first` on. Each is made while the device works on the one before."""
    with ThreadPoolExecutor(1) as maker:
        coming = maker.submit(feed.batch, first)
        for step in itertools.count(first + 1):
            batch, coming = coming.result(), maker.submit(feed.batch, step)
            yield batch


def step_size(world: World) -> tuple[int, int]:
    """The windows of text in a step, and their length."""
    return (max(16, 2 * world.size), 512) if world.device.type == "cuda" else (max(8, world.size), 128)


def tokens_in(batch: Batch) -> int:
    """A picture or a sound counts as one."""
    first = tensors_in(batch.get("input_ids", as_tree(batch)) if isinstance(batch, Mapping) else batch)[0]
    return rows_in(batch) if first.is_floating_point() else first.numel()


def _shuffled(count: int, seed: int) -> Callable[[int], int]:
    """Every pass has an order of its own."""

    @functools.lru_cache(2)
    def order(number: int) -> list[int]:
        return random.Random(f"{seed} {number}").sample(range(count), count)

    return lambda place: order(place // count)[place % count]


def _without_labels(model: Any, batch: Batch) -> Batch:
    """The teacher's outputs take their place."""
    if not isinstance(batch, Mapping):
        return batch
    given = dict(batch)
    labels = given.pop("labels", None)
    is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if labels is not None and is_seq2seq and not any(name.startswith("decoder_input") for name in given):
        ids = labels.clamp(min=0).roll(1, 1)
        ids[:, 0] = getattr(model.config, "decoder_start_token_id", None) or 0
        given |= {"decoder_input_ids": ids, "decoder_attention_mask": (labels >= 0).long()}
    return given


def from_batches(teacher: nn.Module, data: Any, seed: int) -> Feed:
    """The last few batches are held out, or the last rows of the only one."""
    batches = [_without_labels(teacher, each) for each in batches_for(teacher, data)]
    if len(batches) > 1:
        count = min(max(len(batches) // 10, 1), HELD_OUT_BATCHES)
        batches, held_out = batches[:-count], batches[-count:]
    elif (rows := rows_in(batches[0])) > 1:
        cut = rows - max(rows // 8, 1)
        batches, held_out = [some_rows(batches[0], slice(cut))], [some_rows(batches[0], slice(cut, None))]
    else:
        raise ValueError("data has one row, and recovery needs another to hold out")
    place = _shuffled(len(batches), seed)
    return Feed(lambda step: batches[place(step)], held_out, batches)


def from_windows(
    teacher: nn.Module, windows: torch.Tensor, rows: int, seed: int, more: Sequence[torch.Tensor] = ()
) -> Feed:
    """[windows, length] tokens, of which the last few are held out. None of `more` is."""
    if len(windows) < 2:
        raise ValueError("recovery needs two windows of text at least: one to learn from, one to hold out")
    count = min(max(len(windows) // 8, 1), HELD_OUT_BATCHES * rows)
    windows = torch.cat([*more, windows.int()])
    held_out = torch.arange(-(-count // rows) * rows) % count + len(windows) - count
    place = _shuffled(len(windows) - count, seed)

    def batch_of(numbers: Sequence[int]) -> Batch:
        return batches_for(teacher, windows[numbers].long())[0]

    def batch(step: int) -> Batch:
        return batch_of([place(step * rows + each) for each in range(rows)])

    return Feed(batch, [batch_of(each.tolist()) for each in held_out.split(rows)], [batch(0)])


def from_passages(
    teacher: nn.Module, ids: torch.Tensor, tokenizer: Any, longest: int, tokens: int, seed: int
) -> Feed:
    """For an encoder: passages of many lengths from a run of tokens, about `tokens` in each step.

    The teacher can label any input, and a short text lacks most words and all other styles. So some tokens
    are replaced at random, and a quarter of the passages are made of the openings of other kinds of text.
    """
    special, word = tokenizer.all_special_ids, tokenizer("a", add_special_tokens=False).input_ids
    framed = tokenizer("a").input_ids
    before, after = framed[: framed.index(word[0])], framed[framed.index(word[0]) + len(word) :]
    ids = ids[~torch.isin(ids, torch.tensor(special, dtype=ids.dtype))]
    if len(ids) < 20 * PASSAGE_LENGTHS[0]:
        raise ValueError(f"the text has {len(ids)} tokens, and recovery needs {20 * PASSAGE_LENGTHS[0]}")
    text, held_out = ids[: -(len(ids) // 20)], ids[-(len(ids) // 20) :]
    lengths = [each for each in PASSAGE_LENGTHS if each <= min(longest, len(held_out))] or [longest]
    openings, chance = Openings(tokenizer), random.Random(seed)
    lines = [line for _ in range(min(len(ids), 20_000)) if (line := openings.draw(chance)[0])]
    others = torch.tensor(tokenizer("\n".join(lines), add_special_tokens=False, verbose=False).input_ids)
    vocabulary = torch.tensor(sorted(set(tokenizer.get_vocab().values()) - set(special)))
    pieces = tokenizer.convert_ids_to_tokens(vocabulary.tolist())
    marks = vocabulary[[len(each.lstrip("#Ġ▁")) < 2 and each.lstrip("Ġ▁").isascii() for each in pieces]]

    def passages(source: torch.Tensor, step: int) -> Batch:
        generator = torch.Generator().manual_seed(random.Random(f"{seed} {step}").getrandbits(63))
        length = lengths[step % len(lengths)]
        rows, inner = max(tokens // length, 4), length - len(before) - len(after)

        def drawn(choices: torch.Tensor, *shape: int) -> torch.Tensor:
            return choices[torch.randint(len(choices), shape, generator=generator)]

        batch = drawn(source.unfold(0, inner, 1), rows).long()
        batch[: rows // 4] = drawn(others.unfold(0, inner, 1), rows // 4)
        for choices, part in ((vocabulary, 1.0), (marks, 0.3), (text, 0.3)):
            noise = drawn(torch.tensor(NOISE), rows, 1) * part * (drawn(torch.arange(4), rows, 1) > 0)
            if len(choices):
                replaced = torch.rand(rows, inner, generator=generator) < noise
                batch = torch.where(replaced, drawn(choices, rows, inner), batch)
        ends = [torch.tensor(each, dtype=torch.long).expand(rows, -1) for each in (before, after)]
        return batches_for(teacher, torch.cat([ends[0], batch, ends[1]], 1))[0]

    checks = [passages(held_out, -1 - each) for each in range(len(set(lengths)))]
    examples = [passages(text, each) for each in range(len(lengths))]
    return Feed(functools.partial(passages, text), checks, examples, PASSAGE_RATE)
