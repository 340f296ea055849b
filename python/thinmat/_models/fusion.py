"""Letting a module run several of its packed layers as one product.

The module gets a subclass of its class, of the same name, whose `forward` is rewritten. Nothing is stored on
the module or its layers. Each call looks at the layers that are there then, and leaves them unfused if
calling them would do anything but multiply.
"""

import abc
import functools
import inspect
import types
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from thinmat._backend.autocast import autocast_dtype
from thinmat._backend.calls import calls_only_forward, is_exporting
from thinmat._models.dataflow import Fusion, fusions_in
from thinmat._models.rewriting import rewritten, source_of
from thinmat._nn.kinds import is_patched
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.sparse_inputs import SparseInputLinear
from thinmat._ops.fused import named, product_of_fields
from thinmat._ops.joined import fused_of_fields
from thinmat._ops.quantize import quantize

# Eager code must copy joined results apart. With more tokens, that costs more than one product saves.
MOST_COPIED_TOKENS = 512

# The class of an activation and its settings, or else the function itself.
_Activator = tuple[object, tuple[tuple[str, object], ...]]


class _Fused:
    """What a fused class adds to the one that it is made from."""

    _thinmat_base: ClassVar[type[nn.Module]]
    _thinmat_fusions: ClassVar[tuple[Fusion, ...]]
    _thinmat_activators: ClassVar[dict[str, _Activator]]

    def _thinmat_joined(self, layers: tuple[str, ...], others: tuple[str, ...], x: Any) -> list[Tensor]:
        """The layers' results, or nothing if they must run apart."""
        if (operands := _operands(self, layers, others, x)) is None:
            return []
        if not torch.compiler.is_compiling() and x.shape[:-1].numel() > MOST_COPIED_TOKENS:
            return _sharing_the_rounding(x, *operands)
        if (y := fused_of_fields(x, *operands, None, False)) is None:
            return []
        return [
            each.contiguous() for each in y.split_with_sizes([named(each).rows for each in operands[1]], -1)
        ]

    def _thinmat_gated(
        self, layers: tuple[str, ...], others: tuple[str, ...], x: Any, activation: str, activator: str | None
    ) -> list[Tensor]:
        if activator and not _is_unchanged(getattr(self, activator), self._thinmat_activators[activator]):
            return []
        if (operands := _operands(self, layers, others, x)) is None:
            return []
        y = fused_of_fields(x, *operands, activation, True)
        return [] if y is None else [y]

    def _thinmat_pruned(self, name: str, activation: str, activator: str, gate: Tensor, up: Tensor) -> Any:
        layer, function = getattr(self, name), getattr(self, activator)
        is_plain = type(layer) is SparseInputLinear and calls_only_forward(layer)
        if not is_plain or not _is_unchanged(function, self._thinmat_activators[activator]):
            return layer(function(gate) * up)
        if gate.shape != up.shape or gate.dtype != up.dtype or not layer._prunes(up):
            return layer(function(gate) * up)
        return layer._product(up, gate, activation)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """Pickles and copies name the original class, and are traced again. A further subclass is kept."""
        if original_class(self) is type(self):
            return object.__reduce_ex__(self, protocol)
        return restore_module, (self._thinmat_base,), self.__getstate__()

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        base, self.__class__ = self._thinmat_base, original_class(self)
        base.__setstate__(self, state)
        fuse(self)


def original_class(module: object) -> Any:
    return vars(type(module)).get("_thinmat_base", type(module))


def restore_module(kind: Any) -> nn.Module:
    """Users' pickles name this function, so its arguments can never change."""
    blank: nn.Module = object.__new__(_subclass(kind, (), ()))
    return blank


def _operands(
    parent: Any, layers: tuple[str, ...], others: tuple[str, ...], x: Any
) -> tuple[list[Tensor], list[Any], list[Any]] | None:
    """The layers' data, descriptors and biases."""
    if not isinstance(x, Tensor) or torch.is_grad_enabled() or is_exporting():
        return None
    for name in others:
        if isinstance(other := getattr(parent, name), nn.Module) and not calls_only_forward(other):
            return None
    data, descriptors, biases = [], [], []
    for name in layers:
        layer = getattr(parent, name)
        if type(layer) is not SparseLinear or not calls_only_forward(layer):
            return None
        if layer.activation or layer.outer_dtype or (fields := layer._fields()) is None:
            return None
        data.append(fields[0])
        descriptors.append(fields[1])
        biases.append(layer.bias)
    return data, descriptors, biases


