"""A run from start to end: its budget, its text, its schedule, and what it keeps."""

import dataclasses
import datetime
import math
import time
from typing import Any, NamedTuple

import torch
from torch import nn

from thinmat._backend.console import SECONDS_BETWEEN_LINES
from thinmat._compress.recover import feeds
from thinmat._compress.recover.copies import working_copy
from thinmat._compress.recover.result import Recovery
from thinmat._compress.recover.saves import Saves
from thinmat._compress.recover.step import Stepper
from thinmat._compress.recover.world import World
from thinmat._compress.sampling import Writer, context_of

PASSES = 2  # over the teacher's text, under a budget of steps or tokens
WRITING_SHARE, LEAST_SHARE = 0.25, 0.25  # of a budget of time: for writing text, and for training at least
DECAY = 5.0  # of pruned masters, as a multiple of the rate; with much less, masks keep flipping
WARM_UP_STEPS = 30
STEPS_PER_MASK, MOVING_SHARE = 10, 0.8
# int4 is rounded only from here on. Scales that are chosen late, and then stay, lose the least.
INT4_FROM = 0.5
SCORES = 20  # of the held-out data, in a run
SECONDS_BETWEEN_SAVES, SAVING_SHARE = 120, 0.1
COMPILES_FROM_STEPS, COMPILES_FROM_SECONDS = {"cuda": 500}, {"cuda": 75}  # a shorter run would not gain


class Budget(NamedTuple):
    """Seconds count before tokens, and tokens before steps."""

    steps: int
    tokens: int | None
    seconds: float | None

    def steps_for(self, tokens_a_step: float) -> int:
        return self.steps if self.tokens is None else math.ceil(self.tokens / tokens_a_step)


def _schedule(step: int, steps: float, done: float) -> float:
    """The share of the rate for a step: it warms up, and falls in a straight line to zero."""
    warmth = min((step + 1) / min(WARM_UP_STEPS, steps / 10), 1)
    return float((1000 / max(steps, 10)) ** 0.3 * warmth * (1 - done))


