"""thinmat inspect"""

import argparse
import dataclasses
from typing import Any

import torch

from thinmat._backend.console import table
from thinmat._backend.devices import describe_device, working_dtype
from thinmat._bench.speed import PREFILL_TOKENS
from thinmat._cli import common
from thinmat._cli.flags import choose_device
from thinmat._integrations.source import Source
from thinmat._models.kernels import kernel_for
from thinmat._models.report import foreign_experts, totals
from thinmat._models.sparsify import sparsify
from thinmat._models.survey import packed_layers
from thinmat._nn.kinds import dense_weight_of
from thinmat._nn.packed import PackedLayer
from thinmat._nn.stacks import layer_at
from thinmat._weights.formats import name_of


def _kernels(layer: PackedLayer, device: torch.device, config: Any) -> list[str]:
    """The kernels that serve decoding and prefill."""
    weight: Any = layer.weight.to(device, working_dtype(layer.weight.dtype, device))
    uses = getattr(config.get_text_config(), "num_experts_per_tok", 1) if weight.dim() == 3 else 1
    return [kernel_for(weight, tokens * uses) for tokens in (1, PREFILL_TOKENS[device.type])]


def run(options: argparse.Namespace) -> int:
    device, source = choose_device(options.device), Source(options.model)
    model = source.load(None)
    stored_packed = set(packed_layers(model))
    report = sparsify(model)
    kernels: dict[object, list[str]] = {}
    layers: list[dict[str, Any]] = []
    experts = foreign_experts(model)
    for each in (each for each in report.layers if each.name not in {one.name for one in experts}):
        layer, used = layer_at(model, each.name), ["dense", "dense"]
        if isinstance(layer, PackedLayer):
            weight, kind = layer.weight.unpack(), tuple(layer.weight._descriptor)
            used = kernels[kind] = kernels.get(kind) or _kernels(layer, device, model.config)
        else:
            weight = torch.as_tensor(dense_weight_of(layer))
        layers.append(
            dataclasses.asdict(each)
            | {
                "zeros": 1 - int(weight.count_nonzero()) / max(weight.numel(), 1),
                "quantizes_x": isinstance(layer, PackedLayer) and layer.weight.quantizes_x,
                "decode_kernel": used[0],
                "prefill_kernel": used[1],
            }
        )
    unknown = {"zeros": None, "quantizes_x": False, "decode_kernel": "dense", "prefill_kernel": "dense"}
    layers += [dataclasses.asdict(each) | unknown for each in experts]

    rows: list[list[object]] = [
        ["layer", "out x in", "type", "zeros", "MB", "pattern", "kernels: decode, prefill"]
    ]
    for row in layers:
        zeros = None if row["zeros"] is None else f"{row['zeros']:.0%}"
        how = row["reason"] or f"{row['decode_kernel']}, {row['prefill_kernel']}"
        how += f"; {row['warning']}" if row["warning"] else ""
        shape = " x ".join(map(str, row["shape"]))
        rows.append(
            [
                row["name"],
                shape,
                name_of(row["value_dtype"]) + ", inputs too" * row["quantizes_x"],
                zeros,
                f"{row['bytes'] / 1e6:.2f}",
                row["pattern"] or "dense",
                how,
            ]
        )
    lines = [table(rows, (0, 2, 5, 6)), "", totals(report)]
    lines.append(
        f"Format: {source.kind}, {source.file_bytes / 1e6:.1f} MB. Kernels are for {describe_device(device)}."
    )
    if any(each.pattern and each.name not in stored_packed for each in report.layers):
        lines.append("Sparse layers are shown as they would be after `thinmat convert`.")
    results = {"format": source.kind, "file_bytes": source.file_bytes, "device": describe_device(device)}
    common.publish(options, "\n".join(lines), results | {"layers": layers})
    return 0
