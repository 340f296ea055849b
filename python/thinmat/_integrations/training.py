"""Sparse training in transformers and diffusers: Trainer, and saving midway (docs/guides/fine-tuning.md)."""

from collections.abc import Callable
from typing import Any

from torch import nn, optim

from thinmat._integrations.wrapping import around
from thinmat._models.roles import linear_roles, other_matrices
from thinmat._models.training import train_sparse
from thinmat._nn import steps
from thinmat._nn.masks import placed_like, whole
from thinmat._nn.training import PRUNED_KEY, TrainingLinear
from thinmat._weights.packed import PackedWeight

ACTIVATIONS_KEY = "thinmat_sparse_activations"  # in config.json: the layers that train with 2:4 inputs


@around("transformers.trainer", "Trainer.train")
def _train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if _would_train_only_the_rest(trainer.model):
        raise ValueError(
            "this model's linear layers are packed, so only its norms, biases and embeddings would train; "
            "call thinmat.train_sparse(model) first, or add an adapter with peft"
        )
    return original(trainer, *args, **kwargs)


@around("transformers.trainer_callback", "CallbackHandler.on_train_begin")
def _begin(original: Callable[..., Any], handler: Any, settings: Any, *args: Any, **kwargs: Any) -> Any:
    """A resumed run's first step is then clipped as the unbroken run's was."""
    if isinstance(handler.optimizer, optim.Optimizer) and "lomo" not in settings.optim:  # LOMO never steps
        steps.rely_on(handler.optimizer)
    return original(handler, settings, *args, **kwargs)


def _would_train_only_the_rest(model: nn.Module) -> bool:
    """A user who froze the norms or the embeddings, or who added adapters, chose what to train."""
    if not any(isinstance(each, PackedWeight) and each.dim() == 2 for each in model.parameters()):
        return False  # packed experts stay frozen even in sparse training
    others = list(other_matrices(model))
    if "adapter" in (*linear_roles(model).values(), *(role for _, _, role in others)):
        return False
    vectors_train = all(each.requires_grad for each in model.parameters() if each.dim() == 1)
    return vectors_train and (not others or any(weight.requires_grad for _, weight, _ in others))


def _in_training(model: nn.Module, sparse: str) -> dict[str, TrainingLinear]:
    named = model.named_modules(remove_duplicate=False)
    return {name: each for name, each in named if isinstance(each, TrainingLinear) and each.sparse == sparse}


def _split_weights(model: nn.Module, state: dict[str, Any], prefix: str = "", *_: object) -> None:
    """Any loader then gets the weights that the model computes with, and Trainer resumes with all."""
    for name, layer in _in_training(model, "weight").items():
        if layer._moves_its_mask and (key := f"{prefix}{name}.weight") in state:
            like, weight = state[key], whole(state[key])
            kept = layer._pruned(weight)
            state[key] = placed_like(kept, like)
            state[f"{prefix}{name}.{PRUNED_KEY}"] = placed_like(weight.masked_fill(kept != 0, 0), like)


@around("transformers.modeling_utils", "PreTrainedModel.save_pretrained")
@around("diffusers.models.modeling_utils", "ModelMixin.save_pretrained")
def _save(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(each, TrainingLinear) for each in model.modules()):
        return original(model, *args, **kwargs)
    if inputs := list(_in_training(model, "activations")):
        if not hasattr(model.config, "save_pretrained"):
            raise ValueError(
                f"{inputs[0]} prunes its inputs, which this model's config cannot say; "
                "save its state_dict with torch.save, or call thinmat.train_dense first"
            )
        setattr(model.config, ACTIVATIONS_KEY, inputs)
    if kwargs.get("state_dict") is not None:
        kwargs["state_dict"] = dict(kwargs["state_dict"])
        _split_weights(model, kwargs["state_dict"])
    try:
        with model.register_state_dict_post_hook(_split_weights):
            return original(model, *args, **kwargs)
    finally:
        if inputs:
            delattr(model.config, ACTIVATIONS_KEY)


@around("transformers.modeling_utils", "PreTrainedModel.from_pretrained")
def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    if names := vars(model.config).pop(ACTIVATIONS_KEY, None):
        base = f"{model.base_model_prefix}."  # the saved model may have had another head, or none
        wanted = {name.removeprefix(base) for name in names}
        chosen = {name: name.removeprefix(base) in wanted for name in linear_roles(model)}
        skip, include = ([name for name in chosen if chosen[name] is each] for each in (False, True))
        train_sparse(model, sparse="activations", mask="moving", skip=skip, include=include)
    return result
