"""Pruning whole models."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn

from thinmat._compress.batches import Batch, batches_of, device_of, inferring
from thinmat._compress.prune.calibration import Calibration, Layers, Outcome, overwrite, weight_of
from thinmat._compress.prune.kernels import keep_largest
from thinmat._compress.prune.layer import rounded
from thinmat._compress.prune.pattern import parse_pattern
from thinmat._compress.prune.sensitivity import most_sensitive
from thinmat._compress.prune.solver import Recipe
from thinmat._compress.replay import Replay, find_blocks, visiting
from thinmat._models.report import LayerReport, Report, describe_layer, expert_weights
from thinmat._models.survey import NOT_PACKABLE, Obstacle, is_linear, survey
from thinmat._models.swap import swapping
from thinmat._nn.sparse import SparseLinear
from thinmat._weights.packed import pack


class Journal:
    """Hears of each finished block, and may know one from an earlier run. This one remembers nothing."""

    def track(self, indices: range) -> Iterable[int]:
        """The blocks, perhaps with their progress shown."""
        return indices

    def recall(self, index: int) -> tuple[dict[str, torch.Tensor], dict[str, Outcome]] | None:
        """The block's pruned weights, and what became of its layers."""
        return None

    def record(self, index: int, layers: Layers, outcomes: Mapping[str, Outcome]) -> None:
        pass


class Pruning:
    """Making one checks the request and sorts the layers, and changes nothing."""

    def __init__(self, model: nn.Module, recipe: Recipe, skip: Iterable[str], keep_dense: float) -> None:
        if not 0 <= keep_dense <= 1:
            raise ValueError(f"keep_dense is {keep_dense}; expected a share of the weights, from 0 to 1")
        if keep_dense and recipe.method == "magnitude":
            raise ValueError(
                "keep_dense measures layers on calibration data, which 'magnitude' does not take"
            )
        sites = survey(model, skip)
        if recipe.rounding and is_linear(model):
            raise TypeError("a single layer cannot be swapped in place; use thinmat.prune")
        self.model, self.recipe, self.keep_dense = model, recipe, keep_dense
        self.names = {site.name: site.names for site in sites}
        self.blocks = find_blocks(model)
        places = {
            id(each): index for index, block in enumerate(self.blocks.values()) for each in block.modules()
        }
        self.outcomes: dict[str, Outcome] = {}
        self.layers_by_block: list[dict[str, nn.Module]] = [{} for _ in self.blocks]
        for site in sites:
            name, module = site.name, model.get_submodule(site.name)
            reason = site.reason(Obstacle.HEAD, *NOT_PACKABLE)
            if not reason and id(module) not in places and recipe.method != "magnitude":
                reason = "it is outside the blocks, which alone are calibrated"
            if reason or isinstance(module, SparseLinear):
                self.outcomes[name] = Outcome(reason=reason)
            else:
                self.layers_by_block[places.get(id(module), 0)][name] = module

    def run(
        self,
        batches: Sequence[Batch],
        device: torch.device | None,
        group: "dist.ProcessGroup | None",
        journal: Journal,
    ) -> Report:
        with inferring(self.model):
            if self.recipe.method == "magnitude":
                self._by_magnitude(device, journal)
            else:
                self._calibrated(Replay(self.model, batches, device), group, journal)
        with swapping(self.model) as swap:
            for layers in self.layers_by_block:
                for name in list(layers):
                    if packed := self._finish(name, layers.pop(name)):
                        swap(packed, *self.names[name])
        reports = (
            describe_layer(
                name, self.model.get_submodule(name), self.recipe.pattern.name, self.outcomes[name].reason
            )
            for name in self.names
        )
        return Report(layers=(*map(self._with_notes, reports), *expert_weights(self.model)))

    def _by_magnitude(self, device: torch.device | None, journal: Journal) -> None:
        for index in journal.track(range(len(self.blocks))):
            for name, layer in self.layers_by_block[index].items():
                overwrite(
                    layer, keep_largest(weight_of(layer).to(device or device_of(layer)), self.recipe.pattern)
                )
                self.outcomes[name] = Outcome()

    def _calibrated(self, replay: Replay, group: "dist.ProcessGroup | None", journal: Journal) -> None:
        if self.keep_dense:
            spared = [most_sensitive(replay, self.layers_by_block, self.recipe.pattern, self.keep_dense)]
            if group is not None:
                dist.broadcast_object_list(spared, group=group, group_src=0)
            self.outcomes |= dict.fromkeys(spared[0], Outcome(reason="it is among the most sensitive"))
        calibration = Calibration(replay, self.recipe, group)
        for index in journal.track(range(len(self.blocks))):
            layers = {
                name: each for name, each in self.layers_by_block[index].items() if name not in self.outcomes
            }
            with visiting(replay.blocks[index], replay.devices[index]):
                if (earlier := journal.recall(index)) is None:
                    outcomes = calibration.prune_block(index, layers)
                else:
                    weights, outcomes = earlier
                    calibration.advance(index, calibration.dense_hidden)
                    for name, layer in layers.items():
                        overwrite(layer, weights[name])
                    calibration.advance(index, calibration.hidden)
            self.outcomes |= outcomes
            journal.record(index, layers, outcomes)

    def _finish(self, name: str, layer: nn.Module) -> SparseLinear | None:
        """Rounds the weight. One that needs scales goes into a new layer."""
        outcome, weight = self.outcomes[name], weight_of(layer)
        if outcome.reason or self.recipe.dtype is None:
            return None
        if not self.recipe.rounding:
            overwrite(layer, rounded(weight.detach(), self.recipe))
            return None
        scale = None if outcome.scale is None else outcome.scale.to(weight.device)
        packed = pack(weight, dtype=self.recipe.dtype, scale=scale)
        return SparseLinear.from_packed(packed, getattr(layer, "bias", None)).train(layer.training)

    def _with_notes(self, report: LayerReport) -> LayerReport:
        notes = [report.warning, self.outcomes[report.name].note]
        if report.pattern == self.recipe.pattern.name and not self.recipe.pattern.has_kernel:
            notes.append("no kernel takes this pattern, so it will not be faster")
        return dataclasses.replace(report, warning="; ".join(filter(None, notes)) or None)


