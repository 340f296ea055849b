"""How PyTorch calls modules and compiled functions, by its private names."""

import contextlib

import torch


def calls_only_forward(module: torch.nn.Module) -> bool:
    """Whether a call without gradients would run its class's `forward`, and nothing else."""
    return not has_forward_hooks(module) and "forward" not in module.__dict__


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those of all modules."""
    everywhere = torch.nn.modules.module
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)


def recompiling(times: int) -> contextlib.AbstractContextManager[object]:
    """One function may be compiled this often, before PyTorch gives up and runs it eagerly."""
    config: contextlib.AbstractContextManager[object] = torch._dynamo.config.patch(recompile_limit=times)
    return config
