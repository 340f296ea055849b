"""What happened to each layer of a model."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from thinmat._backend.console import table
from thinmat._models.survey import stacked_experts
from thinmat._nn.sparse import SparseLinear, dense_weight_of
from thinmat._weights.break_even import below_break_even
from thinmat._weights.formats import ROUNDINGS


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One layer. It has either a `pattern`, or the `reason` why it was left dense.

    A sparse layer that is likely to be slower than dense, or that could not be rounded to 8 bits as asked,
    has a `warning`.
    """

    name: str
    shape: tuple[int, ...]
    dense_bytes: int
    bytes: int
    pattern: str | None = None
    reason: str | None = None
    warning: str | None = None
    value_dtype: torch.dtype | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """A model's linear layers, in order. Print it for a table."""

    layers: tuple[LayerReport, ...]

    @property
    def dense_bytes(self) -> int:
        """What these layers' weights take when dense."""
        return sum(layer.dense_bytes for layer in self.layers)

    @property
    def bytes(self) -> int:
        """What they take now."""
        return sum(layer.bytes for layer in self.layers)

    def __str__(self) -> str:
        rows = [["layer", "out x in", "MB", "result"]]
        for layer in self.layers:
            result = layer.pattern or f"dense: {layer.reason}"
            result += (
                f" {ROUNDINGS[layer.value_dtype].name}"
                if layer.pattern and layer.value_dtype in ROUNDINGS
                else ""
            )
            result += f", but {layer.warning}" if layer.warning else ""
            rows.append([layer.name, " x ".join(map(str, layer.shape)), f"{layer.bytes / 1e6:.2f}", result])
        return f"{table(rows, (0, 3))}\n{totals(self)}"


def totals(report: Report) -> str:
    sparse = sum(layer.pattern is not None for layer in report.layers)
    return (
        f"{sparse} of {len(report.layers)} linear layers are sparse; "
        f"their weights take {report.bytes / 1e6:.1f} MB, and {report.dense_bytes / 1e6:.1f} MB when dense"
    )


def summary(report: Report) -> str:
    """The report's totals, and then each thing that it says about any layer, once."""
    remarks = defaultdict(list)
    for layer in report.layers:
        if layer.reason or layer.warning:
            remarks[f"dense: {layer.reason}" if layer.reason else layer.warning].append(layer.name)
    lines = [totals(report)]
    for remark, names in remarks.items():
        others = f" and {len(names) - 3} more" if len(names) > 3 else ""
        lines.append(f"  {', '.join(names[:3])}{others}: {remark}")
    return "\n".join(lines)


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


def expert_weights(model: nn.Module) -> list[LayerReport]:
    reason = "stacked expert weights cannot be pruned yet"
    return [
        LayerReport(
            name=name,
            shape=tuple(each.shape),
            dense_bytes=each.nbytes,
            bytes=each.nbytes,
            value_dtype=each.dtype,
            reason=reason,
        )
        for name, each in stacked_experts(model).items()
    ]
