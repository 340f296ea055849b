"""What each weight matrix of a model is for, judged by its place and by the names that the field uses."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from thinmat._models.fusion import original_class
from thinmat._nn.kinds import is_linear
from thinmat._nn.stacks import bias_of, stack_names, stacks_in

# Why a matrix stays dense. The first four are linear layers, which a user may name all the same.
REASONS = {
    "head": "it is the output head",
    "router": "it is a router",
    "embedding": "it is an embedding",
    "adapter": "it is an adapter",
    "experts": "its module multiplies the experts in a way of its own",
    "convolution": "it is a convolution",
    "other": "it belongs to no linear layer",
}

_HEAD = re.compile(r"(.*_)?(heads?|classifier|predictor)\d*|score|qa_outputs|pooler|logits(_.*)?|proj_out")
_ADAPTER = re.compile(r"(.*_)?(lora|adapters?)(_.*)?", re.IGNORECASE)
_ROUTER = re.compile(r"(.*_)?router(_.*)?")
_GATE = re.compile(r"(.*_)?(gate|gating)(_network)?")
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d

Path = list[tuple[nn.Module, str]]  # each module above a weight, with the name of its next step down


def linear_roles(model: nn.Module) -> dict[str, str]:
    """By full name: "linear", or one of the first four in REASONS."""
    modules = dict(model.named_modules(remove_duplicate=False))
    heads = set()
    for each in modules.values():
        if hasattr(type(each), "get_output_embeddings"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                heads.add(each.get_output_embeddings())  # type: ignore[operator]
    roles = {}
    for name in (name for name, each in modules.items() if is_linear(each)):
        path = _path(modules, name)
        if _is_adapter(path):
            roles[name] = "adapter"
        elif heads & {modules[name], *(owner for owner, _ in path[-1:])}:  # an adapter may wrap the head
            roles[name] = "head"
        else:
            roles[name] = "router" if _is_router(path) else _role_outside_blocks(path) or "linear"
    return roles


def other_matrices(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, str]]:
    """The name, the parameter and the role of each matrix outside linear layers and stacks of experts."""
    modules = dict(model.named_modules(remove_duplicate=False))
    linear = {id(each) for layer in filter(is_linear, modules.values()) for each in layer.parameters()}
    stacked = {id(stack.weight) for stack in stacks_in(model).values()}
    stacked |= {id(bias_of(each, name)) for each in modules.values() for name in stack_names(each)}
    for name, weight in model.named_parameters():
        if id(weight) in linear or id(weight) in stacked or isinstance(weight, nn.UninitializedParameter):
            continue
        if sum(size > 1 for size in weight.shape) < 2:
            continue
        path = _path(modules, name)
        if any(isinstance(owner, _CONVOLUTIONS) for owner, _ in path):
            yield name, weight, "convolution"
        elif _is_adapter(path):
            yield name, weight, "adapter"
        elif "expert" in f"{name} {type(path[-1][0]).__name__}".lower() and weight.dim() == 3:
            yield name, weight, "experts"
        elif _is_router(path):
            yield name, weight, "router"
        else:
            is_embedding = isinstance(path[-1][0], nn.Embedding | nn.EmbeddingBag) or "embed" in name
            yield name, weight, "embedding" if is_embedding else "other"


def _path(modules: dict[str, nn.Module], name: str) -> Path:
    steps = name.split(".") if name else []
    return [(modules[".".join(steps[:at])], step) for at, step in enumerate(steps)]


def _is_adapter(path: Path) -> bool:
    # peft's layers list their adapters. A name counts only near the layer, as a whole model may have it.
    return any(step in getattr(type(owner), "adapter_layer_names", ()) for owner, step in path) or any(
        _ADAPTER.fullmatch(step) for _, step in path[-2:]
    )


def _is_router(path: Path) -> bool:
    """Plain MLPs have gates too, so a gate is a router only beside experts."""
    return any(
        _ROUTER.fullmatch(step)
        or (_GATE.fullmatch(step) and any("expert" in name for name in (*owner._modules, *owner._parameters)))
        for owner, step in path[-3:]
    )


def _is_block(owner: nn.Module, step: str) -> bool:
    kind = original_class(owner._modules[step])
    has_twin = (original_class(each) is kind for name, each in owner._modules.items() if name != step)
    return (
        step.isdigit() and kind is not nn.ModuleDict and (isinstance(owner, nn.ModuleList) or any(has_twin))
    )


def _role_outside_blocks(path: Path) -> str | None:
    """A model begins with embeddings and ends in heads. Between them lie its numbered blocks."""
    role = None
    owner: Any
    for at, (owner, step) in enumerate(path):
        base = getattr(type(owner), "base_model_prefix", None)
        if at < len(path) - 1 and path[at + 1][1] != "base_layer" and _is_block(owner, step):
            role = "block"
        elif base is not None and at:  # a whole model, perhaps within a list
            role = None
        if role == "block":
            continue
        if "embed" in step:
            role = "embedding"
        elif _HEAD.fullmatch(step) or (base in owner._modules and step != base):
            role = "head"
    return None if role == "block" else role
