"""Packing whole models."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import nn

from thinmat._backend.runtime import FLOAT_DTYPES, has_hooks
from thinmat._integrations.transformers import teach_saving
from thinmat._models.report import LayerReport, Report
from thinmat._nn.sparse import SparseLinear, dense_weight_of, frozen
from thinmat._ops.prune import pattern_code
from thinmat._weights.break_even import below_break_even, best_block_pattern
from thinmat._weights.packed import pack
from thinmat._weights.quantize import check_format


def sparsify(
    model: nn.Module,
    *,
    pattern: str | None = None,
    dtype: torch.dtype | None = None,
    quantize_x: bool = False,
    skip: Iterable[str] = (),
) -> Report:
    """Swaps in a SparseLinear for each nn.Linear or Conv1D whose weight has a pattern. It prunes nothing.

    Each dense weight is freed as soon as it is packed. The report says why any layer was left as it was.

    By default it tries 2:4, and then the block size that should be fastest, and a layer with too few empty
    blocks to beat dense stays dense. With a block `pattern`, it is packed all the same, and the report warns.

    `dtype` and `quantize_x` round 2:4 weights to 8 bits, as in `pack`, even those that are packed already.
    """
    if pattern is not None:
        pattern_code(pattern)
    check_format(pattern, dtype, quantize_x)
    if isinstance(model, nn.Module) and dense_weight_of(model) is not None:
        raise TypeError("a single layer cannot be swapped in place; use SparseLinear.from_dense")
    layers = []
    for names, module, reason in linear_layers(model, skip):
        result, why_not = module, reason
        if not reason and dtype:
            result, why_not = _8_bit_layer(module, dtype, quantize_x)
        elif not reason:
            result, why_not = _packed_layer(module, pattern)
        if result is not module:
            for name in names:
                model.set_submodule(name, result)
        layer = describe_layer(names[0], result, "2:4", why_not)
        stays_packed = layer.pattern and why_not and not reason
        layers.append(replace(layer, warning=f"it keeps its format: {why_not}") if stays_packed else layer)
    teach_saving(model)
    return Report(layers=tuple(layers))


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, SparseLinear) or dense_weight_of(module) is not None


def linear_layers(model: nn.Module, skip: Iterable[str]) -> Iterator[tuple[list[str], nn.Module, str | None]]:
    """Yields each linear layer's names, the layer, and why it must be left alone, if it must.

    It keeps no layer that it has yielded, so that one which is replaced can be freed at once.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    places, owners = _survey(model)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for names in places for name in names):
            raise ValueError(f"skip has {pattern!r}, which matches the full name of no linear layer")
    for names in places:
        module = model.get_submodule(names[0])
        if any(fnmatchcase(name, pattern) for name in names for pattern in patterns):
            yield names, module, "it was skipped"
        else:
            parent = model.get_submodule(names[0].rpartition(".")[0])
            holders = owners[_address_of(module._parameters.get("weight"))]
            yield names, module, _obstacle(module, parent, [name for name in holders if name not in names])


def _address_of(tensor: torch.Tensor | None) -> int:
    return tensor.data_ptr() if type(tensor) is nn.Parameter and tensor.layout == torch.strided else 0


def _survey(model: nn.Module) -> tuple[list[list[str]], dict[int, list[str]]]:
    """Each linear layer's names, and the modules that hold a parameter at each address."""
    places: dict[int, list[str]] = defaultdict(list)
    owners: dict[int, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_linear(module):
            places[id(module)].append(name)
        for parameter in module.parameters(recurse=False):
            if address := _address_of(parameter):
                owners[address].append(name)
    return list(places.values()), owners


def _obstacle(module: nn.Module, parent: nn.Module, sharers: list[str]) -> str | None:
    if isinstance(module, SparseLinear):
        return None
    weight = module._parameters.get("weight")
    if weight is None:
        return "its weight is computed; first remove its parametrization or pruning mask"
    forward = type(module).forward
    has_own_forward = (
        "forward" in vars(module)
        or forward.__qualname__ not in ("Linear.forward", "Conv1D.forward")
        or not forward.__module__.startswith(("torch.nn.modules.", "transformers."))
    )
    obstacles = [
        (sharers, f"its weight is tied to {', '.join(name or 'the model' for name in sharers)}"),
        (
            type(weight) is not nn.Parameter or weight.layout != torch.strided,
            "its weight is not an ordinary tensor",
        ),
        (weight.dtype not in FLOAT_DTYPES, f"its weight is {weight.dtype}"),
        (weight.device.type not in ("cpu", "cuda"), f"its weight is on {weight.device}"),
        (isinstance(parent, nn.MultiheadAttention), "nn.MultiheadAttention reads its weight directly"),
        (has_own_forward, "it has a forward method of its own"),
        (has_hooks(module), "it has hooks, which a new layer would lose"),
    ]
    return next((reason for applies, reason in obstacles if applies), None)


def _packed_layer(module: nn.Module, pattern: str | None) -> tuple[nn.Module, str | None]:
    if isinstance(module, SparseLinear):
        return module, None
    try:
        return SparseLinear.from_dense(module, pattern or "2:4"), None
    except (TypeError, ValueError) as error:
        reason = str(error)
    weight = dense_weight_of(module)
    if pattern or weight is None or not (found := best_block_pattern(weight)):
        return module, reason
    layer = SparseLinear.from_dense(module, found)
    warning = below_break_even(layer.weight)
    return (module, warning) if warning else (layer, None)


def _8_bit_layer(module: nn.Module, dtype: torch.dtype, quantize_x: bool) -> tuple[nn.Module, str | None]:
    try:
        if not isinstance(module, SparseLinear):
            return SparseLinear.from_dense(module, dtype=dtype, quantize_x=quantize_x), None
        weight = module.weight
        if (weight.value_dtype, weight.quantizes_x) == (dtype, quantize_x):
            return module, None
        if type(module) is not SparseLinear or weight._format() != "2:4":
            return module, "only a plain 2:4 layer that is not 8-bit yet can be rounded"
        module.weight = frozen(pack(weight.unpack(), dtype=dtype, quantize_x=quantize_x))
    except (TypeError, ValueError) as error:
        return module, str(error)
    return module, None


def describe_layer(name: str, module: nn.Module, pattern: str, reason: str | None) -> LayerReport:
    if isinstance(module, SparseLinear):
        weight: torch.Tensor | None = module.weight
        pattern, reason = module.weight.pattern, None
    else:
        weight = dense_weight_of(module)
    assert weight is not None
    shape = () if isinstance(weight, nn.UninitializedParameter) else tuple(weight.shape)
    dense_bytes = weight.numel() * weight.element_size() if shape else 0
    return LayerReport(
        name=name,
        shape=shape,
        dense_bytes=dense_bytes,
        bytes=weight.nbytes if isinstance(module, SparseLinear) else dense_bytes,
        pattern=None if reason else pattern,
        value_dtype=module.weight.value_dtype if isinstance(module, SparseLinear) else weight.dtype,
        reason=reason,
        warning=below_break_even(module.weight) if isinstance(module, SparseLinear) else None,
    )
