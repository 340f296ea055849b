"""sparsify_attention for a model of transformers. Whatever runs densely goes to that library's sdpa."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from thinmat._models.attention import ModelAttention, key_padding_of, least_tokens
from thinmat._ops.tiles import order_of_grid

NAME = "thinmat_auto"  # how its attn_implementation starts

# The type of a mask [batch, 1, 1, keys so far] of the real keys, which still lacks the causal rule.
# No mask of sdpa has it, so a model that used one as such would raise.
CAUSAL = torch.int8


def check(model: Any) -> None:
    for each in _models_within(model):
        if not (each._supports_sdpa and each._can_set_attn_implementation()):
            lack = "cannot run on the attention interface of transformers, with sdpa"
        elif getattr(each.config, "attn_logit_softcapping", None):
            lack = "caps its attention scores, which thinmat's kernels cannot do"
        else:
            continue
        hint = "" if each is model else "; pass another part of the model instead"
        raise NotImplementedError(f"{type(each).__name__} {lack}{hint}")


def install(model: Any, attention: ModelAttention, *_: object) -> list[Callable[[], object]]:
    """Gives what undoes it. Configs can be shared, so it is a layer's own link that makes it sparse."""
    link = Link(attention)
    undoings: list[Callable[[], object]] = [
        functools.partial(setattr, config, "_attn_implementation_internal", config._attn_implementation)
        for config in {
            id(each.config): each.config
            for each in model.modules()
            if hasattr(getattr(each, "config", None), "_attn_implementation")
        }.values()
    ]
    model.set_attn_implementation(link.register())
    for module in model.modules():
        module._thinmat_attention = link
        undoings.append(functools.partial(delattr, module, "_thinmat_attention"))
    for each in _models_within(model):
        takes_images = next(iter(inspect.signature(each.forward).parameters), None) == "pixel_values"
        if takes_images and isinstance(getattr(each.config, "patch_size", None), int):
            undoings.append(each.register_forward_pre_hook(link.find_grid, with_kwargs=True).remove)
    return undoings


def _models_within(model: Any) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, PreTrainedModel)]


class Link:
    """From a model's modules to its attention."""

    def __init__(self, attention: ModelAttention) -> None:
        self.attention, self.min_tokens = attention, attention.min_tokens
        attention.is_grid_last = True  # after the class token and any registers

    def register(self) -> str:
        name = NAME if self.min_tokens is None else f"{NAME}_from_{self.min_tokens}"
        AttentionInterface.register(name, attend)
        AttentionMaskInterface.register(name, functools.partial(make_mask, self.min_tokens))
        return name

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled model may wake in a process that lacks the name."""
        vars(self).update(state)
        self.register()

    def find_grid(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        pixels, self.attention.order = arguments[0] if arguments else keywords.get("pixel_values"), None
        if isinstance(pixels, Tensor) and pixels.dim() == 4:
            rows, columns = (side // model.config.patch_size for side in pixels.shape[2:])
            if 2 * rows * columns >= least_tokens(self.min_tokens, pixels.device):
                self.attention.order = order_of_grid((rows, columns), pixels.device)


def make_mask(min_tokens: int | None, **request: Any) -> Any:
    """sdpa's mask, except that a long input's padding is not spread over its queries. And where there is no
    mask, the causal rule lines the last query up with the last key, as some models drop early queries."""
    queries = request["q_length"] if "q_length" in request else len(request["cache_position"])
    rule, padding = request.get("mask_function"), request.get("attention_mask")
    device = torch.device(request["device"] if "device" in request else request["cache_position"].device)
    # A model that forbids skipping its mask means to read it.
    is_causal = rule is masking_utils.causal_mask_function and request.get("allow_is_causal_skip", True)
    is_open = rule is masking_utils.bidirectional_mask_function and request.get("allow_is_bidirectional_skip")
    if queries < least_tokens(min_tokens, device) or request.get("kv_offset") or not (is_causal or is_open):
        if 1 < queries < request["kv_length"]:
            request["allow_is_causal_skip"] = False
        return masking_utils.sdpa_mask(**request)
    if padding is not None and not torch.compiler.is_compiling() and padding.all():
        padding = None
    if is_open:
        return None if padding is None else padding[:, None, None].bool()
    keys = queries + int(request["q_offset"] if "q_offset" in request else request["cache_position"][0])
    if padding is not None:
        return padding[:, None, None, :keys].to(CAUSAL)
    return (
        None
        if keys == request["kv_length"]
        else torch.ones(request["batch_size"], 1, 1, keys, dtype=CAUSAL, device=device)
    )


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *rest: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    options = dict(zip(("dropout", "scaling", "is_causal"), rest, strict=False)) | options
    for option in "softcap", "s_aux":
        if options.get(option) is not None:
            raise NotImplementedError(f"this model's attention uses {option}, which thinmat's lacks")
    is_causal = (
        getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    )
    mask, causal = attention_mask, attention_mask is None and bool(is_causal)
    if mask is not None and mask.dtype == CAUSAL:
        mask, causal, keys = mask.bool(), True, mask.shape[3]
        key, value = key[:, :, :keys], value[:, :, :keys]  # a static cache has room after them
        if options.get("position_bias") is not None:
            options["position_bias"] = options["position_bias"][..., :keys]
    real = None if mask is None else key_padding_of(mask, key)

    if link := getattr(module, "_thinmat_attention", None):
        reason = link.attention.reason_to_be_dense(query, key, value, causal or bool(is_causal))
        if reason is None and (
            (mask is not None and real is None) or options.get("position_bias") is not None
        ):
            reason = "mask"
        if reason is None and (options.get("dropout") or (causal and module.training)):
            reason = "training"
        if reason is None:
            o = link.attention.attend(
                query, key, value, real, causal, options.get("scaling"), module.training
            )
            return o.transpose(1, 2).contiguous(), None
        link.attention.count_dense(reason, query.device)
    queries, keys = query.shape[2], key.shape[2]
    if causal and (mask is not None or 1 < queries < keys):
        places = torch.arange(keys, device=key.device)
        rule = (places <= places[-queries:, None])[None, None]
        mask = rule if mask is None else mask & rule
    dense = ALL_ATTENTION_FUNCTIONS["sdpa"]  # thinmat.generate puts a faster one there for its steps
    return dense(module, query, key, value, mask, **options)  # type: ignore[no-any-return]
