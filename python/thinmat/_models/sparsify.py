"""Packing whole models."""

import functools
import glob
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from thinmat._models.foreign import pack_quantized
from thinmat._models.report import Report, describe_layer, report_on
from thinmat._models.survey import NOT_PACKABLE, ONLY_TWO_FOUR, packed_layers, survey
from thinmat._models.swap import swapping
from thinmat._nn.grouped import GroupedLinear, packed_layer
from thinmat._nn.kinds import dense_weight_of
from thinmat._nn.packed import PackedLayer, frozen
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.stacks import layer_at, stacks_in
from thinmat._weights.break_even import below_break_even, best_block_pattern
from thinmat._weights.formats import PATTERNS, ROUNDINGS, check_group_size, find_format
from thinmat._weights.packed import pack


def sparsify(
    model: nn.Module,
    *,
    pattern: str | None = None,
    dtype: torch.dtype | None = None,
    quantize_x: bool = False,
    group_size: int | None = None,
    skip: Iterable[str] = (),
    include: Iterable[str] = (),
) -> Report:
    """Swaps in a SparseLinear for each nn.Linear or Conv1D whose weight has a pattern, and a GroupedLinear
    for each stack of experts that is 2:4. It prunes nothing.

    Each dense weight is freed as soon as it is packed. The report says why any layer was left as it was.
    Heads, routers, embeddings, adapters and layers of zeros are, unless `include` names them as `skip` would.
    Packed layers that read the same input then run as one product (docs/guides/running.md).

    By default it tries 2:4, and then the block size that should be fastest, and a layer with too few empty
    blocks to beat dense stays dense. With a block `pattern`, it is packed all the same, and the report warns.

    `dtype`, `quantize_x` and `group_size` quantise 2:4 weights as in `pack`, even those that are packed.
    """
    find_format("2:4" if pattern is None else pattern, dtype, quantize_x, group_size)
    if isinstance(model, nn.Module) and dense_weight_of(model) is not None:
        raise TypeError("a single layer cannot be swapped in place; use SparseLinear.from_dense")
    skip, include = ([each] if isinstance(each, str) else list(each) for each in (skip, include))
    if pattern in (None, "2:4"):
        pack_quantized(model, skip, include)
    layers = []
    sites = survey(model, skip, include, experts=True)
    with swapping(model) as swap:
        for site in sites:
            layer = layer_at(model, site.name)
            why_not = obstacle = site.reason(*NOT_PACKABLE)
            if not obstacle:
                layer, why_not = (
                    _rounded_layer(layer, dtype, quantize_x, group_size)
                    if dtype
                    else _packed_layer(layer, pattern)
                )
            if site.name:
                swap(layer, *site.names)
            report = describe_layer(site.name, layer, "2:4", why_not)
            stays_packed = report.pattern and why_not and not obstacle
            layers.append(
                replace(report, warning=f"it keeps its format: {why_not}") if stays_packed else report
            )
    return report_on(model, layers)


def _packed_layer(module: nn.Module, pattern: str | None) -> tuple[nn.Module, str | None]:
    if isinstance(module, PackedLayer):
        return module, None
    weight = dense_weight_of(module)
    assert weight is not None
    if weight.dim() == 3 and pattern not in (None, "2:4"):
        return module, ONLY_TWO_FOUR
    try:
        return packed_layer(module, pack(weight, pattern or "2:4")), None
    except (TypeError, ValueError) as error:
        reason = str(error)
    if pattern or weight.dim() == 3 or not (found := best_block_pattern(weight)):
        return module, reason
    layer = packed_layer(module, pack(weight, found))
    warning = below_break_even(layer.weight)
    return (module, warning) if warning else (layer, None)


def _rounded_layer(
    module: nn.Module, dtype: torch.dtype, quantize_x: bool, group_size: int | None
) -> tuple[nn.Module, str | None]:
    rounded = functools.partial(pack, dtype=dtype, quantize_x=quantize_x, group_size=group_size)
    try:
        if (dense := dense_weight_of(module)) is not None:
            return packed_layer(module, rounded(dense)), None
        assert isinstance(module, PackedLayer)
        weight = module.weight
        if (weight.value_dtype, weight.quantizes_x) == (dtype, quantize_x) and group_size in (
            None,
            weight.group_size,
        ):
            return module, None
        if type(module) not in (SparseLinear, GroupedLinear) or weight._format() != "2:4":
            return module, "only a plain 2:4 layer that is not quantised yet can be rounded"
        module.weight = frozen(rounded(weight.unpack()))
    except (TypeError, ValueError) as error:
        return module, str(error)
    return module, None


def pack_layers(model: Any, pruned: Report) -> Report:
    """Packs what was pruned to a pattern that has kernels, and brings the report's sizes up to date."""
    names = {name for name, _ in model.named_modules()} | set(stacks_in(model))
    linear = [each for each in pruned.layers if each.name in names]
    if patterns := {each.pattern for each in linear} & set(PATTERNS):
        skip = [glob.escape(each.name) for each in linear if each.reason]
        include = [glob.escape(each.name) for each in linear if not each.reason]
        sparsify(model, pattern=patterns.pop(), skip=skip, include=include)
    layers = {each.name: each for each in pruned.layers}
    for each in linear:
        now = describe_layer(each.name, layer_at(model, each.name), each.pattern or "", each.reason)
        layers[each.name] = replace(now, warning=each.warning or now.warning)
    return replace(report_on(model, layers.values()), method=pruned.method, calibration=pruned.calibration)


def pack_as(
    model: Any, dtype: torch.dtype | None, quantize_x: bool = False, group_size: int | None = None
) -> Report:
    """Packs each layer that has a pattern. A `dtype` also replaces the type of those that are quantised."""
    check_group_size(dtype, group_size)
    for layer in packed_layers(model).values():
        weight = layer.weight
        is_other = weight.value_dtype != dtype or (quantize_x and not weight.quantizes_x)
        is_other |= group_size not in (None, weight.group_size)
        if dtype and weight.value_dtype in ROUNDINGS and is_other:
            layer.weight = frozen(pack(weight.unpack()))
    report = sparsify(model)
    return (
        sparsify(model, dtype=dtype, quantize_x=quantize_x, group_size=group_size)
        if dtype in ROUNDINGS
        else report
    )
