"""A forward pass that waits at a block, and later goes on.

To go on, the model's own forward runs again from its start, and each part that has run already answers from
memory. So whatever a model does between its blocks is done by its own code.
"""

import contextlib
import copy
import dataclasses
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Collection, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from thinmat._compress.batches import Batch, device_of, moved, run_batch, tensors_in
from thinmat._compress.replay import Enough, intercepted, visiting

Key = tuple[nn.Module, int]  # a part, and how often the pass has called it before


class Call(NamedTuple):
    key: Key
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    batch: Batch
    seed: int


class Answer(NamedTuple):
    output: Any
    # By argument, the lists and dicts that the call filled, as with shared keys.
    effects: dict[int | str, Any]
    is_forgotten: bool = False


@dataclasses.dataclass
class Route:
    """The calls that one kind of batch makes, and for some of them, the later ones that need their output."""

    keys: list[Key] = dataclasses.field(default_factory=list)
    readers: dict[Key, set[Key]] = dataclasses.field(default_factory=dict)


class Runner:
    """Runs a model's parts on `device`, or without one where they are."""

    def __init__(self, model: nn.Module, parts: Sequence[nn.Module], device: torch.device | None) -> None:
        self.model, self.parts, self.device = model, parts, device
        self.place = device or device_of(model)
        self._modules = {id(each): each for each in model.modules()}

    def copied(self, tree: Any, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Any:
        """Parts and the code between them may both write to what they are given."""
        tensors = {id(each): each for each in tensors_in(tree)}
        return copy.deepcopy(tree, self._modules | {at: change(each) for at, each in tensors.items()})

    def forgotten(self, answer: Answer) -> Answer:
        """Only its shapes are left, filled with NaN, so that a use of it cannot go unnoticed."""

        def hollow(x: torch.Tensor) -> torch.Tensor:
            return x.new_full((), torch.nan).expand_as(x) if x.is_floating_point() else x

        return Answer(self.copied(answer.output, hollow), answer.effects, is_forgotten=True)

    def reseed(self, seed: int) -> None:
        """Some models draw random numbers even in evaluation, and must draw the same ones each time."""
        torch.default_generator.manual_seed(seed)
        if self.place.type == "cuda":
            with torch.cuda.device(self.place):
                torch.cuda.manual_seed(seed)

    def _compute(self, call: Call, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.reseed(call.seed)
        if self.device and any(each.device != self.device for each in tensors_in((args, kwargs))):
            args, kwargs = moved((args, kwargs), self.device)
        return forward(*args, **kwargs)

    def repeat(self, call: Call) -> list[torch.Tensor]:
        """The floating-point outputs of a call, which is left as it was. Its part is on the device."""
        output = self._compute(call, call.key[0].forward, *self.copied((call.args, call.kwargs)))
        return [each for each in tensors_in(output) if each.is_floating_point()]

    def answer(self, call: Call, forward: Callable[..., Any]) -> Answer:
        holders = {at: each for at, each in _by_place(call) if isinstance(each, list | MutableMapping)}
        before = {at: _contents(each) for at, each in holders.items()}
        with visiting(call.key[0], self.device):
            output = self._compute(call, forward, call.args, call.kwargs)
        effects = {
            at: copy.copy(each)
            for at, each in holders.items()
            if len(now := _contents(each)) != len(before[at]) or any(map(operator.is_not, now, before[at]))
        }
        return Answer(self.copied(output), effects)


def _by_place(call: Call) -> list[tuple[int | str, Any]]:
    return [*enumerate(call.args), *call.kwargs.items()]


def _contents(holder: Any) -> list[Any]:
    return list(holder if isinstance(holder, list) else holder.values())


class Pass:
    """One batch on its way through the model."""

    def __init__(self, runner: Runner, batch: Batch, number: int, route: Route) -> None:
        self.runner, self.batch, self.number, self.route = runner, batch, number, route
        self.answers: dict[Key, Answer] = {}
        self.waiting: Call | None = None
        self._lent: dict[int, torch.Tensor] = {}  # the original of each copy that is alive, by its id
        self._hollow: dict[object, torch.Tensor] = {}

    def fork(self) -> "Pass":
        twin = Pass(self.runner, self.batch, self.number, self.route)
        twin.answers, twin.waiting = dict(self.answers), self.waiting
        return twin

    def run(self, see: Callable[[Call], None]) -> None:
        """Shows each call to `see` before it is answered. That may end the run by raising Enough."""
        runner, counts, is_inside = self.runner, Counter[nn.Module](), False

        def stand_in(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if is_inside:
                return forward(*args, **kwargs)
            part, seed = runner.parts[index], (self.number << 16) + 2 * counts.total() + 1
            call = Call((part, counts[part]), args, kwargs, self.batch, seed)
            counts[part] += 1
            see(call)
            if call.key not in self.answers:
                is_inside = True
                self.answers[call.key] = runner.answer(call, forward)
                is_inside = False
            runner.reseed(seed + 1)
            return self._recite(self.answers[call.key], call)

        runner.reseed(self.number << 16)
        try:
            with intercepted(runner.parts, stand_in), contextlib.suppress(Enough):
                run_batch(runner.model, runner.copied(self.batch), runner.place)
        finally:
            self._lent.clear()
            self._hollow.clear()

    def _recite(self, answer: Answer, call: Call) -> Any:
        for at, contents in answer.effects.items():
            holder = dict(_by_place(call))[at]
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(contents)

        def lend(x: torch.Tensor) -> torch.Tensor:
            if answer.is_forgotten and x.is_floating_point():
                if (kind := (x.shape, x.dtype, x.device)) not in self._hollow:
                    self._hollow[kind] = x.clone()
                return self._hollow[kind]
            lent = x.clone()
            self._lent[id(lent)] = x
            weakref.finalize(lent, self._lent.pop, id(lent), None)
            return lent

        return self.runner.copied(answer.output, lend)

    def _kept(self, call: Call) -> Call:
        """An argument that is still an earlier output shares its memory."""

        def keep(x: torch.Tensor) -> torch.Tensor:
            original = self._lent.get(id(x))
            return original if original is not None and x.equal(original) else x.clone()

        args, kwargs = self.runner.copied((call.args, call.kwargs), keep)
        return call._replace(args=args, kwargs=kwargs)

    def advance(self, pending: Collection[nn.Module]) -> None:
        """Goes on until it comes to one of these parts."""

        def wait(call: Call) -> None:
            if call.key not in self.answers and call.key[0] in pending:
                self.waiting = self._kept(call)
                raise Enough

        self.waiting = None
        if any(part in pending for part, _ in self.route.keys):
            self.run(wait)
        if self.waiting is None:
            self.answers.clear()
        for key, answer in self.answers.items():
            readers = self.route.readers.get(key)
            if not answer.is_forgotten and readers is not None and readers <= self.answers.keys():
                self.answers[key] = self.runner.forgotten(answer)

    def calls_of(self, part: nn.Module) -> list[Call]:
        """Those that it has yet to make, if it waits there. A model may run one block many times."""
        if self.waiting is None or self.waiting.key[0] is not part:
            return []
        if (part, 1) not in self.route.keys:
            return [self.waiting]
        calls, scout = [], self.fork()

        def note(call: Call) -> None:
            if call.key[0] is part:
                calls.append(scout._kept(call))
                if (part, call.key[1] + 1) not in self.route.keys:
                    raise Enough

        scout.run(note)
        return calls
