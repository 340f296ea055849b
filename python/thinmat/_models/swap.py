"""The one way to put new layers into a model."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn

from thinmat._nn.training import TrainingLinear

# Integrations add to this, to tell a model's own library what the model now holds.
AFTER_SWAP: list[Callable[[nn.Module], None]] = []


@contextlib.contextmanager
def swapping(model: nn.Module) -> Iterator[Callable[..., None]]:
    """Yields swap(layer, *names). The model is fit to run and to save afterwards, even after an error."""

    def swap(layer: nn.Module, *names: str) -> None:
        for name in names:
            model.set_submodule(name, layer)

    try:
        yield swap
    finally:
        for act in (_leave_fused_paths, *AFTER_SWAP):
            act(model)


def _leave_fused_paths(model: nn.Module) -> None:
    """In evaluation, PyTorch's encoder would read the dense weights directly, and never call their layers."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(part, TrainingLinear) for part in module.modules()):
            switch = (
                "use_nested_tensor"
                if isinstance(module, nn.TransformerEncoder)
                else "activation_relu_or_gelu"
            )
            setattr(module, switch, False)
