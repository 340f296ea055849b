"""`save_pretrained` notes in config.json which layers prune their inputs, and `from_pretrained` obeys it."""

from collections.abc import Callable
from typing import Any

from thinmat._integrations.wrapping import around
from thinmat._models.sparse_inputs import Setting, choice_of, obstacles_in, set_choice

CONFIG_KEY = "_thinmat_sparse_inputs"  # diffusers warns of any unknown key that has no underscore
VERSION = 1


def _note(model: Any, stored: dict[str, Any] | None) -> Any:
    """Sets the config's entry or removes it, and gives the old one. Between calls, only the layers know."""
    config = getattr(model, "config", {})
    if not isinstance(config, dict):
        old = vars(config).pop(CONFIG_KEY, None)
        vars(config).update({CONFIG_KEY: stored} if stored else {})
        return old
    if stored or CONFIG_KEY in config:  # that of diffusers is frozen
        others = {key: value for key, value in config.items() if key != CONFIG_KEY}
        model._internal_dict = type(config)(others | ({CONFIG_KEY: stored} if stored else {}))
    return config.get(CONFIG_KEY)


@around("transformers.modeling_utils", "PreTrainedModel.save_pretrained")
@around("diffusers.models.modeling_utils", "ModelMixin.save_pretrained")
def _save(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not (choice := choice_of(model)):
        return original(model, *args, **kwargs)
    layers = {name: [setting.min_tokens, *setting.dense_tokens] for name, setting in choice.items()}
    _note(model, {"version": VERSION, "layers": layers})
    try:
        return original(model, *args, **kwargs)
    finally:
        _note(model, None)


@around("transformers.modeling_utils", "PreTrainedModel.from_pretrained")
@around("diffusers.models.modeling_utils", "ModelMixin.from_pretrained")
def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    if (stored := _note(model, None)) is None:
        return result
    base = f"{getattr(model, 'base_model_prefix', '')}."  # the saved model may have had another head, or none
    saved = {name.removeprefix(base): setting for name, setting in _from_stored(stored).items()}
    # A layer that has since been packed, quantised or offloaded keeps its inputs whole, which loses nothing.
    fit = (name for name, reason in obstacles_in(model, include=["*"]).items() if not reason)
    set_choice(model, {name: saved[key] for name in fit if (key := name.removeprefix(base)) in saved})
    return result


def _from_stored(stored: Any) -> dict[str, Setting]:
    def setting(entry: Any) -> Setting:
        match entry:
            case [None | int() as least, int(first), int(last)] if min(least or 0, first, last) >= 0:
                return Setting(least, (first, last))
        raise ValueError(
            f"config.json: {CONFIG_KEY} has the entry {entry!r}; expected three counts of tokens"
        )

    match stored:
        case {"version": version, "layers": dict(layers)} if version == VERSION:
            return {name: setting(entry) for name, entry in layers.items()}
    raise ValueError(
        f"config.json: {CONFIG_KEY} is not of version {VERSION}; upgrade thinmat, or delete that key"
    )
