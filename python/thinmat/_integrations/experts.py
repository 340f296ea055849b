"""The function with which transformers runs packed experts (docs/guides/experts.md)."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from thinmat._backend.calls import calls_only_forward
from thinmat._backend.imports import after_import
from thinmat._models.experts import IMPLEMENTATION
from thinmat._nn.grouped import GroupedLinear
from thinmat._nn.stacks import activated, bias_of, dense_stack_product, experts_of_rows, stack_names
from thinmat._ops.experts import expert_mlp, expert_mlp_of_fields
from thinmat._ops.routing import combine_tokens, sort_tokens


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    routed = hidden_states, top_k_index, top_k_weights
    up, down = (getattr(module, name) for name in stack_names(module))
    is_plain = all(isinstance(each, GroupedLinear) and calls_only_forward(each) for each in (up, down))
    if not is_plain or getattr(module, "has_post_expert_norm", False):
        return _step_by_step(module, *routed)
    up_bias, down_bias = (bias_of(module, name) for name in stack_names(module))
    function, activation = getattr(module, "_fused_activation", (None, None))
    if activation is None or function is not module.act_fn:
        activation = functools.partial(activated, module)
    if torch.compiler.is_dynamo_compiling() and not torch.is_grad_enabled():
        fields = up._fields(), down._fields()
        return expert_mlp_of_fields(*routed, *fields, up_bias, down_bias, activation, module.has_gate)
    return expert_mlp(
        *routed, up.weight, down.weight, up_bias, down_bias, activation=activation, gated=module.has_gate
    )


def _step_by_step(module: Any, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
    """For a dense stack, a stack with hooks, or a norm after each expert."""
    up, down = stack_names(module)
    first = getattr(module, up)
    count = getattr(first, "weight", first).shape[0]
    rows, offsets, places = sort_tokens(x, expert_ids, count)

    def product(name: str, rows: Tensor) -> Any:
        stack, bias = getattr(module, name), bias_of(module, name)
        if isinstance(stack, nn.Module):
            return stack(rows, offsets, bias)
        return dense_stack_product(rows, stack.mT if module.is_transposed else stack, offsets, bias)

    rows = product(down, activated(module, product(up, rows)))
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, experts_of_rows(rows, offsets))
    return combine_tokens(rows, places, routing_weights).to(x.dtype)


after_import(
    "transformers.integrations.moe",
    lambda moe: moe.ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, run_experts),
)
