"""Reordering an MLP's neurons before pruning, so that the large weights of its last layer compete less.

2:4 keeps two of each four adjacent columns. Moving a column, and the rows of the layers that feed it, changes
nothing that the model computes, and costs nothing at run time.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from thinmat._compress.prune.outcome import Layers, weight_of
from thinmat._compress.replay import intercepted

PERMUTED = "its neurons were reordered, so the dense model's adapters do not fit it"
TURNS, EXCHANGES = 8, 16  # twice as many turns gain another 3% of what these do

Run = Callable[[], Sequence[torch.Tensor]]


class Mlp(NamedTuple):
    """By the names of layers. An `up` has a row for each neuron, or two if it holds the gate too."""

    ups: tuple[str, ...]
    down: str


def _reordered(values: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Along the last axis, or each half of it."""
    return torch.unflatten(values, -1, (-1, len(order)))[..., order.to(values.device)].flatten(-2)


def _agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """To well under a rounding error. NaN never agrees."""
    allowed = max(1e-5, torch.finfo(expected.dtype).eps / 4) * expected.float().norm()
    return actual.shape == expected.shape and bool((actual.float() - expected).norm() <= allowed)


def _noise(order: torch.Tensor, seed: int, forward: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    y = forward(*args, **kwargs)
    return _reordered(
        torch.empty_like(y).normal_(generator=torch.Generator(y.device).manual_seed(seed)), order
    )


def _is_exact(run: Run, ups: Sequence[nn.Module], down: nn.Module) -> bool:
    """Shuffling the ups' results must shuffle down's input alike, and reach nothing else.

    Those results are replaced by noise, so that no neuron is idle in the trial.
    """
    width, inputs = weight_of(down).shape[1], []
    shuffle = torch.randperm(width, generator=torch.Generator().manual_seed(0))

    def first_input(_: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs.append((*args, *kwargs.values())[0].clone())
        return forward(inputs[0])

    outputs = []
    for order in (torch.arange(width), shuffle):
        with intercepted(ups, functools.partial(_noise, order)), intercepted([down], first_input):
            outputs.append(run())
    follows = len(inputs) == 2 and inputs[0].any() and _agree(inputs[1], _reordered(inputs[0], shuffle))
    return bool(follows) and all(itertools.starmap(_agree, zip(*outputs, strict=True)))


def find_mlps(run: Run, layers: Layers, families: Iterable[Sequence[str]]) -> Iterator[Mlp]:
    """`run` gives a block's outputs. A family is the layers that read one tensor; they come in order."""
    earlier: list[list[str]] = []
    for family in ([name for name in each if name in layers] for each in families):
        if len(family) == 1 and (width := weight_of(layers[family[0]]).shape[1]) % 4 == 0:
            fitting = (
                tuple(name for name in each if len(weight_of(layers[name])) in (width, 2 * width))
                for each in reversed(earlier)
            )
            ups = next(filter(None, fitting), ())
            if ups and _is_exact(run, [layers[name] for name in ups], layers[family[0]]):
                yield Mlp(ups, family[0])
        earlier.append(family)


def _assignment(cost: torch.Tensor) -> torch.Tensor:
    """A cheap column for each row. Two rows exchange theirs whenever each is the other's best partner."""
    columns = rows = torch.arange(len(cost), device=cost.device)
    for _ in range(EXCHANGES):
        change = cost[:, columns]
        change = change - change.diagonal()[:, None]
        gain, partner = (change + change.T).min(1)
        columns = columns[torch.where((partner[partner] == rows) & (gain < 0), partner, rows)]
    return columns


def best_order(scores: torch.Tensor) -> torch.Tensor:
    """An order of the columns in which 2:4 drops little of the scores' squares.

    Each group starts with a column from each quarter by size. In a turn, every group gives one up and takes
    another. In each row it then drops the smaller of the newcomer and the middle one of its other three.
    Their product stands in for that square, so that one matrix product prices every choice.
    """
    columns = (scores / scores.max().clamp(min=1e-30)).T.contiguous()
    places = columns.square().sum(1).argsort(stable=True).view(4, -1)
    for _ in range(TURNS):
        a, b, c, leaving = (columns[each] for each in places)
        middle = a.clamp(torch.minimum(b, c), torch.maximum(b, c))
        places = torch.stack([places[3][_assignment(middle @ leaving.T)], *places[:3]])
    return places.T.flatten()


def order_for(down: nn.Module, squares: torch.Tensor) -> torch.Tensor:
    """By Wanda's score. `squares` has the mean square of each of the layer's inputs."""
    return best_order(weight_of(down).float().abs() * squares.sqrt())


def reorder(ups: Sequence[nn.Module], down: nn.Module, order: torch.Tensor) -> None:
    biases = (each.bias for each in ups if getattr(each, "bias", None) is not None)
    values: Any
    for values in (*(weight_of(each).T for each in ups), *biases, weight_of(down)):
        with torch.inference_mode(values.is_inference()), torch.no_grad():
            values.copy_(_reordered(values, order))
