"""Finding a model's blocks with no knowledge of its architecture, moving them, and standing in for them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from thinmat._backend.private import move_own_tensors
from thinmat._compress.batches import device_of, moved, tensors_of
from thinmat._nn.kinds import is_linear
from thinmat._nn.stacks import stack_names

STACKS = nn.ModuleList | nn.Sequential | nn.ModuleDict
LAYERS_IN_A_BLOCK = 4  # attention and an MLP have at least this many, and an expert has fewer


class Enough(Exception):
    """Ends a forward pass that has shown all that was wanted of it."""


def count_layers(module: nn.Module) -> int:
    return sum(is_linear(each) + len(stack_names(each)) for each in module.modules())


def _holds_blocks(module: nn.Module, is_in_stack: bool) -> bool:
    """A member of a stack is a block, unless it stacks blocks itself, as a stage of Swin or a U-Net does."""
    for stack in module.modules():
        if isinstance(stack, STACKS):
            least = LAYERS_IN_A_BLOCK if is_in_stack else 1
            kinds = [type(each) for each in stack.children() if count_layers(each) >= least]
            if len(kinds) > (len(set(kinds)) if is_in_stack else 0):
                return True
    return False


def find_parts(module: nn.Module, is_in_stack: bool = False) -> dict[nn.Module, bool]:
    """Cuts a model into the members of its stacks (True), and the modules around those (False)."""
    parts: dict[nn.Module, bool] = {}
    is_in_stack = is_in_stack or isinstance(module, STACKS)
    for child in module.children():
        if _holds_blocks(child, is_in_stack):
            parts |= find_parts(child, is_in_stack)
        elif next(tensors_of(child), None) is not None:
            parts[child] = is_in_stack and count_layers(child) > 0
    return parts


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of its stacks that have several layers, by name. A model with none is one block."""
    blocks = {part for part, is_member in find_parts(model).items() if is_member and count_layers(part) > 1}
    return {name: each for name, each in model.named_modules() if each in blocks} or {"": model}


@contextlib.contextmanager
def visiting(module: nn.Module, device: torch.device | None, but: Iterable[nn.Module] = ()) -> Iterator[None]:
    """The module is on the device, if there is one. Afterwards each of its parts is back where it was."""
    staying = {each for part in but for each in part.modules()}
    homes = {
        each: tensor.device
        for each in (module.modules() if device else ())
        if each not in staying and (tensor := next(tensors_of(each, recurse=False), None)) is not None
    }
    originals: dict[int, torch.Tensor] = {}  # by the address of the copy

    def send(tensor: torch.Tensor) -> torch.Tensor:
        sent = tensor.to(device)
        if (
            sent.device != tensor.device
            and type(sent) is torch.Tensor
            and not sent.is_sparse
            and sent.numel()
        ):
            originals[sent.data_ptr()] = tensor.detach()
        return sent

    def fetch(home: torch.device, tensor: torch.Tensor) -> torch.Tensor:
        """An original may be mapped from a file, so one that is still right takes no more host memory."""
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_sparse
        old = originals.pop(tensor.data_ptr(), None) if is_plain and tensor.device != home else None
        is_same = old is not None and old.dtype == tensor.dtype and old.to(tensor.device).equal(tensor)
        return old if old is not None and is_same else tensor.to(home)

    try:
        for each in homes:
            move_own_tensors(each, send)
        yield
    finally:
        for each, home in homes.items():
            move_own_tensors(each, functools.partial(fetch, home))


@contextlib.contextmanager
def intercepted(modules: Iterable[nn.Module], replacement: Callable[..., Any]) -> Iterator[None]:
    """Each module's forward becomes replacement(index, its forward, *arguments)."""
    with contextlib.ExitStack() as undo:
        for index, module in enumerate(modules):
            if "forward" in vars(module):
                undo.callback(setattr, module, "forward", module.forward)
            else:
                undo.callback(delattr, module, "forward")
            stand_in = functools.partial(replacement, index, module.forward)
            module.forward = functools.update_wrapper(stand_in, module.forward)  # some parents inspect it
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