class Run:
    def __init__(self, budget: Budget, world: World, saves: Saves, began: float) -> None:
        self.budget, self.world, self.saves, self.began = budget, world, saves, began
        self.result, self.told = Recovery(), time.monotonic()
        self.best: dict[str, torch.Tensor] = {}

    def now(self) -> float:
        """Seconds of the budget that are spent. Every process must take the same decisions by it."""
        return self.world.each(time.monotonic() - self.began)[0]

    def report(self, message: str, seconds_left: float) -> None:
        if time.monotonic() - self.told >= SECONDS_BETWEEN_LINES:
            self.told = time.monotonic()
            self.world.tell(f"{message}, {datetime.timedelta(seconds=round(max(seconds_left, 0)))} left")

    def own_text(
        self, teacher: nn.Module, tokenizer: Any, seed: int, given: feeds.ShortText | None
    ) -> feeds.Feed:
        """All of it is written first, so the teacher's cache and the optimiser never share the memory."""
        world, (rows, length) = self.world, feeds.step_size(self.world)
        length, parts = context_of(teacher, length), []
        for number in self.saves.numbers("text"):
            part, spent, self.result.writing_seconds = self.saves.read("text", number)
            parts.append(part)
        if parts:
            self.began -= spent
        seconds, wanted = self.budget.seconds, math.inf
        if seconds is None:
            steps = self.budget.steps_for(rows * length)
            wanted = rows * (math.ceil(steps / PASSES) + feeds.HELD_OUT_BATCHES)

        def share_done() -> float:
            if seconds is None:
                return sum(map(len, parts)) / wanted
            # Another round is begun only if half of it fits.
            return self.result.writing_seconds * (1 + 0.5 / max(len(parts), 1)) / (WRITING_SHARE * seconds)

        if share_done() < 1:
            is_cpu = world.device.type == "cpu"
            writing = working_copy(teacher, world.device, torch.float32 if is_cpu else None, [])
            with Writer(writing, length, tokenizer, 1000 + seed) as writer:
                most = min(world.each(writer.most_rows)) * world.size
                if is_cpu:  # a round is slow there, and can be neither cut short nor saved in part
                    most = min(most, (2 if seconds else 8) * rows)
                most, now = max(most, 2 * world.size), self.now()
                while share_done() < 1:
                    start, began = sum(map(len, parts)), now
                    left = wanted - start
                    count = most if seconds else math.ceil(left / math.ceil(left / most))
                    each = math.ceil(count / world.size)
                    own = writer.write(range(start + world.rank * each, start + (world.rank + 1) * each))
                    parts.append(torch.cat(world.each(own.int()))[:count])
                    self.result.writing_seconds += (now := self.now()) - began
                    self.saves.write("text", len(parts), (parts[-1], now, self.result.writing_seconds))
                    message = f"the teacher has written {(start + count) * length:,} tokens"
                    self.report(message, self.result.writing_seconds * (1 / share_done() - 1))
        self.result.written_tokens = sum(map(torch.numel, parts))
        if given is None:
            return feeds.from_windows(teacher, torch.cat(parts), rows, seed)
        return feeds.from_windows(teacher, given.windows, rows, seed, parts)

    def is_long(self, feed: feeds.Feed) -> bool:
        kind, seconds = self.world.device.type, self.budget.seconds
        if seconds:
            return seconds - self.now() >= COMPILES_FROM_SECONDS.get(kind, math.inf)
        return self.budget.steps_for(feeds.tokens_in(feed.examples[0])) >= COMPILES_FROM_STEPS.get(
            kind, math.inf
        )

    def _resume(self, stepper: Stepper) -> dict[str, Any]:
        if not (numbers := self.saves.numbers("state")):
            return {}
        saved = self.saves.read("state", numbers[-1])
        for tensor, values in zip(stepper.optimizer.state, saved["optimizer"], strict=True):
            tensor.copy_(values)
        stepper.optimizer.write()
        self.result, self.best = Recovery(**saved["result"]), saved["best"]
        self.began = time.monotonic() - self.result.seconds
        self.world.tell(f"resuming an interrupted run at step {self.result.steps:,}")
        return dict(saved["loop"])

    def train(self, stepper: Stepper, feed: feeds.Feed, rate: float) -> None:
        optimizer, seconds = stepper.optimizer, self.budget.seconds
        loop = self._resume(stepper)
        result = self.result
        if not loop:
            result.measure, result.curve = stepper.loss.measure, [(0, stepper.score(feed.held_out), None)]
            optimizer.use_int4(False)
            loop = {"start": self.now(), "done": 0.0, "scores": 0, "losses": []}
        steps: float = self.budget.steps_for(sum(map(feeds.tokens_in, feed.examples)) / len(feed.examples))
        saved, pause, has_saved = self.now(), 0.0, bool(result.steps)
        batches = feeds.ahead(feed, result.steps)
        while loop["done"] < 1:
            if seconds:  # the number of steps is estimated as they go
                steps = max(result.steps / loop["done"], 1) if loop["done"] else steps
            size = rate * _schedule(result.steps, steps, loop["done"])
            optimizer.rate.fill_(size)
            optimizer.shrink.fill_(max(1 - DECAY * size, 0))
            began, batch, graphs = time.monotonic(), next(batches), stepper.graph_count
            loop["losses"].append(stepper.learn(batch))
            if stepper.graph_count > graphs:  # or the run would seem short, and skip its warm-up
                loop["start"] += time.monotonic() - began
            result.steps, result.tokens = result.steps + 1, result.tokens + feeds.tokens_in(batch)
            if result.steps % STEPS_PER_MASK == 0 and loop["done"] < MOVING_SHARE:
                optimizer.move_masks()
            result.training_seconds += time.monotonic() - began
            result.seconds = now = self.now()
            was_early, spent = loop["done"] < INT4_FROM, max(now - loop["start"], 0)
            loop["done"] = (
                spent / max(seconds - loop["start"], LEAST_SHARE * seconds)
                if seconds
                else result.steps / steps
            )
            is_due = loop["done"] * SCORES >= loop["scores"] + 1 and len(loop["losses"]) >= STEPS_PER_MASK
            is_early = loop["done"] < INT4_FROM
            if was_early and (is_due or not is_early):  # a score is always of what could be kept
                optimizer.use_int4(True)
            if is_due or loop["done"] >= 1:
                self._score(stepper, feed, loop["losses"])
                if is_early:
                    optimizer.use_int4(False)
                loop |= {"scores": int(loop["done"] * SCORES), "losses": []}
            message = f"step {result.steps:,}: held-out {result.measure} {result.curve[-1][1]:.4g}"
            self.report(message, spent / loop["done"] - spent if loop["done"] else seconds or 0)
            if now - saved >= max(SECONDS_BETWEEN_SAVES, pause / SAVING_SHARE) or (
                loop["done"] >= 1 and has_saved
            ):
                state = {"optimizer": optimizer.state, "best": self.best, "loop": loop}
                self.saves.write(
                    "state", result.steps, state | {"result": dataclasses.asdict(result)}, replaces=True
                )
                saved, has_saved = self.now(), True
                pause = saved - now
        result.compiled, result.captured = stepper.is_compiled, stepper.is_captured
        result.recomputed = stepper.recomputes

    def _score(self, stepper: Stepper, feed: feeds.Feed, losses: list[float]) -> None:
        if (loss := stepper.score(feed.held_out)) < self.result.loss_after:
            self.best.clear()
            self.best = stepper.optimizer.snapshot()
        self.result.curve.append((self.result.steps, loss, sum(losses) / len(losses)))