def _sharing_the_rounding(
    x: Tensor, data: list[Tensor], descriptors: list[Any], biases: list[Tensor | None]
) -> list[Tensor]:
    kinds = {(each.dtype, each.format.rounding if each.quantizes_x else None) for each in descriptors}
    dtype, rounding = kinds.pop()
    if kinds or not rounding or x.dtype != dtype or autocast_dtype(x):
        return []
    values, scale = quantize(x, rounding.dtype)
    parts = zip(data, descriptors, biases, strict=True)
    return [product_of_fields(values, [one], [how], [bias], x_scale=scale) for one, how, bias in parts]


def _activator(function: object) -> _Activator:
    if not isinstance(function, nn.Module):
        return function, ()
    settings = [each for each in vars(function).items() if isinstance(each[1], int | float | str)]
    return type(function), tuple(each for each in settings if each[0] != "training")


def _is_unchanged(function: Any, traced: _Activator) -> bool:
    if not isinstance(function, nn.Module):
        return function is traced[0]
    is_alike = type(function) is traced[0] and all(getattr(function, key) == old for key, old in traced[1])
    return is_alike and calls_only_forward(function)


@functools.cache
def _subclass(base: Any, fusions: tuple[Fusion, ...], activators: tuple[tuple[str, _Activator], ...]) -> Any:
    original = base.forward
    fused = rewritten(original, fusions) if fusions else original

    @functools.wraps(original)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or base.forward is not original or not isinstance(self, kind):
            return base.forward(self, *args, **kwargs)
        return fused(self, *args, **kwargs)

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: each for name, each in vars(_Fused).items() if inspect.isfunction(each)}
    members |= {"_thinmat_base": base, "_thinmat_fusions": fusions, "_thinmat_activators": dict(activators)}
    members |= {"forward": forward}
    kind = types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(members))
    return kind if fused else base


def _takes_a_subclass(module: nn.Module, base: type) -> bool:
    # FSDP and parametrizations make subclasses too, and expect theirs to be the outermost.
    if hasattr(base, "_thinmat_base") or "parametrizations" in module._modules:
        return False
    if type(base) not in (type, abc.ABCMeta):  # it may keep a registry, as may `__init_subclass__`
        return False
    special = {"__reduce__", "__reduce_ex__", "__init_subclass__"}
    return not any(special & vars(each).keys() for each in base.__mro__[:-1])


def _class_for(module: nn.Module, base: Any) -> Any:
    kinds = [type(each) for each in module._modules.values()]
    if kinds.count(SparseLinear) < 2 and SparseInputLinear not in kinds:
        return base
    if not _takes_a_subclass(module, base) or not inspect.isfunction(
        function := inspect.unwrap(base.forward)
    ):
        return base
    source = source_of(function.__code__, function.__code__.co_filename)
    if not source or not (fusions := fusions_in(module, source[1], function.__globals__)):
        return base
    names = [each.activator for each in fusions if each.activator]
    return _subclass(base, fusions, tuple((at, _activator(getattr(module, at))) for at in names))


def fuse(module: nn.Module) -> None:
    """Gives one module the class that suits its children now, which may be its original one again."""
    base = original_class(module)
    if (kind := _class_for(module, base)) is not base and is_patched(module):
        kind = base
    if kind is not type(module):
        if not is_patched(module):
            rebind_forward(module, kind)
        module.__class__ = kind


def rebind_forward(module: nn.Module, kind: type[nn.Module]) -> None:
    """For a module whose class becomes `kind`."""
    if "_old_forward" in vars(module):  # what accelerate's hook calls
        vars(module)["_old_forward"] = types.MethodType(kind.forward, module)
    else:  # a hook that was removed leaves the old class's method behind
        vars(module).pop("forward", None)


def fusions_of(model: nn.Module) -> dict[nn.Module, str]:
    """Words for each layer that is part of a fused product."""
    words = {}
    for module in model.modules():
        for each in getattr(type(module), "_thinmat_fusions", ()):
            for name in () if each.prunes else each.layers:
                partners = " and ".join(other for other in each.layers if other != name) or name
                how = f"gated ({each.activation})" if each.activation else "joined"
                words[getattr(module, name)] = f"{how} with {partners}"
    return words
