"""thinmat.sparsify_attention."""

import functools
import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch

from thinmat._models.attention import AttentionReport, ModelAttention
from thinmat._ops.auto_attention import DEFAULT_ERROR
from thinmat._ops.select_blocks import budget_of, check_share
from thinmat._weights.masks import check_block


def sparsify_attention(
    model: Any,
    error: float | None = None,
    *,
    keep: float | None = None,
    min_tokens: int | None = None,
    dense_steps: float = 0.2,
    block: int | None = None,
    fill: bool | None = None,
) -> AttentionReport:
    """Makes a model or pipeline of transformers or diffusers attend by `auto_attention`, in place.

    `error` (by default 0.05), `keep`, `block` and `fill` go to each call. Calls with fewer than `min_tokens`
    queries stay dense, by default 12,288 on a GPU and 4,096 on the CPU, and so does the share `dense_steps`
    at the start of a diffusion. The report shows the calls so far, and its `undo` restores the model.
    """
    budget = budget_of("error", error, DEFAULT_ERROR, keep)
    check_share("dense_steps", dense_steps)
    if block is not None:
        check_block(block)
    if min_tokens is not None and (min_tokens := operator.index(min_tokens)) < 0:
        raise ValueError(f"min_tokens is {min_tokens}; expected a number of tokens")
    pipeline = model if _is_a(model, "diffusers", "DiffusionPipeline") else None
    parts = _parts_of(model, pipeline)
    report = AttentionReport()
    for part in parts:
        _library_of(part).check(part)
    for part in parts:
        if earlier := vars(part).get("_thinmat_report"):
            earlier.undo()
    for part in parts:
        attention = ModelAttention(report, budget, block, fill, min_tokens)
        for device in {each.device for each in part.parameters() if not each.is_meta}:
            report._totals_on(device)
        part._thinmat_report = report
        report._undoings.append(functools.partial(delattr, part, "_thinmat_report"))
        report._undoings += _library_of(part).install(part, attention, pipeline, dense_steps)
    return report


def _is_a(thing: object, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(thing, getattr(sys.modules[library], kind))


def _models_in(module: torch.nn.Module) -> Iterator[Any]:
    """The outermost ones, under any wrappers."""
    if _is_a(module, "transformers", "PreTrainedModel") or _is_a(module, "diffusers", "ModelMixin"):
        yield module
    else:
        for child in module.children():
            yield from _models_in(child)


def _parts_of(model: Any, pipeline: Any) -> list[Any]:
    if pipeline is None:
        holders = [model if isinstance(model, torch.nn.Module) else getattr(model, "model", None)]
    else:  # its denoisers
        holders = [
            each for name, each in pipeline.components.items() if "transformer" in name or "unet" in name
        ]
    found = [part for each in holders if isinstance(each, torch.nn.Module) for part in _models_in(each)]
    if not found:
        raise TypeError(
            f"model is a {type(model).__name__}; expected a model or pipeline of transformers or diffusers. "
            "In a model of your own, call thinmat.auto_attention"
        )
    return list(dict.fromkeys(found))


def _library_of(part: Any) -> Any:
    if _is_a(part, "diffusers", "ModelMixin"):
        from thinmat._integrations.diffusers import attention

        return attention
    from thinmat._integrations.transformers import auto_attention

    return auto_attention
