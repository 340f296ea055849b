"""`from_pretrained` gives back the thresholds that a model was saved with."""

from collections.abc import Callable
from typing import Any

from thinmat._integrations.wrapping import around
from thinmat._models.apply_thresholds import CONFIG_KEY, apply_thresholds
from thinmat._models.thresholds import Thresholds, from_stored
from thinmat._nn.sparse import SparseLinear


@around("transformers.modeling_utils", "PreTrainedModel.from_pretrained")
def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    if (stored := getattr(model.config, CONFIG_KEY, None)) is not None:
        try:
            _restore(model, from_stored(stored))
        except ValueError as error:
            raise ValueError(
                f"{error}; to load the model without its thresholds, pass {CONFIG_KEY}=None"
            ) from None
    return result


def _restore(model: Any, saved: Thresholds) -> None:
    base = f"{model.base_model_prefix}."  # the saved model may have had another head, or none
    modules = {name.removeprefix(base): (name, module) for name, module in model.named_modules()}
    values, has_base = {}, any(name.startswith(base) for name in saved.values)
    for name, value in saved.values.items():
        if found := modules.get(name.removeprefix(base)):
            if any(isinstance(each, SparseLinear) for each in found[1].modules()):
                setattr(model.config, CONFIG_KEY, None)  # they were for the weights before pruning
                return
            values[found[0]] = value
        elif name.startswith(base) or not has_base:
            values[name] = value  # which is refused by name
    apply_thresholds(model, Thresholds(method=saved.method, values=values))