def prune_model(
    model: nn.Module,
    pattern: str | float = "2:4",
    *,
    method: str = "magnitude",
    calibration: Iterable[Batch] | None = None,
    sparsity: float | None = None,
    dtype: torch.dtype | None = None,
    skip: Iterable[str] = (),
    keep_dense: float = 0.0,
    device: torch.device | str | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> Report:
    """Prunes a model's linear layers in place, as `prune` does. They stay dense tensors until `sparsify`.

    Every method but "magnitude" needs `calibration`: batches, each the model's first argument or a dict of
    its arguments. Blocks then go in order, and visit `device` one at a time. Each member of a `process_group`
    gives its own batches, and all end with the same weights.

    Embeddings, tied weights and the output head are left alone, as are layers whose full name matches one of
    the `skip` patterns, such as "*.down_proj". So are the most sensitive layers, up to the share `keep_dense`
    of the weights. An 8-bit `dtype` needs scales, so its layers become SparseLinear at once.
    """
    recipe = Recipe(parse_pattern(pattern, sparsity), method, dtype)
    pruning = Pruning(model, recipe, skip, keep_dense)
    if method == "magnitude" and calibration is not None:
        raise ValueError(
            "method 'magnitude' takes no calibration; did you mean 'wanda', 'sparsegpt' or 'refit'?"
        )
    if method != "magnitude" and calibration is None:
        raise ValueError(f"method {method!r} needs calibration: a list of batches that the model takes")
    batches = [] if calibration is None else batches_of(calibration)
    return pruning.run(batches, None if device is None else torch.device(device), process_group, Journal())
