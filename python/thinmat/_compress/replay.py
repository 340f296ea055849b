"""Running a model one block at a time, with no knowledge of its architecture.

The model's own forward pass says what each block is called with, and the replay repeats those calls.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from thinmat._backend.private import tree_map_only
from thinmat._compress.batches import Batch, device_of, moved, real_tokens, run_batch
from thinmat._models.survey import is_linear


class Enough(Exception):
    """Ends a forward pass that has shown all that was wanted of it."""


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """A transformer's blocks, by name: its heaviest list of layered modules. Any other model is one block."""
    stacks = {
        name: stack
        for name, stack in model.named_modules()
        if isinstance(stack, nn.ModuleList) and any(is_linear(each) for b in stack for each in b.modules())
    }
    if not stacks or not hasattr(model, "config"):
        return {"": model}
    name = max(stacks, key=lambda name: sum(each.numel() for each in stacks[name].parameters()))
    return {f"{name}.{index}": block for index, block in enumerate(stacks[name])}


@contextlib.contextmanager
def visiting(module: nn.Module, device: torch.device) -> Iterator[None]:
    home = device_of(module)
    try:
        module.to(device)
        yield
    finally:
        module.to(home)


@contextlib.contextmanager
def intercepted(modules: Iterable[nn.Module], replacement: Callable[..., Any]) -> Iterator[None]:
    """Each module's forward becomes replacement(index, its forward, *arguments)."""
    with contextlib.ExitStack() as undo:
        for index, module in enumerate(modules):
            if "forward" in vars(module):
                undo.callback(setattr, module, "forward", module.forward)
            else:
                undo.callback(delattr, module, "forward")
            module.forward = functools.partial(replacement, index, module.forward)
        yield


def _run_on(
    device: torch.device, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """The module and its result then go back to where it was."""
    home = device_of(module)
    with visiting(module, device):
        return moved(forward(*moved(args, device), **moved(kwargs, device)), home)


def streamed(modules: Sequence[nn.Module], device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Each module is on the device only while it runs."""

    def visit(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _run_on(device, modules[index], forward, args, kwargs)

    return intercepted(modules, visit)


def hidden_of(output: Any) -> torch.Tensor:
    """Blocks return their hidden state alone, or first of several things."""
    if isinstance(output, Mapping):
        output = list(output.values())
    hidden = output[0] if isinstance(output, tuple | list) and output else output
    if not isinstance(hidden, torch.Tensor):
        raise TypeError(f"a block returned a {type(hidden).__name__}; expected a tensor, alone or first")
    return hidden


class Call(NamedTuple):
    """A block's arguments, less the hidden state, which comes first or is the keyword `key`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: str | None


class Replay:
    """`inputs` has the first block's hidden state for each batch, on `device`."""

    def __init__(self, model: nn.Module, batches: Sequence[Batch], device: torch.device | None) -> None:
        found = find_blocks(model)
        self.names, self.blocks = list(found), list(found.values())
        self.devices = [device or device_of(block) for block in self.blocks]
        self.inputs: list[torch.Tensor] = []
        self._model, self._batches = model, batches
        self._calls: list[list[Call]] = [[] for _ in self.blocks]
        outputs = self._run_whole()
        self._record(outputs)
        self._check(outputs)

    def run(
        self, index: int, batch: int, hidden: torch.Tensor, stand_in: nn.Module | None = None
    ) -> torch.Tensor:
        """One block's output. The caller has brought the block to its device."""
        call, device = self._calls[index][batch], self.devices[index]
        block = self.blocks[index] if stand_in is None else stand_in
        args, kwargs = moved((call.args, call.kwargs), device)
        hidden = hidden.to(device, copy=True)  # some blocks add to it in place
        if call.key is not None:
            return hidden_of(block(*args, **kwargs, **{call.key: hidden}))
        return hidden_of(block(hidden, *args, **kwargs))

    def tokens_of(self, batch: int, x: torch.Tensor) -> torch.Tensor:
        return real_tokens(x, self._batches[batch])

    def _forward(self, batch: Batch) -> None:
        has_cache = hasattr(getattr(self._model, "config", None), "use_cache")
        with contextlib.suppress(Enough):
            run_batch(self._model, batch, **{"use_cache": False} if has_cache else {})

    def _run_whole(self) -> list[Any]:
        """Each block's output for the first batch, as the model itself computes it."""
        outputs: list[Any] = []
        order: list[int] = []

        def observe(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = _run_on(self.devices[index], self.blocks[index], forward, args, kwargs)
            order.append(index)
            outputs.append(tree_map_only(torch.Tensor, torch.clone, output))
            if index == len(self.blocks) - 1:
                raise Enough
            return output

        with intercepted(self.blocks, observe):
            self._forward(self._batches[0])
        if order != list(range(len(self.blocks))):
            raise ValueError("this model does not run its blocks once each, in order; use method='magnitude'")
        return outputs

    def _record(self, outputs: list[Any]) -> None:
        """Runs the model with blocks that only note their arguments, and pass their input on."""

        def note(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            key = (
                None
                if args
                else next((n for n in inspect.signature(forward).parameters if n in kwargs), None)
            )
            hidden = args[0] if args else kwargs.pop(key or "")
            self._calls[index].append(Call(args[1:], kwargs, key))
            if index == 0:
                self.inputs.append(hidden.to(self.devices[0], copy=True))
            if index == len(self.blocks) - 1:
                raise Enough
            return hidden if isinstance(outputs[index], torch.Tensor) else (hidden, *outputs[index][1:])

        with intercepted(self.blocks, note):
            for batch in self._batches:
                self._forward(batch)

    def _check(self, outputs: list[Any]) -> None:
        hidden = self.inputs[0]
        for index, name in enumerate(self.names):
            with visiting(self.blocks[index], self.devices[index]):
                hidden = self.run(index, 0, hidden)
            expected = hidden_of(outputs[index]).to(hidden.device)
            if not expected.isfinite().all():
                return  # calibration stops at the layer that this reaches, and names it
            allowed = max(1e-4, torch.finfo(hidden.dtype).eps) * expected.float().norm()
            if hidden.shape != expected.shape or not (hidden - expected).float().norm() <= allowed:
                raise ValueError(
                    f"{name or 'the model'} gives another result alone than inside the model, "
                    "so it cannot be calibrated block by block; use method='magnitude'"
                )
            hidden = expected
