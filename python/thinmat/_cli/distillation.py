"""The recovery that `thinmat recover` and `thinmat prune --recover` share."""

import argparse
import dataclasses
import importlib.util
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from thinmat._backend.console import tell
from thinmat._checkpoint.destination import Destination
from thinmat._compress.batches import Batch
from thinmat._compress.data import read_data
from thinmat._compress.recover import feeds
from thinmat._compress.recover.model import recover
from thinmat._compress.recover.world import World, shape_of
from thinmat._compress.sampling import context_of
from thinmat._compress.text import CHARACTERS_PER_TOKEN, LEAST_CHARACTERS, choose_sizes, read_windows
from thinmat._integrations.source import Source
from thinmat._weights.formats import DTYPES, EIGHT_BIT, ROUNDINGS

STEPS = 1000  # with no budget
MOST_PASSES = 6  # over a user's text, before a language model adds its own
MOST_TOKENS, MOST_PICTURES = 2**26, 4096  # that are read
READ_TOKENS_A_SECOND = 30_000  # of the budget, which leaves most of it for training
OPERATIONS_A_SECOND = {"cuda": 2e14, "cpu": 1e11}  # only to guess how much text a budget of time needs
PICTURES_A_STEP = {"cuda": 32, "cpu": 8}


def check(options: argparse.Namespace, teacher: Source, text: str | None) -> None:
    """Refuses now what would otherwise fail after the work."""
    if text is None and not teacher.is_causal:
        flag = "--text" if "teacher" in options else "--calibration"
        raise ValueError(
            f"'{teacher.name}' cannot write its own text, so recovery needs data: "
            + (
                f"give {flag}"
                if teacher.reads
                else "call thinmat.recover(model, teacher, batches) from Python"
            )
        )
    if plot := options.plot:
        if importlib.util.find_spec("matplotlib") is None:
            raise RuntimeError("--plot needs matplotlib; run: pip install matplotlib")
        if Path(plot).suffix.lower() not in (".png", ".svg", ".pdf") or not Path(plot).parent.is_dir():
            raise ValueError(
                f"--plot is '{plot}'; expected a .png, .svg or .pdf file in a folder that exists"
            )


def _stacked(pictures: Sequence[Any], most: int) -> list[Batch]:
    """Batches of one picture are joined where they have the same shapes."""
    alike = defaultdict(list)
    for each in pictures:
        is_one_row = all(torch.is_tensor(part) and part.shape[:1] == (1,) for part in each.values())
        alike[shape_of(each) if is_one_row else id(each)].append(each)
    most = max(min(most, len(pictures) // 8), 1)
    parts = [some[start : start + most] for some in alike.values() for start in range(0, len(some), most)]
    return [
        part[0] if len(part) == 1 else {name: torch.cat([each[name] for each in part]) for name in part[0]}
        for part in parts
    ]


def _unscored(windows: torch.Tensor, held_out: Sequence[Batch]) -> torch.Tensor:
    """Without the windows on which the report will judge the model."""
    scored = set()
    for batch in held_out:
        ids = batch.get("input_ids", windows[:0]) if isinstance(batch, Mapping) else batch
        if isinstance(batch, Mapping) and "labels" in batch:  # they hold the tokens that were masked
            ids = torch.where(batch["labels"] < 0, ids, batch["labels"])
        scored |= {row.numpy().tobytes() for row in ids}
    return windows[[row.numpy().tobytes() not in scored for row in windows]]


def _data(
    options: argparse.Namespace, source: Source, teacher: Any, text: str, world: World, budget: dict[str, Any]
) -> Any:
    sizes = choose_sizes(source, world.device, options.window, None, options.eval_tokens)
    is_folder = Path(text).is_dir()
    sizes = sizes._replace(
        samples=MOST_PICTURES if is_folder else 0, held_out=0 if options.no_compare else sizes.held_out
    )
    pictures, held_out = read_data(source, text, options.field, sizes, world.device, options.eval)
    if is_folder:
        return _stacked(pictures, PICTURES_A_STEP[world.device.type] * world.size)
    rows, length = feeds.step_size(world)
    tokens = readable = budget["tokens"] or STEPS * rows * length
    if seconds := budget["seconds"]:
        operations = 8 * sum(each.numel() for each in teacher.parameters())
        tokens = seconds * world.size * OPERATIONS_A_SECOND[world.device.type] / operations
        readable = min(tokens, seconds * READ_TOKENS_A_SECOND)
    characters = max(int(CHARACTERS_PER_TOKEN * min(readable, MOST_TOKENS)), LEAST_CHARACTERS)
    windows = read_windows(source, text, options.field, sizes.window, 2, "--window", "train", characters)
    ids = _unscored(windows, held_out).flatten()
    if not source.is_causal:
        longest = context_of(teacher, feeds.PASSAGE_LENGTHS[-1])
        step = rows * length * (2 if world.device.type == "cuda" else 1)
        return feeds.from_passages(teacher, ids, source.tokenizer, longest, step, 0)
    length = context_of(teacher, length)
    windows = ids[: len(ids) // length * length].view(-1, length)
    if windows.numel() < min(tokens / MOST_PASSES, MOST_TOKENS / 2):
        world.tell(f"'{text}' is short for this budget, so the teacher adds text of its own")
        return feeds.ShortText(windows)
    return feeds.from_windows(teacher, windows, rows, 0)


def distil(
    model: Any,
    source: Source,
    options: argparse.Namespace,
    device: torch.device,
    destination: Destination | None,
    *,
    text: str | None,
    seconds: float | None = None,
    tokens: int | None = None,
) -> dict[str, Any]:
    """Every process calls it. `source` is the dense model, and the result is for JSON."""
    world = World(dist.group.WORLD if dist.is_initialized() else None, device)
    teacher, budget = source.load(source.working_dtype(device)), {"seconds": seconds, "tokens": tokens}
    data = None if text is None else _data(options, source, teacher, text, world, budget)
    result = recover(
        model,
        teacher,
        data,
        STEPS,
        tokens=tokens,
        seconds=seconds,
        tokenizer=source.tokenizer,
        dtype=dtype if (dtype := DTYPES.get(options.dtype)) in ROUNDINGS else None,
        quantize_x=options.quantize_x and dtype in EIGHT_BIT,
        group_size=options.group_size,
        resume=world.each(destination.scratch if destination else None)[0],
        device=device,
        process_group=world.group,
    )
    if destination and (plot := options.plot):
        try:
            result.plot(plot)
        except OSError as error:  # the model must still be saved
            tell(f"cannot write '{plot}': {error.strerror}")
    losses = {"loss_before": result.loss_before, "loss_after": result.loss_after}
    return dataclasses.asdict(result) | losses | {"summary": f"{result}."}
