"""The order in which calibration takes a model's blocks, learnt from the model's own forward pass."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from thinmat._backend.devices import keeping_random_state
from thinmat._compress.batches import Batch, calibrating, tensors_in, tensors_of
from thinmat._compress.passes import Call, Key, Pass, Route, Runner
from thinmat._compress.replay import Enough, count_layers, find_parts, visiting

Value = TypeVar("Value")


def gathered(value: Value, group: "dist.ProcessGroup | None") -> list[Value]:
    """Each process's value."""
    values = [value] * (1 if group is None else dist.get_world_size(group))
    if group is not None:
        dist.all_gather_object(values, value, group=group)
    return values


def _kind_of(batch: Batch) -> frozenset[str]:
    """Batches with other arguments may take another route: those with pictures pass a vision tower."""
    return (
        frozenset(name for name in batch if batch[name] is not None)
        if isinstance(batch, Mapping)
        else frozenset()
    )


def _merged(orders: Sequence[Sequence[str]]) -> list[str]:
    merged: list[str] = []
    for order in orders:
        at = len(merged)
        for name in reversed(order):
            if name not in merged:
                merged.insert(at, name)
            at = merged.index(name)
    return merged


def _digest(call: Call) -> float:
    tensors = tensors_in((call.args, call.kwargs))
    return sum(float(each.abs().float().clamp(max=1e4).sum()) for each in tensors if each.dtype != torch.bool)


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    size = expected.float().norm()
    if actual.shape != expected.shape:
        return False
    allowed = max(1e-4, 2 * torch.finfo(expected.dtype).eps) * size
    # Calibration stops at the layer that a NaN reaches, and names it.
    return not size.isfinite() or bool((actual - expected).float().norm() <= allowed)


class Schedule:
    """`blocks` are the parts that have linear layers, in order, up to the last that has one of `layers`."""

    def __init__(self, runner: Runner, batches: Sequence[Batch], layers: Collection[nn.Module]) -> None:
        self.runner, self.batches, self.layers = runner, batches, set(layers)
        self.routes: dict[frozenset[str], Route] = {}
        self.blocks: list[nn.Module] = []

    def start(self, count: int | None = None) -> list[Pass]:
        """Passes of the first batches, each waiting at its first block."""
        passes = [self._pass(number) for number in range(len(self.batches))[:count]]
        self.advance(passes, -1)
        return passes

    def advance(self, passes: Sequence[Pass], index: int) -> None:
        """Takes them through the block, and on to their next."""
        pending = set(self.blocks[index + 1 :])
        for each in passes:
            if each.waiting is None or each.waiting.key[0] not in pending:
                each.advance(pending)

    def _pass(self, number: int) -> Pass:
        batch = self.batches[number]
        return Pass(self.runner, batch, number, self.routes.setdefault(_kind_of(batch), Route()))

    def learn(self, group: "dist.ProcessGroup | None") -> bool:
        """Whether the blocks give the same results one at a time as they do inside the model."""
        is_faithful = True
        for number, batch in enumerate(self.batches):
            if is_faithful and _kind_of(batch) not in self.routes:
                is_faithful = self._learn_route(number)
        names = {module: name for name, module in self.runner.model.named_modules()}
        called = [dict.fromkeys(part for part, _ in route.keys) for route in self.routes.values()]
        orders = [[names[part] for part in parts if count_layers(part)] for parts in called]
        verdicts, all_orders = zip(*gathered((is_faithful, orders), group), strict=True)
        self.blocks = list(map(self.runner.model.get_submodule, _merged([*itertools.chain(*all_orders)])))
        self.runner.parts = list(dict.fromkeys(itertools.chain(*called)))
        return all(verdicts)

    def _learn_route(self, number: int) -> bool:
        whole, digests = self._pass(number), dict[Key, float]()
        whole.run(lambda call: digests.update({call.key: _digest(call)}))
        keys = whole.route.keys = list(digests)
        while keys and self.layers.isdisjoint(keys[-1][0].modules()):
            del whole.answers[keys.pop()]
        if self.runner.parts == [self.runner.model]:
            return True
        for key, following in itertools.pairwise(keys):
            if count_layers(key[0]) and count_layers(following[0]):
                with contextlib.suppress(Exception):  # the model checks its values, so this one is kept
                    whole.route.readers[key] = self._readers_of(key, whole, digests)
        try:
            return self._replays(whole)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # of any kind, where a part leaves something behind for a later one
            return False

    def _readers_of(self, key: Key, whole: Pass, digests: Mapping[Key, float]) -> set[Key]:
        """The calls whose arguments change when this one's output is lost."""
        trial, readers = whole.fork(), set()
        trial.answers[key] = self.runner.forgotten(whole.answers[key])
        later = set(whole.route.keys[whole.route.keys.index(key) + 1 :])

        def compare(call: Call) -> None:
            if call.key in later and not math.isclose(_digest(call), digests[call.key], rel_tol=1e-6):
                readers.add(call.key)
            if call.key == whole.route.keys[-1]:
                raise Enough

        trial.run(compare)
        return readers

    def _replays(self, whole: Pass) -> bool:
        """Another batch goes along, since a model might keep a batch's state in its modules."""
        keys, ours = whole.route.keys, self._pass(whole.number)
        others = [each for each, batch in enumerate(self.batches) if _kind_of(batch) == _kind_of(ours.batch)]
        passes = [ours, *map(self._pass, others[1:2])]
        pending = {part for part, _ in keys if count_layers(part)}
        for key in keys:
            if key[0] in pending:
                for each in passes:
                    each.advance(pending)
                if ours.waiting is None or ours.waiting.key != key:
                    return False
                with visiting(key[0], self.runner.device):
                    outputs = self.runner.repeat(ours.waiting)
                expected = filter(torch.is_floating_point, tensors_in(whole.answers[key].output))
                if not all(itertools.starmap(_is_close, zip(outputs, expected, strict=True))):
                    return False
                ours.answers[key] = whole.answers[key]  # so that rounding does not add up
                pending.remove(key[0])
        return True


@contextlib.contextmanager
def scheduled(
    model: nn.Module,
    batches: Sequence[Batch],
    layers: Collection[nn.Module],
    device: torch.device | None,
    group: "dist.ProcessGroup | None",
) -> Iterator[Schedule]:
    """All but the members of stacks is on `device` meanwhile. A model that cannot be cut is one block."""
    parts = find_parts(model)
    # A model may call a part's children without calling the part. The outermost call counts.
    inner = (each for part in parts for each in part.modules())
    callable_parts = [each for each in dict.fromkeys(inner) if next(tensors_of(each), None) is not None]
    runner = Runner(model, callable_parts or [model], device)
    with (
        calibrating(model),
        keeping_random_state(runner.place),
        visiting(model, device, but=[part for part, is_in_stack in parts.items() if is_in_stack]),
    ):
        schedule = Schedule(runner, batches, layers)
        if schedule.learn(group):
            runner.parts = list(dict.fromkeys([*runner.parts, *parts]))  # a later batch may reach more
        else:
            schedule = Schedule(Runner(model, [model], device), batches, layers)
            schedule.learn(group)
        yield schedule
