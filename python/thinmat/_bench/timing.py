"""Timing by the method of thinmat-bench: contenders take turns in shuffled order."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

ROUNDS = 7
LEAST_GRAPH_US = 1500  # so that the gap between two replays does not count
MOST_GRAPH_CALLS = 256
MOST_IDLE_BYTES = 2**32

# One call for each copy of the weights.
Calls = Sequence[Callable[[], object]]
# Runs once, and returns the microseconds that it took for each unit of work.
Turn = Callable[[], float]


class Timing(NamedTuple):
    us: float
    spread: float  # the interquartile range over the median


def now(device: torch.device) -> float:
    """Seconds on the wall clock, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def wall_clock(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Microseconds for each repeat."""
    start = now(device)
    for _ in range(repeats):
        work()
    return (now(device) - start) * 1e6 / repeats


def captured(work: Callable[[], object]) -> Callable[[], object]:
    """The work as a CUDA graph. It must have run once already."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def _eager_turn(calls: Calls, device: torch.device) -> Callable[[int], float]:
    rotation = itertools.cycle(calls)

    def work(count: int) -> None:
        for call in itertools.islice(rotation, count):
            call()

    def turn(count: int) -> float:
        work(1)
        return wall_clock(functools.partial(work, count), device) / count

    return turn


@functools.cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """There is one, since PyTorch keeps apart the freed memory of each stream."""
    return torch.cuda.Stream(device)


def _replayed(calls: Calls, length: int) -> Callable[[int], float]:
    """Captures `length` calls on the current stream."""
    # A capture cannot take back the memory of earlier graphs, which a long run would fill the card with.
    if torch.cuda.memory_reserved() > 2 * torch.cuda.memory_allocated() + MOST_IDLE_BYTES:
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in itertools.islice(itertools.cycle(calls), length):
            call()
    finally:
        graph.capture_end()

    def turn(count: int) -> float:
        replays = math.ceil(count / length)
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3 / (replays * length)

    return turn


def _graph_turn(calls: Calls, device: torch.device) -> Callable[[int], float]:
    """The graph goes through the copies as often as it must to last LEAST_GRAPH_US."""
    stream = _capturing_stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()  # a library sets itself up for a stream, which a capture would forbid
        turn = _replayed(calls, len(calls))
        rotations = math.ceil(min(LEAST_GRAPH_US / turn(1), MOST_GRAPH_CALLS) / len(calls))
        return turn if rotations == 1 else _replayed(calls, rotations * len(calls))


def side_by_side(
    contenders: Mapping[str, Calls], device: torch.device, milliseconds: float, *, eager: bool = False
) -> dict[str, Timing]:
    """Microseconds a call: on a GPU from CUDA-graph replays, unless `eager` asks for the wall clock."""
    make_turn = _eager_turn if eager or device.type == "cpu" else _graph_turn
    turns = {name: make_turn(calls, device) for name, calls in contenders.items()}
    turn_us = milliseconds * 1e3 / ROUNDS

    def count_for(turn: Callable[[int], float]) -> int:
        return 1 if turn(1) > turn_us else math.ceil(turn_us / turn(4))

    return take_turns({name: functools.partial(turn, count_for(turn)) for name, turn in turns.items()})


def take_turns(
    turns: Mapping[str, Turn], rounds: int | None = None, seconds: float = math.inf
) -> dict[str, Timing]:
    """It stops early after `seconds`, once there are three samples of each."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    shuffler, start = random.Random(1), time.monotonic()
    for done in range(1, (rounds or ROUNDS) + 1):
        for name in shuffler.sample(list(turns), len(turns)):
            samples[name].append(turns[name]())
        if done >= 3 and time.monotonic() - start > seconds:
            break
    quartiles = {name: statistics.quantiles(values) for name, values in samples.items()}
    return {name: Timing(median, (high - low) / median) for name, (low, median, high) in quartiles.items()}
