"""Calibration and held-out text, as windows of tokens."""

from typing import Any, NamedTuple, Protocol

import torch

from thinmat._compress.documents import read_text

# Tokenising is slow, so calibration draws on only the start of a large text: this much, or more if it must.
LEAST_CHARACTERS = 2**22
CHARACTERS_PER_TOKEN = 6  # a first guess
SPARE_TOKENS = 64  # the last few may differ from those of the whole text
MOST_TOKENS = 2**28  # tokenising takes about 100 bytes of memory for each
SHORTEST_PASSAGE = 14
BATCH_TOKENS = {"cuda": 8192, "cpu": 1024}
# Unless the user says otherwise.
WINDOW, SAMPLES = {"cuda": 2048, "cpu": 512}, {"cuda": 128, "cpu": 32}
SCORED_TOKENS = {"cuda": 65536, "cpu": 8192}


class Reader(Protocol):
    """The model that will read the data."""

    name: str
    vocabulary: int
    reads: set[str]

    @property
    def context(self) -> int | None: ...
    @property
    def is_causal(self) -> bool: ...
    @property
    def skeleton(self) -> Any: ...
    @property
    def tokenizer(self) -> Any: ...
    @property
    def processor(self) -> Any: ...


class Sizes(NamedTuple):
    window: int
    samples: int  # windows or pictures for calibration
    held_out: int  # and for scoring


def choose_sizes(
    source: Reader, device: torch.device, window: int | None, samples: int | None, eval_tokens: int | None
) -> Sizes:
    """The window is never the model's whole context, which can be far longer than any text."""
    usual_window, usual_samples, usual_tokens = (
        each[device.type] for each in (WINDOW, SAMPLES, SCORED_TOKENS)
    )
    context = source.context if source.context and source.context > 1 else None
    if window and context and window > context:
        raise ValueError(f"--window is {window}, and this model's context is {context} tokens")
    window = window or min(usual_window, context or (usual_window if source.is_causal else 512))
    if eval_tokens and eval_tokens < window:
        raise ValueError(f"--eval-tokens is {eval_tokens}, which is less than one window of {window}")
    asked = {"--window": window, "--samples": (samples or 0) * window, "--eval-tokens": eval_tokens or 0}
    for flag, tokens in asked.items():
        if tokens > MOST_TOKENS:
            raise ValueError(
                f"{flag} asks for more than {MOST_TOKENS:,} tokens, which is the most that are read"
            )
    return Sizes(window, samples or usual_samples, max((eval_tokens or usual_tokens) // window, 1))


def _frame_of(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that go before a text, and after it."""
    framed, bare = (tokenizer("a", add_special_tokens=flag).input_ids for flag in (True, False))
    at = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
    return framed[:at], framed[at + len(bare) :]


def read_windows(
    source: Reader,
    name: str,
    field: str,
    window: int,
    needed: int,
    flags: str,
    usual_split: str = "train",
    least_characters: int = LEAST_CHARACTERS,
) -> torch.Tensor:
    """The start of the text, cut into [windows, window]. There are at least `needed`.

    A causal model reads it as one stream. Any other gets its special tokens around each window.
    """
    if (tokenizer := source.tokenizer) is None:
        raise ValueError(f"'{source.name}' has no tokenizer")
    before, after = ([], []) if source.is_causal else _frame_of(tokenizer)
    if (body := window - len(before) - len(after)) < 1:
        raise ValueError(f"--window is {window}, which leaves no room beside the special tokens")
    count = needed * body
    if count > MOST_TOKENS:
        raise ValueError(f"{needed:,} windows of {window:,} are over {MOST_TOKENS:,} tokens; lower {flags}")
    limit = max(least_characters, CHARACTERS_PER_TOKEN * (count + SPARE_TOKENS))
    while True:
        text = read_text(name, field, limit, usual_split, tokenizer).encode(errors="replace").decode()
        # A chat template writes the first token itself.
        is_bare = not source.is_causal or bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        ids = tokenizer(text, add_special_tokens=not is_bare).input_ids
        if len(ids) >= count + SPARE_TOKENS or len(text) + 2 < limit:
            break
        limit *= 4
    if len(ids) < count:
        characters = count * (len(text) / len(ids) if len(ids) > 100 else 4)
        raise ValueError(
            f"'{name}' has {len(ids):,} tokens, and {needed} windows of {window} need {count:,} "
            f"(about {characters:,.0f} characters); give more text, or lower {flags}"
        )
    if max(ids) >= source.vocabulary > 0:
        raise ValueError(
            f"the tokenizer of '{source.name}' gives ids past the model's {source.vocabulary} tokens"
        )
    return _framed(torch.tensor(ids[: len(ids) // body * body]).view(-1, body), before, after)


def _framed(bodies: torch.Tensor, before: list[int], after: list[int]) -> torch.Tensor:
    first, last = (torch.tensor(each, dtype=torch.int64).expand(len(bodies), -1) for each in (before, after))
    return torch.cat([first, bodies, last], 1)


def spread(windows: torch.Tensor, count: int) -> torch.Tensor:
    """`count` of the windows, evenly spaced, so that calibration sees many subjects."""
    return windows[torch.arange(count) * len(windows) // count]


def of_many_lengths(source: Reader, windows: torch.Tensor, share: slice) -> list[torch.Tensor]:
    """An encoder treats a sentence otherwise than a page, so each window in turn stays whole, or is cut in
    two, in four, and so on. The result has this process's share, as one matrix for each length."""
    before, after = _frame_of(source.tokenizer)
    bodies = windows[:, len(before) : windows.shape[1] - len(after)]
    body = bodies.shape[1]
    lengths = [body >> each for each in range(max((body // SHORTEST_PASSAGE).bit_length(), 1))]
    turns = (torch.arange(len(bodies)) % len(lengths))[share]
    return [
        _framed(bodies[share][turns == turn, : body // length * length].reshape(-1, length), before, after)
        for turn, length in enumerate(lengths)
        if (turns == turn).any()
    ]


def calibration_batches(windows: torch.Tensor, device: torch.device) -> list[torch.Tensor]:
    return list(windows.split(max(BATCH_TOKENS[device.type] // windows.shape[1], 1)))
