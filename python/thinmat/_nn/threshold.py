"""The modules that apply_thresholds swaps in.

They hold the very parameters of the modules that they replace, under the same names and with the same shapes,
so a state dict fits the dense model and the sparse one alike.
"""

from typing import Any

import torch
from torch import Tensor, nn

from thinmat._nn.kinds import calls_made, dense_weight_of, is_transposed, stale_weight
from thinmat._ops.activations import ACTIVATIONS, activate
from thinmat._ops.gather.dense import is_dropped
from thinmat._ops.gather.functions import threshold_linear, threshold_mlp

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_LARGE = torch.tensor([1e1, 1e2, 1e4, 1e8], device="cpu")  # beyond any clamp within an activation


def arrange(module: nn.Module, by_columns: Tensor | None) -> None:
    """Makes one weight column-major and the rest row-major, and realigns any that was mapped from a file."""
    for parameter in module.parameters():
        rows = parameter.data.t() if parameter is by_columns else parameter.data
        if not rows.is_contiguous() or rows.data_ptr() % 16:
            with torch.inference_mode(parameter.is_inference()):
                rows = rows.clone(memory_format=torch.contiguous_format)
                parameter.data = rows.t() if parameter is by_columns else rows


def arrange_weights(module: Any, _: object) -> None:
    """A hook, which users' pickles name. load_state_dict(assign=True) brings in row-major weights."""
    module._arrange_weights()


def check_threshold(threshold: float) -> float:
    if (
        isinstance(threshold, bool)
        or not isinstance(threshold, int | float)
        or not 0 <= threshold < torch.inf
    ):
        raise ValueError(f"threshold is {threshold!r}; expected a finite number, 0 or more")
    return float(threshold)


class ThresholdLinear(nn.Module):
    """An nn.Linear or Conv1D that skips inputs of magnitude up to `threshold`. It takes `layer`'s weight."""

    def __init__(self, layer: nn.Module, threshold: float) -> None:
        super().__init__()
        weight = dense_weight_of(layer)
        if weight is None:
            raise TypeError(f"layer is a {type(layer).__name__}; expected an nn.Linear or a Conv1D")
        if reason := stale_weight(layer):
            raise ValueError(f"cannot threshold this layer: {reason}")
        self.threshold = check_threshold(threshold)
        self.out_features, self.in_features = weight.shape
        self.is_transposed = is_transposed(layer)
        self.weight = layer.get_parameter("weight")
        self.bias: nn.Parameter | None
        self.register_parameter("bias", getattr(layer, "bias", None))
        self._arrange_weights()
        self.register_load_state_dict_post_hook(arrange_weights)  # type: ignore[no-untyped-call]
        self.train(layer.training)

    def _arrange_weights(self) -> None:
        arrange(self, None if self.is_transposed else self.weight)

    def _dropped(self, x: Tensor) -> Tensor:
        """Which inputs `forward` skips."""
        return is_dropped(x, self.threshold)

    def forward(self, x: Tensor) -> Tensor:
        return threshold_linear(
            x, self.weight.t() if self.is_transposed else self.weight, self.threshold, self.bias
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, threshold={self.threshold:.4g}"
        )


def is_gated_mlp(module: nn.Module) -> bool:
    return all(isinstance(getattr(module, name, None), nn.Linear) for name in PROJECTIONS)


@torch.no_grad()
def activation_of(mlp: Any) -> str | None:
    """Which activation a gated MLP uses, or None if it is anything but down(activation(gate) * up).

    Names in configurations do not say what a module's code does, so this runs it. No input is sure to reach
    a clamp, so the MLP must also make no other calls than the formula does.
    """
    weight, grid = mlp.gate_proj.weight, torch.cat([torch.linspace(-6, 6, 97, device="cpu"), _LARGE, -_LARGE])
    if not callable(function := getattr(mlp, "act_fn", None)):
        return None
    if isinstance(function, nn.Module) and next(function.parameters(), None) is not None:
        return None
    curve = function(grid.clone())
    name = next(
        (name for name, each in ACTIVATIONS.items() if torch.allclose(each(grid), curve, atol=1e-5)), None
    )
    x = torch.randn(1, 2, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight)
    with calls_made() as needed:
        expected = mlp.down_proj(function(mlp.gate_proj(x)) * mlp.up_proj(x))
    try:
        with calls_made() as made:
            got = mlp(x)
    except TypeError:  # it wants more arguments
        return None
    is_plain = isinstance(got, Tensor) and torch.equal(got, expected) and not made - needed
    return name if is_plain else None


class ThresholdMLP(nn.Module):
    """A Llama-style MLP that skips the neurons whose activated gate has a magnitude up to `threshold`.

    It takes over `mlp`'s gate_proj, up_proj and down_proj.
    """

    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear

    def __init__(self, mlp: nn.Module, threshold: float) -> None:
        super().__init__()
        self.threshold = check_threshold(threshold)
        self.activation = activation_of(mlp) if is_gated_mlp(mlp) else None
        if self.activation is None:
            raise TypeError(
                f"this {type(mlp).__name__} is not down_proj(act_fn(gate_proj(x)) * up_proj(x)) "
                "with an activation that thinmat has"
            )
        for name in PROJECTIONS:
            if reason := stale_weight(mlp.get_submodule(name)):
                raise ValueError(f"cannot threshold this MLP's {name}: {reason}")
            self.add_module(name, mlp.get_submodule(name))
        self._arrange_weights()
        self.register_load_state_dict_post_hook(arrange_weights)  # type: ignore[no-untyped-call]
        self.train(mlp.training)

    def _arrange_weights(self) -> None:
        arrange(self, self.down_proj.weight)

    def _dropped(self, x: Tensor) -> Tensor:
        """Which neurons `forward` skips."""
        return is_dropped(activate(self.gate_proj(x), self.activation), self.threshold)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if not (isinstance(gate, nn.Linear) and isinstance(up, nn.Linear) and isinstance(down, nn.Linear)):
            raise TypeError("a projection of this ThresholdMLP was replaced by a layer that it would bypass")
        return threshold_mlp(
            x,
            gate.weight,
            up.weight,
            down.weight.t(),
            self.threshold,
            self.activation,
            gate_bias=gate.bias,
            up_bias=up.bias,
            down_bias=down.bias,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation}, threshold={self.threshold:.4g}"
