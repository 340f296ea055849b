"""The one way to put new layers into a model."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn

from thinmat._models.experts import choose_implementation
from thinmat._models.fusion import fuse, rebind_forward
from thinmat._nn.kinds import is_conv1d, is_linear, origin_of
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.sparse_inputs import SparseInputLinear
from thinmat._nn.stacks import DenseStack, layer_at, put_at
from thinmat._nn.threshold import ThresholdLinear
from thinmat._nn.training import TrainingLinear


@contextlib.contextmanager
def swapping(model: nn.Module) -> Iterator[Callable[..., None]]:
    """Yields swap(layer, *names). The model is fit to run afterwards, even after an error."""

    def swap(layer: nn.Module, *names: str) -> None:
        for name in names:
            if (old := layer_at(model, name)) is not layer and not isinstance(layer, DenseStack):
                _inherit(layer, old)
                put_at(model, name, layer)

    try:
        yield swap
    finally:
        _switch_off_encoder_fast_path(model)
        _tell_adapters_of_transposes(model)
        for module in model.modules():
            fuse(module)
            choose_implementation(module)


def change_class(layer: nn.Module, kind: type[nn.Module]) -> None:
    """The layer stays where it is, with its parameters and its hooks."""
    layer.__class__ = kind
    rebind_forward(layer, kind)


def _inherit(layer: nn.Module, old: nn.Module) -> None:
    if isinstance(layer, SparseLinear) and is_linear(old) and "origin" not in vars(layer):
        layer.origin = origin_of(old)
    if "_hf_hook" in vars(old) and "_hf_hook" not in vars(layer):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, old._hf_hook)


def _tell_adapters_of_transposes(model: nn.Module) -> None:
    """peft notes whether a layer stores its weight transposed, and merges by that note."""
    for module in model.modules():
        if "fan_in_fan_out" in vars(module) and is_linear(base := module._modules.get("base_layer")):
            vars(module)["fan_in_fan_out"] = is_conv1d(type(base))


def _switch_off_encoder_fast_path(model: nn.Module) -> None:
    """In evaluation, PyTorch's encoder would read the dense weights directly, and never call their layers."""
    ours = SparseLinear, SparseInputLinear, ThresholdLinear, TrainingLinear
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(part, ours) for part in module.modules()):
            switch = (
                "use_nested_tensor"
                if isinstance(module, nn.TransformerEncoder)
                else "activation_relu_or_gelu"
            )
            setattr(module, switch, False)
