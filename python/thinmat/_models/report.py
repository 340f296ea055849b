"""What happened to each layer of a model."""

from dataclasses import dataclass

import torch

from thinmat._weights.quantize import NAMES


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
        width = max([len("layer"), *(len(layer.name) for layer in self.layers)])
        lines = [f"{'layer':{width}}  {'out x in':>14}  {'MB':>8}  result"]
        for layer in self.layers:
            shape, result = " x ".join(map(str, layer.shape)), layer.pattern or f"dense: {layer.reason}"
            result += f" {NAMES[layer.value_dtype]}" if layer.pattern and layer.value_dtype in NAMES else ""
            result += f", but {layer.warning}" if layer.warning else ""
            lines.append(f"{layer.name:{width}}  {shape:>14}  {layer.bytes / 1e6:8.2f}  {result}")
        return "\n".join([*lines, totals(self)])


def totals(report: Report) -> str:
    sparse = sum(layer.pattern is not None for layer in report.layers)
    return (
        f"{sparse} of {len(report.layers)} linear layers are sparse; "
        f"their weights take {report.bytes / 1e6:.1f} MB, and {report.dense_bytes / 1e6:.1f} MB when dense"
    )
