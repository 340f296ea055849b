"""peft's adapters on packed layers (docs/guides/fine-tuning.md)."""

from collections.abc import Callable
from typing import Any

from torch import nn

from thinmat._integrations.expert_adapters import packed_stack_under, posing_as_parameters
from thinmat._integrations.wrapping import around
from thinmat._models.survey import packed_layers
from thinmat._nn.kinds import is_transposed
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.training import TrainingLinear
from thinmat._weights.packed import PackedWeight

_TUNERS = "peft.tuners.tuners_utils"


class _PosingAsLinear(SparseLinear, nn.Linear):  # type: ignore[misc]
    """peft adapts only instances of nn.Linear. A packed layer poses briefly, lest others write to it."""


@around(_TUNERS, "BaseTuner.inject_adapter")
def _inject(original: Callable[..., Any], tuner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    packed = [layer for layer in packed_layers(model).values() if type(layer) is SparseLinear]
    for layer in packed:
        layer.__class__ = _PosingAsLinear
    try:
        with posing_as_parameters(model):
            return original(tuner, model, *args, **kwargs)
    except NotImplementedError as error:
        if "PackedWeight" not in str(error):
            raise
        raise ValueError(
            "this kind of adapter computes with the dense weight, as DoRA and PiSSA do, "
            "and the layer is packed; use plain LoRA, or call thinmat.densify on the model first"
        ) from error
    finally:
        for each in (*packed, *model.modules()):  # peft may have copied some
            if type(each) is _PosingAsLinear:
                each.__class__ = SparseLinear  # type: ignore[assignment]


@around(_TUNERS, "BaseTuner.merge_and_unload")
@around(_TUNERS, "BaseTuner.merge_adapter")
@around("peft.tuners.lora.layer", "Linear.merge")  # diffusers merges each layer itself
def _merge(original: Callable[..., Any], owner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    for name, module in owner.named_modules():
        base = module._modules.get("base_layer")
        has_mask = isinstance(base, TrainingLinear) and (base._keeps_its_mask or base._moves_its_mask)
        if has_mask or packed_stack_under(module) or isinstance(getattr(base, "weight", None), PackedWeight):
            raise ValueError(
                f"cannot merge an adapter into {name or 'this layer'}: their sum is dense, "
                "so it would lose its pattern. Serve the adapter beside the sparse model, "
                "or call thinmat.densify(model) to merge into a dense one"
            )
        if base is not None and is_transposed(base):  # peft takes a Conv1D of ours for an nn.Linear
            vars(module)["fan_in_fan_out"] = True
    return original(owner, *args, **kwargs)
