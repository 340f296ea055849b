"""Private names of PyTorch, for other folders. runtime.py and autocast.py have those of a call's hot path."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import DisableTorchFunctionSubclass as without_torch_function
from torch.utils._pytree import tree_leaves, tree_map_only

from thinmat._backend.imports import after_import

__all__ = ["tree_leaves", "tree_map_only", "without_torch_function"]

Function = TypeVar("Function", bound=Callable[..., Any])

make_wrapper_subclass = torch.Tensor._make_wrapper_subclass

# What the benchmark compares with.
dense_fp8_product, prune_in_tiles = torch._scaled_mm, torch._sparse_semi_structured_tile
cusparselt_compress, cusparselt_product = torch._cslt_compress, torch._cslt_sparse_mm


def cusparselt_search(*arguments: Any) -> Any:
    return torch._C._cusparselt.mm_search(*arguments)  # type: ignore[attr-defined]


def has_hooks(module: torch.nn.Module) -> bool:
    """They stay behind when a module is swapped for another."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def own_parameter(module: torch.nn.Module, name: str) -> torch.nn.Parameter | None:
    """None if the module computes that attribute, as under a parametrization."""
    held = module._parameters  # a ScriptModule's has no `get`
    return held[name] if name in held else None  # noqa: SIM401


def move_own_tensors(module: torch.nn.Module, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """As `to` does, but its children stay where they are."""
    module._apply(move, recurse=False)  # type: ignore[no-untyped-call]


def hide_from_ddp(model: torch.nn.Module, names: set[str]) -> None:
    ignored = sorted({*names, *getattr(model, "_ddp_params_and_buffers_to_ignore", ())})
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)  # type: ignore[no-untyped-call]


def constant_when_compiled(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@functools.cache
def hide_from_compiler(kind: type) -> None:
    """Makes torch.compile, whenever it is loaded, take a tensor subclass for an ordinary object."""
    after_import("torch._dynamo.config", lambda config: config.nontraceable_tensor_subclasses.add(kind))


def is_saved(module: torch.nn.Module, buffer: str) -> bool:
    """Whether a state dict holds the buffer."""
    return buffer not in module._non_persistent_buffers_set


def keeps_its_address(tensor: torch.Tensor) -> torch.Tensor:
    """mark_static_address, without importing the compiler, whose CUDA graphs may then update the tensor."""
    if not torch.compiler.is_compiling():
        tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return tensor
