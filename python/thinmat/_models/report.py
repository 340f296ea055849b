"""What happened to each layer of a model."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn

from thinmat._backend.console import table
from thinmat._models.fusion import fusions_of
from thinmat._models.roles import REASONS, linear_roles, other_matrices
from thinmat._nn.kinds import dense_weight_of
from thinmat._nn.packed import PackedLayer
from thinmat._nn.stacks import stacks_in
from thinmat._weights.break_even import below_break_even
from thinmat._weights.formats import ROUNDINGS


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One layer. It has either a `pattern`, or the `reason` why it was left dense.

    A sparse layer that is likely to be slower than dense, or that could not be quantised as asked,
    has a `warning`. Its `role` is "linear", "head", "router", "embedding", "adapter", "experts",
    "convolution" or "other". `fusion` names the layers with which it runs as one product.
    """

    name: str
    shape: tuple[int, ...]
    dense_bytes: int
    bytes: int
    pattern: str | None = None
    reason: str | None = None
    warning: str | None = None
    value_dtype: torch.dtype | None = None
    role: str = "linear"
    fusion: str | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """A model's linear layers in order, and then its stacked experts. Print it for a table.

    `others` has every other weight matrix, and `parameters` counts the whole model's.
    """

    layers: tuple[LayerReport, ...]
    others: tuple[LayerReport, ...] = ()
    parameters: int = 0
    method: str | None = None  # of pruning
    calibration: str | None = None  # in words, such as "on 16,384 tokens"

    @property
    def sparse_share(self) -> float:
        """The share of the model's parameters that lies in sparse layers."""
        sparse = sum(math.prod(layer.shape) for layer in self.layers if layer.pattern)
        return sparse / max(self.parameters or sum(math.prod(layer.shape) for layer in self.layers), 1)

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
        for layer in self.layers + self.others:
            result = layer.pattern or f"dense: {layer.reason}"
            result += (
                f" {ROUNDINGS[layer.value_dtype].name}"
                if layer.pattern and layer.value_dtype in ROUNDINGS
                else ""
            )
            result += f", {layer.fusion}" if layer.fusion else ""
            result += f", but {layer.warning}" if layer.warning else ""
            rows.append([layer.name, " x ".join(map(str, layer.shape)), f"{layer.bytes / 1e6:.2f}", result])
        return f"{table(rows, (0, 3))}\n{totals(self)}"


def totals(report: Report) -> str:
    sparse = sum(layer.pattern is not None for layer in report.layers)
    lines = [
        f"{sparse} of {len(report.layers)} linear layers are sparse; "
        f"all of them take {report.bytes / 1e6:.1f} MB, and {report.dense_bytes / 1e6:.1f} MB when dense"
    ]
    if report.parameters:
        lines.append(f"Sparse layers hold {report.sparse_share:.1%} of the model's parameters")
    if fused := sum(layer.fusion is not None for layer in report.layers):
        lines.append(f"{fused} layers run fused with others that read the same input")
    if report.method:
        lines.append(f"Pruned by {report.method} {report.calibration or ''}".rstrip())
    return "\n".join(lines)


def summary(report: Report) -> str:
    """The report's totals, and then each thing that it says about any layer, once."""
    remarks = defaultdict(list)
    for layer in report.layers + report.others:
        if layer.reason or layer.warning:
            remarks[f"dense: {layer.reason}" if layer.reason else layer.warning].append(layer.name)
    lines = [totals(report)]
    for remark, names in remarks.items():
        others = f" and {len(names) - 3} more" if len(names) > 3 else ""
        lines.append(f"  {', '.join(names[:3])}{others}: {remark}")
    return "\n".join(lines)


def describe_layer(name: str, module: nn.Module, pattern: str, reason: str | None) -> LayerReport:
    if isinstance(module, PackedLayer):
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
        bytes=weight.nbytes if isinstance(module, PackedLayer) else dense_bytes,
        pattern=None if reason else pattern,
        value_dtype=module.weight.value_dtype if isinstance(module, PackedLayer) else weight.dtype,
        reason=reason,
        warning=below_break_even(module.weight) if isinstance(module, PackedLayer) else None,
    )


def report_on(model: nn.Module, layers: Iterable[LayerReport]) -> Report:
    """Completes what a verb says about the layers. Those of an earlier report may be given too."""
    roles, rest = linear_roles(model), _describe_others(model)
    fusions, given = fusions_of(model), {each.name: each for each in layers}
    linear = [
        replace(each, role=roles[each.name], fusion=fusions.get(model.get_submodule(each.name)))
        for each in given.values()
        if each.name in roles
    ]
    stacks = [
        replace(
            given.get(name) or describe_layer(name, stack, "", "it is a stack of experts"), role="experts"
        )
        for name, stack in stacks_in(model).items()
    ]
    sized = (each for each in model.parameters() if not isinstance(each, nn.UninitializedParameter))
    return Report(
        layers=(*linear, *stacks, *(each for each in rest if each.role == "experts")),
        others=tuple(each for each in rest if each.role != "experts"),
        parameters=sum(each.numel() for each in sized),
    )


def foreign_experts(model: nn.Module) -> list[LayerReport]:
    """Stacked experts that do not follow transformers' interface, and so stay dense."""
    return [each for each in _describe_others(model) if each.role == "experts"]


def _describe_others(model: nn.Module) -> list[LayerReport]:
    return [
        LayerReport(
            name=name,
            shape=tuple(weight.shape),
            dense_bytes=weight.nbytes,
            bytes=weight.nbytes,
            value_dtype=weight.dtype,
            reason=REASONS[role],
            role=role,
        )
        for name, weight, role in other_matrices(model)
    ]
