"""Recovering a whole model."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from thinmat._backend.devices import free_bytes, keeping_random_state
from thinmat._compress.batches import Batch, device_of, tensors_in
from thinmat._compress.capture import on_side_stream
from thinmat._compress.recover import feeds
from thinmat._compress.recover.copies import SCALE, Target, find_targets, plan_quantising, write_back
from thinmat._compress.recover.result import Recovery
from thinmat._compress.recover.run import Budget, Run
from thinmat._compress.recover.saves import Saves, fingerprint
from thinmat._compress.recover.step import Stepper
from thinmat._compress.recover.world import World, as_tree
from thinmat._compress.sampling import writes_text

RATE = 1.2e-3  # for a run of 1,000 steps; a longer one takes smaller steps
MOST_STREAMED_BATCHES = 20_000


def _check_memory(models: list[nn.Module], targets: list[Target], world: World) -> None:
    """Two bytes for each weight, and for one that learns nine more: gradient, master, momentum and mask."""
    weights = (each for model in models for each in model.parameters())
    present = sum(each.numel() for each in models[1].parameters() if each.device == world.device)
    needed = 2 * (sum(map(torch.numel, weights)) - present) + 9 * sum(
        math.prod(each.shape) for each in targets
    )
    if (needed := needed // world.size) > (free := min(world.each(free_bytes(world.device)))):
        raise MemoryError(
            f"recovery needs over {needed / 1e9:.0f} GB on each GPU, and {free / 1e9:.0f} GB are free; "
            "share it among more GPUs with torchrun"
        )


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """The caller's modes do not reach the run, and the run leaves the caller's random state alone."""
    with (
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        keeping_random_state(device),
        on_side_stream(device),
    ):
        yield


def recover(
    model: nn.Module,
    teacher: nn.Module,
    data: Iterable[Batch] | None = None,
    steps: int = 1000,
    *,
    tokens: int | None = None,
    seconds: float | None = None,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    quantize_x: bool = False,
    group_size: int | None = None,
    mask: str = "moving",
    rate: float = RATE,
    seed: int = 0,
    resume: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> Recovery:
    """Trains a pruned model, in place, to give the dense `teacher`'s outputs. It keeps its pattern, and
    packed layers end packed, in their type. If the held-out loss does not fall, nothing is changed.

    `data` is batches, each the model's first argument or a dict of its arguments; the last few are held out.
    With none, a causal language model writes its own. `tokens` or `seconds` is a budget in place of `steps`.
    A 2:4 mask may move unless `mask` is "fixed". A run that is killed goes on from the folder `resume`.

    `dtype`, `quantize_x` and `group_size` quantise packed 2:4 layers as `sparsify` does, but they train
    through the rounding, which loses less. If the loss does not fall, they are just rounded.

    Training happens on `device`, by default the model's. Each member of a `process_group` makes the same
    call, with the same data; they share the work and the memory, and all end with the same weights.
    """
    began, budget = time.monotonic(), Budget(steps, tokens, seconds)
    for name, each in (("model", model), ("teacher", teacher)):
        if not isinstance(each, nn.Module):
            raise TypeError(f"{name} is a {type(each).__name__}; expected an nn.Module")
    if model is teacher:
        raise ValueError("the model is its own teacher; copy the dense model before pruning it")
    for name, value in (*budget._asdict().items(), ("rate", rate)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}; expected a finite number above zero")
    if tokens and seconds:
        raise ValueError("give a budget of tokens or of seconds, not both")
    if mask not in ("moving", "fixed"):
        raise ValueError(f"mask is {mask!r}; expected 'moving' or 'fixed'")
    plan = plan_quantising(model, dtype, quantize_x, group_size)
    if data is None and not writes_text(teacher):
        raise ValueError(f"a {type(teacher).__name__} cannot write its own text, so recovery needs data")
    if not isinstance(data, Sized | Mapping | None):  # a stream may have no end
        most = MOST_STREAMED_BATCHES if tokens or seconds else steps + feeds.HELD_OUT_BATCHES
        data = itertools.islice(data, most)
    world = World(process_group, torch.empty(0, device=device or device_of(model)).device)
    with _undisturbed(world.device), Stepper() as stepper:
        targets = find_targets(model, teacher, world.device, plan)
        _check_memory([model, teacher], targets, world)
        feed: Any = data  # the commands give their text in the forms of feeds.py
        if not isinstance(feed, feeds.Feed | feeds.ShortText | None):
            feed = feeds.from_batches(teacher, data, seed)
        batches = [*feed.examples, *feed.held_out] if isinstance(feed, feeds.Feed) else list(feed or ())
        settings = budget, mask, rate, seed, plan[:2], world.size, world.device.type
        request = fingerprint(settings, tensors_in(list(map(as_tree, batches))))
        if len(set(world.each(request))) > 1:
            raise ValueError("each process must give the same data and settings; recovery splits the batches")
        name = fingerprint(request, [*model.parameters(), *teacher.parameters()]) if resume else ""
        run = Run(budget, world, Saves(resume, name, world), began)
        if not isinstance(feed, feeds.Feed):
            feed = run.own_text(teacher, tokenizer, seed, feed)
        stepper.start([model, teacher], targets, feed, world, mask == "moving", run.is_long(feed))
        if plan.layers:  # the loss to beat is that of rounding alone
            stepper.optimizer.write()
        run.train(stepper, feed, rate * feed.rate)
    rows = {each.name + part: each.shape[0] for each in targets for part in ("", SCALE)}
    with _undisturbed(world.device):
        learnt = {name: world.whole(part, rows[name]).cpu() for name, part in run.best.items()}
        write_back(model, learnt, plan)
        run.result.seconds = run.now()
    return run.result
