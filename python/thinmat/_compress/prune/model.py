"""Pruning whole models."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from thinmat._compress.batches import Batch, batches_for, batches_of, device_of, inferring
from thinmat._compress.prune.calibration import Calibration
from thinmat._compress.prune.defaults import best_method, first_tokens, language_model_in, own_text
from thinmat._compress.prune.journal import Journal
from thinmat._compress.prune.kernels import keep_largest
from thinmat._compress.prune.layer import rounded
from thinmat._compress.prune.outcome import UNREACHED, Layers, Outcome, changing_parts, overwrite, weight_of
from thinmat._compress.prune.pattern import parse_pattern
from thinmat._compress.prune.sensitivity import most_sensitive
from thinmat._compress.prune.solver import Recipe
from thinmat._compress.replay import find_blocks
from thinmat._compress.schedule import gathered, scheduled
from thinmat._models.report import LayerReport, Report, describe_layer, report_on
from thinmat._models.survey import NOT_PACKABLE, ONLY_TWO_FOUR, survey
from thinmat._models.swap import swapping
from thinmat._nn.grouped import packed_layer
from thinmat._nn.kinds import is_linear
from thinmat._nn.packed import PackedLayer, frozen
from thinmat._nn.stacks import DenseStack, called_for, layer_at
from thinmat._weights.packed import pack


def _grouped(layers: Layers, blocks: Iterable[nn.Module]) -> tuple[list[dict[str, nn.Module]], Layers]:
    """The layers of each block, and those of none. A layer that blocks share goes with the first."""
    names = defaultdict(list)
    for name, layer in layers.items():
        names[called_for(layer)].append(name)
    groups = [
        {name: layers[name] for each in block.modules() for name in names.pop(each, ())} for block in blocks
    ]
    return groups, {name: layers[name] for rest in names.values() for name in rest}


def _movable_to(model: nn.Module, device: torch.device | str | None) -> torch.device | None:
    """A model that accelerate has placed runs where it was told to."""
    if device is None or any(hasattr(each, "_hf_hook") for each in model.modules()):
        return None
    return torch.empty(0, device=device).device


class Pruning:
    """Making one checks the request and sorts the layers, and changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        skip: Iterable[str],
        keep_dense: float,
        include: Iterable[str] = (),
    ) -> None:
        if not 0 <= keep_dense <= 1:
            raise ValueError(f"keep_dense is {keep_dense}; expected a share of the weights, from 0 to 1")
        if keep_dense and recipe.method == "magnitude":
            raise ValueError(
                "keep_dense measures layers on calibration data, which 'magnitude' does not take"
            )
        sites = survey(model, skip, include, experts=True)
        if recipe.rounding and is_linear(model):
            raise TypeError("a single layer cannot be swapped in place; use thinmat.prune")
        self.model, self.recipe, self.keep_dense = model, recipe, keep_dense
        self.names = {site.name: site.names for site in sites}
        self.outcomes: dict[str, Outcome] = {}
        layers = {}
        for site in sites:
            module, reason = layer_at(model, site.name), site.reason(*NOT_PACKABLE)
            if site.role == "experts" and recipe.pattern.is_blocks:
                reason = reason or ONLY_TWO_FOUR
            if reason or isinstance(module, PackedLayer):
                self.outcomes[site.name] = Outcome(reason=reason)
            else:
                layers[site.name] = module
        self.layers_by_block, others = _grouped(layers, find_blocks(model).values())
        self.layers_by_block[-1] |= others

    def run(
        self,
        batches: Sequence[Batch],
        device: torch.device | None,
        group: "dist.ProcessGroup | None",
        journal: Journal,
        reader: nn.Module | None = None,
        packs: bool = False,
    ) -> Report:
        """`reader` takes the batches, if the model only wraps it. `packs` also packs what has a kernel."""
        reader = self.model if reader is None else reader
        if self.recipe.method == "magnitude":
            with inferring(self.model):
                self._by_magnitude(device, journal)
        elif any(self.layers_by_block):
            self._calibrated(
                reader, batches_for(reader, batches), _movable_to(reader, device), group, journal
            )
        with swapping(self.model) as swap:
            for layers in self.layers_by_block:
                for name in list(layers):
                    if packed := self._finish(name, layers.pop(name), packs):
                        packed.weight = frozen(journal.put_away(packed.weight))
                        swap(packed, *self.names[name])
        reports = (
            describe_layer(
                name, layer_at(self.model, name), self.recipe.pattern.name, self.outcomes[name].reason
            )
            for name in self.names
        )
        return dataclasses.replace(
            report_on(self.model, map(self._with_notes, reports)), method=self.recipe.method
        )

    def _by_magnitude(self, device: torch.device | None, journal: Journal) -> None:
        for index in journal.track(range(len(self.layers_by_block))):
            journal.begin(layers := self.layers_by_block[index])
            for layer in layers.values():
                overwrite(
                    layer, keep_largest(weight_of(layer).to(device or device_of(layer)), self.recipe.pattern)
                )
            self.outcomes |= (outcomes := dict.fromkeys(layers, Outcome()))
            journal.record(index, layers, outcomes)

    def _calibrated(
        self,
        reader: nn.Module,
        batches: Sequence[Batch],
        device: torch.device | None,
        group: "dist.ProcessGroup | None",
        journal: Journal,
    ) -> None:
        layers = {name: layer for block in self.layers_by_block for name, layer in block.items()}
        if language_model_in(reader) and any(isinstance(each, DenseStack) for each in layers.values()):
            batches = [*batches, *first_tokens(batches)]
        with scheduled(reader, batches, [*map(called_for, layers.values())], device, group) as schedule:
            groups, unreached = _grouped(layers, schedule.blocks)
            self.outcomes |= dict.fromkeys(unreached, Outcome(reason=UNREACHED))
            if self.keep_dense:
                spared = most_sensitive(schedule, groups, self.recipe.pattern, self.keep_dense)
                sensitive = Outcome(reason="it is among the most sensitive")
                self.outcomes |= dict.fromkeys(gathered(spared, group)[0], sensitive)
            calibration = Calibration(schedule, self.recipe, group)
            for index in journal.track(range(len(groups))):
                left = {name: each for name, each in groups[index].items() if name not in self.outcomes}
                journal.begin(left)
                with calibration.working_on(index, left):
                    if (earlier := journal.recall(index)) is None:
                        outcomes = calibration.prune_block(index, left)
                    else:
                        weights, outcomes = earlier
                        for name, layer in left.items():
                            for part, values in changing_parts(layer).items():
                                values.copy_(weights[f"{name}.{part}"])
                self.outcomes |= outcomes
                journal.record(index, left, outcomes)

    def _finish(self, name: str, layer: nn.Module, packs: bool) -> PackedLayer | None:
        """Rounds the weight. One that needs scales always goes into a new layer."""
        outcome, weight = self.outcomes[name], weight_of(layer)
        if outcome.reason:
            return None
        if not self.recipe.rounding:
            if self.recipe.dtype not in (None, weight.dtype):
                overwrite(layer, rounded(weight.detach(), self.recipe))
            is_packed = packs and self.recipe.pattern.has_kernel
            return packed_layer(layer, pack(weight, self.recipe.pattern.name)) if is_packed else None
        scale = None if outcome.scale is None else outcome.scale.to(weight.device)
        packed = pack(weight, dtype=self.recipe.dtype, scale=scale, group_size=self.recipe.group_size)
        return packed_layer(layer, packed)

    def _with_notes(self, report: LayerReport) -> LayerReport:
        notes = [report.warning, self.outcomes[report.name].note]
        if report.pattern == self.recipe.pattern.name and not self.recipe.pattern.has_kernel:
            notes.append("no kernel takes this pattern, so it will not be faster")
        return dataclasses.replace(report, warning="; ".join(filter(None, notes)) or None)


