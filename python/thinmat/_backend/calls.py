"""How PyTorch calls modules and compiled functions, by its private names."""

import contextlib
from typing import Any

import torch

_compiler: Any = torch.compiler
_HAS_FLAG = hasattr(_compiler, "_is_exporting_flag")


def calls_only_forward(module: torch.nn.Module) -> bool:
    """Whether a call without gradients would run its class's `forward`, and nothing else."""
    return not forward_hooks(module) and "forward" not in module.__dict__


def forward_hooks(module: torch.nn.Module) -> list[object]:
    """Its own, and those of all modules."""
    everywhere = torch.nn.modules.module
    own = module._forward_hooks, module._forward_pre_hooks
    kinds = *own, everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks
    return [hook for kind in kinds if kind for hook in kind.values()]


def is_exporting() -> bool:
    """By torch.export or TorchScript's tracer, whose programs may be asked for gradients later."""
    if not torch.compiler.is_compiling():
        return torch._C._is_tracing()
    # Where PyTorch still has the flag, its public function may be true under torch.compile too.
    return _compiler._is_exporting_flag if _HAS_FLAG else _compiler.is_exporting()  # type: ignore[no-any-return]


def recompiling(times: int) -> contextlib.AbstractContextManager[object]:
    """One function may be compiled this often, before PyTorch gives up and runs it eagerly."""
    config: contextlib.AbstractContextManager[object] = torch._dynamo.config.patch(recompile_limit=times)
    return config
