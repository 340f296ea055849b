"""Finding the thresholds that give a wanted sparsity, and measuring what they reach."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinmat._backend.console import table
from thinmat._compress.batches import Batch, batches_for, calibrating, real_tokens, run_batch
from thinmat._models.apply_thresholds import candidates
from thinmat._models.thresholds import Thresholds, check_method
from thinmat._nn.kinds import dense_weight_of
from thinmat._nn.threshold import ThresholdLinear, ThresholdMLP, activation_of
from thinmat._ops.activations import activate
from thinmat._ops.gather.dense import is_dropped

# A magnitude's bin is its fp32 exponent and first eight fraction bits, so a bin is at most 0.4% wide.
BIN_SHIFT = 15
BINS = 1 << (31 - BIN_SHIFT)
FIRST_INFINITE_BIN = 0x7F800000 >> BIN_SHIFT


class _Pass:
    """Runs batches through a model in evaluation mode with hooks on it, and leaves it as it was."""

    def __init__(self, model: nn.Module, data: Iterable[Batch]) -> None:
        self.model, self.batches, self.hooks = model, batches_for(model, data), contextlib.ExitStack()
        self.batch: Batch = {}

    def real_tokens(self, values: Tensor) -> Tensor:
        return real_tokens(values, self.batch)

    def run(self) -> None:
        with self.hooks, calibrating(self.model):
            for batch in self.batches:
                self.batch = batch
                run_batch(self.model, batch)


class _Quantile:
    """A histogram of one module's magnitudes, and the threshold that it gives so far."""

    def __init__(self, name: str, sparsity: float) -> None:
        self.name, self.sparsity = name, sparsity
        self.counts = torch.zeros(BINS, dtype=torch.int64)
        self.threshold: float | None = None

    def add(self, values: Tensor) -> float:
        bins = values.float().abs().flatten().view(torch.int32) >> BIN_SHIFT
        self.counts += torch.bincount(bins, minlength=BINS).cpu()
        if self.counts[FIRST_INFINITE_BIN:].any():
            raise ValueError(f"{self.name} saw an infinity or a NaN during calibration")
        below = self.counts.cumsum(0).double()
        if not below[-1]:
            return 0.0
        last = int((below - self.sparsity * below[-1]).abs().argmin())  # of the bins that are dropped
        edge = torch.tensor(((last + 1) << BIN_SHIFT) - 1, dtype=torch.int32).view(torch.float32)
        self.threshold = float(edge) if last else 0.0
        return self.threshold


def _mask_input(run: _Pass, quantile: _Quantile, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].masked_fill(is_dropped(inputs[0], quantile.add(run.real_tokens(inputs[0]))), 0)


def _mask_gate(run: _Pass, quantile: _Quantile, activation: str | None, *call: Any) -> Tensor:
    gate: Tensor = call[-1]  # every activation takes zero to zero
    active = activate(gate, activation)
    return gate.masked_fill(is_dropped(active, quantile.add(run.real_tokens(active))), 0)


def calibrate_thresholds(
    model: nn.Module,
    calibration: Iterable[Batch],
    sparsity: float,
    *,
    method: str = "teal",
    skip: Iterable[str] = (),
) -> Thresholds:
    """Finds, for each module, the magnitude below which a share `sparsity` of its activations lie.

    "teal" thresholds the input of each linear layer, and "cats" the activated gate of each gated MLP. A batch
    is token ids or a tokenizer's output, whose padding is ignored. Each module is calibrated with the earlier
    ones already sparse. The model is not changed. `skip` is as for `sparsify`.
    """
    check_method(method)
    if not 0 <= sparsity < 1:
        raise ValueError(f"sparsity is {sparsity}; expected at least 0 and less than 1")
    found = candidates(model, method, skip)
    modules = {name: module for name, (module, reason) in found.items() if not reason}
    if any(isinstance(module, ThresholdLinear | ThresholdMLP) for module in model.modules()):
        raise ValueError("the model has thresholds already; calibrate the dense model")
    if not modules:
        kind = "linear layer" if method == "teal" else "gated MLP"
        why = next((f"; for {name}, {reason}" for name, (_, reason) in found.items()), "")
        raise ValueError(f"the model has no {kind} to threshold{why}")
    run, quantiles = _Pass(model, calibration), {name: _Quantile(name, sparsity) for name in modules}
    for name, module in modules.items():
        if method == "teal":
            hook = module.register_forward_pre_hook(partial(_mask_input, run, quantiles[name]))
        else:
            mask = partial(_mask_gate, run, quantiles[name], activation_of(module))
            hook = module.get_submodule("gate_proj").register_forward_hook(mask)
        run.hooks.enter_context(hook)
    run.run()
    # A module that saw no tokens gets no threshold, and stays dense.
    values = {name: each.threshold for name, each in quantiles.items() if each.threshold is not None}
    return Thresholds(method=method, values=values)


@dataclass(frozen=True, kw_only=True)
class SparsityReport:
    """The share of activations that each thresholded module skipped. Print it for a table."""

    layers: Mapping[str, float]
    sparsity: float  # their mean, weighted by the modules' sizes
    weights_skipped: float  # the share of all the model's linear weights that one token does not read

    def __str__(self) -> str:
        lines = [
            table([("module", "skipped"), *((name, f"{share:.1%}") for name, share in self.layers.items())])
        ]
        lines.append(
            f"{self.sparsity:.1%} of the activations of {len(self.layers)} modules are skipped, "
            f"and so {self.weights_skipped:.1%} of the model's linear weights"
        )
        return "\n".join(lines)


def _count_dropped(run: _Pass, tally: list[int], module: Any, inputs: tuple[Tensor, ...]) -> None:
    dropped = module._dropped(run.real_tokens(inputs[0]))
    tally[0] += int(dropped.sum())
    tally[1] += dropped.numel()


def measure_sparsity(model: nn.Module, batches: Iterable[Batch]) -> SparsityReport:
    """Runs a model that has thresholds, and reports the sparsity that they reach on these batches."""
    run, tallies, sizes, linear_weights = _Pass(model, batches), {}, {}, 0
    for name, module in model.named_modules():
        if isinstance(module, ThresholdLinear) or dense_weight_of(module) is not None:
            linear_weights += module.get_parameter("weight").numel()
        if isinstance(module, ThresholdLinear | ThresholdMLP):
            is_linear = isinstance(module, ThresholdLinear)
            sizes[name] = module.weight.numel() if is_linear else 2 * module.up_proj.weight.numel()  # type: ignore[union-attr, operator]
            tallies[name] = [0, 0]
            run.hooks.enter_context(
                module.register_forward_pre_hook(partial(_count_dropped, run, tallies[name]))
            )
    if not tallies:
        raise ValueError("the model has no thresholds; call apply_thresholds first")
    run.run()
    layers = {name: dropped / seen for name, (dropped, seen) in tallies.items() if seen}
    skipped = sum(share * sizes[name] for name, share in layers.items())
    return SparsityReport(
        layers=layers,
        sparsity=skipped / max(1, sum(sizes[name] for name in layers)),
        weights_skipped=skipped / max(1, linear_weights),
    )