def prune_model(
    model: nn.Module,
    pattern: str | float = "2:4",
    *,
    method: str | None = None,
    calibration: Iterable[Batch] | None = None,
    sparsity: float | None = None,
    dtype: torch.dtype | None = None,
    group_size: int | None = None,
    skip: Iterable[str] = (),
    include: Iterable[str] = (),
    keep_dense: float = 0.0,
    permute: bool = False,
    device: torch.device | str | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> Report:
    """Prunes a model's linear layers and experts in place, as `prune` does. `sparsify` then packs them.

    Every method but "magnitude" learns from `calibration`: batches, each the model's first argument or a dict
    of its arguments. Without any, a causal language model of transformers writes its own. The default method
    is "refit", and "magnitude" only for blocks, or where there is no data to be had. The report names it.

    Blocks go in order, and visit `device` one at a time. Each member of a `process_group` gives its own
    batches, and all end with the same weights.

    Layers whose full name matches one of the `skip` patterns, such as "*.down_proj", are left alone. So are
    heads, routers, embeddings and adapters, unless `include` names them, and the most sensitive layers, up to
    the share `keep_dense` of the weights. An 8-bit or int4 `dtype` needs scales, so its layers are packed
    at once. `group_size` is as for `pack`.

    `permute` first reorders each MLP's neurons to suit 2:4. That changes no output and loses a little less,
    but adapters that were trained on the dense model no longer fit.
    """
    parsed = parse_pattern(pattern, sparsity)
    writer = language_model_in(model) if calibration is None and isinstance(model, nn.Module) else None
    has_data = calibration is not None or writer is not None
    chosen = best_method(parsed, has_data) if method is None else method
    recipe = Recipe(parsed, chosen, dtype, group_size, permute)
    pruning = Pruning(model, recipe, skip, keep_dense, include)
    if method == "magnitude" and calibration is not None:
        raise ValueError("method 'magnitude' takes no calibration; leave out `method` for the best one")
    if recipe.method != "magnitude" and not has_data:
        raise ValueError(f"method {method!r} needs calibration: a list of batches that the model takes")
    batches: Sequence[Batch] = [] if calibration is None else batches_of(calibration)
    source = "on calibration data" if batches else None
    if method is None and parsed.is_blocks:
        source = "alone, as blocks always are"
    elif method is None and not has_data:
        source = "for want of data; give `calibration` for a much better model"
    if writer is not None and recipe.method != "magnitude" and any(pruning.layers_by_block):
        batches = text = own_text(writer, _movable_to(model, device), process_group)
        source = f"on {sum(each.numel() for each in text):,} tokens that the model wrote"
    place = None if device is None else torch.device(device)
    report = pruning.run(batches, place, process_group, Journal(), writer)
    return dataclasses.replace(report, calibration=source)
