"""Making a module of experts run its packed stacks."""

import copy
from typing import Any

from torch import nn

from thinmat._models.dataflow import activation_of
from thinmat._nn.stacks import stack_names

IMPLEMENTATION = "thinmat"  # in transformers' ALL_EXPERTS_FUNCTIONS


def choose_implementation(module: Any) -> None:
    """A module with a packed stack gets a config of its own, which names our function.

    The model's config stays as it was. It serves the dense experts, and `generate` and users change it.
    """
    if not (names := stack_names(module)):
        return
    module.config = vars(module).pop("_model_config", module.config)
    vars(module).pop("_fused_activation", None)
    if any(isinstance(getattr(module, name), nn.Module) for name in names):
        module._model_config, module.config = module.config, copy.copy(module.config)
        module.config._experts_implementation_internal = IMPLEMENTATION
        has_usual_gate = module._apply_gate.__name__ == "_default_apply_gate"
        if (has_usual_gate or not module.has_gate) and (name := activation_of(module.act_fn)):
            module._fused_activation = module.act_fn, name
