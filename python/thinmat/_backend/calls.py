"""How PyTorch calls modules and compiled functions, by its private names."""

import contextlib

import torch


def calls_only_forward(module: torch.nn.Module) -> bool:
    """Whether a call without gradients would run its class's `forward`, and nothing else."""
    return not forward_hooks(module) and "forward" not in module.__dict__


def forward_hooks(module: torch.nn.Module) -> list[object]:
    """Its own, and those of all modules."""
    everywhere = torch.nn.modules.module
    own = module._forward_hooks, module._forward_pre_hooks
    kinds = *own, everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks
    return [hook for kind in kinds if kind for hook in kind.values()]


def is_jit_tracing() -> bool:
    """TorchScript's tracer cannot record a fused product, whose biases are a list of optional tensors."""
    return not torch.compiler.is_compiling() and torch._C._is_tracing()


def recompiling(times: int) -> contextlib.AbstractContextManager[object]:
    """One function may be compiled this often, before PyTorch gives up and runs it eagerly."""
    config: contextlib.AbstractContextManager[object] = torch._dynamo.config.patch(recompile_limit=times)
    return config
