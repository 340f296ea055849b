"""What pruning each layer's inputs would cost a model's output, from one backward pass for each sample.

To second order the cost is the variance of g . d, where d is what the layer drops, and g is the gradient
there of a random direction in the output. For logits, that direction has the covariance of their Fisher
matrix, so that the cost is a KL divergence. Each token's product is squared by itself, which is much less
noisy than their sum, and misses only errors that many tokens share.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinmat._backend.console import progress
from thinmat._compress.batches import real_tokens
from thinmat._compress.inputs.samples import Sample
from thinmat._compress.quality import main_output, run_seeded
from thinmat._compress.replay import intercepted
from thinmat._nn.sparse_inputs import importance_of
from thinmat._nn.stacks import stacks_in


class Estimate(NamedTuple):
    """By the names of layers."""

    is_kl: bool
    harm: dict[str, float]  # a KL divergence, or else the square of a relative error
    work: Counter[str]  # multiply-adds
    mixed: set[str]  # those of a language model whose input does not keep its sequences apart


def _direction(sample: Sample, output: Any, generator: torch.Generator) -> tuple[bool, Tensor, float]:
    """Whether the output is logits, its product with a random direction, and the divisor of the squares."""
    is_logits, result = main_output(output)
    scored = result[:, -sample.scored :].flatten(0, 1) if sample.scored else real_tokens(result, sample.batch)
    rows = scored.float()
    noise = torch.randn(rows.shape, generator=generator).to(rows.device)
    if not is_logits:
        return False, (rows * noise).sum(), float(rows.detach().square().sum())
    chances = rows.detach().softmax(-1)
    noise *= chances.sqrt()
    return True, (rows * (noise - chances * noise.sum(-1, keepdim=True))).sum(), 2.0 * len(rows)


def estimate(
    model: nn.Module, layers: Mapping[str, nn.Module], candidates: Collection[str], samples: Sequence[Sample]
) -> Estimate:
    """The work is counted for all the `layers`, and for the model's stacks of experts."""
    names, importance = list(layers), {name: importance_of(layers[name]) for name in candidates}
    squares, total, generator = dict.fromkeys(candidates, 0.0), 0.0, torch.Generator().manual_seed(0)
    found = Estimate(False, {}, Counter(), set())
    probes: list[tuple[str, Tensor]] = []

    def probed(index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        name, x = names[index], (*args, *kwargs.values())[0]
        found.work[name] += x.shape[:-1].numel() * layers[name].get_parameter("weight").numel()
        if name not in candidates:
            return forward(*args, **kwargs)
        if sample.scored and x.shape[:-1] != sample.batch["input_ids"].shape:  # type: ignore[index]
            found.mixed.add(name)
            return forward(x)
        values = x.detach().to(importance[name].device)
        dropped = values - torch.ops.thinmat.prune_inputs(values, importance[name], sample.dense_tokens)
        probes.append((name, x.new_zeros(*x.shape[:-1], 1, requires_grad=True)))
        return forward(x + probes[-1][1] * dropped.to(x.device))

    stacks = list(stacks_in(model).items())
    holders = [model.get_submodule(name.rpartition(".")[0]) for name, _ in stacks]

    def counted(index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        (name, stack), expert_ids = stacks[index], (*args, *kwargs.values())[1]
        found.work[name] += expert_ids.numel() * stack.weight.shape[1:].numel()
        return forward(*args, **kwargs)

    with intercepted(layers.values(), probed), intercepted(holders, counted), torch.enable_grad():
        for sample in progress(samples, "measuring layers"):
            is_kl, value, size = _direction(sample, run_seeded(model, sample.batch), generator)
            total += size
            if probes and value.requires_grad:
                slopes = torch.autograd.grad(value, [each for _, each in probes], materialize_grads=True)
                for (name, _), slope in zip(probes, slopes, strict=True):
                    squares[name] += slope.float().square().sum()  # type: ignore[assignment]
            probes.clear()
    return found._replace(
        is_kl=is_kl, harm={name: float(each) / (total or 1) for name, each in squares.items()}
    )
