"""What quantising alone would do to a dense model, for comparison."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from thinmat._models.roles import other_matrices
from thinmat._models.survey import Obstacle, survey
from thinmat._nn import kinds
from thinmat._nn.stacks import called_for, layer_at

GROUP = 64


def _to_fp8(weight: torch.Tensor) -> torch.Tensor:
    scale = weight.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (weight / scale).to(torch.float8_e4m3fn).float().mul_(scale)


def _to_int4(weight: torch.Tensor) -> torch.Tensor:
    """Sixteen levels from each group's least weight to its greatest."""
    columns = weight.shape[-1]
    if spare := -columns % GROUP:
        weight = F.pad(weight.reshape(-1, columns), (0, spare), "replicate").view(*weight.shape[:-1], -1)
    groups = weight.unflatten(-1, (-1, GROUP))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    step = (high - low).clamp(min=1e-30) / 15
    rounded: torch.Tensor = (groups - low).div_(step).round_().mul_(step).add_(low)
    return rounded.flatten(-2)[..., :columns]


class DenseFormat(NamedTuple):
    round: Callable[[torch.Tensor], torch.Tensor]  # fp32, to nearest, along the last dimension
    row_bytes: Callable[[int], int]  # for a row of this many weights, with its scales


DENSE_FORMATS = {
    "fp8": DenseFormat(_to_fp8, lambda columns: columns + 4),
    "int4": DenseFormat(_to_int4, lambda columns: -(-columns // 2) + 4 * -(-columns // GROUP)),
}


class Matrix(NamedTuple):
    weight: nn.Parameter
    is_transposed: bool
    readers: list[nn.Module]  # its layer, and the layer's parent, which may read it itself


def matrices_of(model: nn.Module) -> list[Matrix]:
    """The weights that quantising tools round, which are those that pruning takes."""
    reasons = (
        Obstacle.PROTECTED,
        Obstacle.OFFLOADED,
        Obstacle.PACKED,
        Obstacle.COMPUTED,
        Obstacle.TIED,
        Obstacle.UNUSUAL,
    )
    found = []
    for site in survey(model, experts=True):
        layer = layer_at(model, site.name)
        if not site.reason(*reasons):
            parent = model.get_submodule(site.name.rpartition(".")[0])
            found.append(Matrix(layer.weight, kinds.is_transposed(layer), [called_for(layer), parent]))
    for name, weight, role in other_matrices(model):
        if role == "experts" and not weight.is_meta:
            found.append(Matrix(weight, False, [model.get_submodule(name.rpartition(".")[0])]))
    return [each for each in found if each.weight.numel()]


def bytes_saved(matrices: list[Matrix], kind: DenseFormat, element_size: int | None = None) -> int:
    """`element_size` is that of the weights in their files, if the model was loaded in another type."""
    saved = 0
    for weight, is_transposed, _ in matrices:
        columns = weight.shape[-2 if is_transposed else -1]
        row = columns * (element_size or weight.element_size())
        saved += weight.numel() // columns * (row - kind.row_bytes(columns))
    return saved


@contextlib.contextmanager
def rounding(matrices: list[Matrix], kind: DenseFormat) -> Iterator[None]:
    """Each weight is rounded only while its module runs, so that no second model is needed."""
    originals: dict[int, torch.Tensor] = {}
    read_by = defaultdict(list)
    for at, matrix in enumerate(matrices):
        for reader in dict.fromkeys(matrix.readers):
            read_by[reader].append(at)
    lent: list[list[int]] = []  # by each module that is running

    def enter(module: nn.Module, _: object) -> None:
        lent.append([at for at in read_by[module] if at not in originals])
        for at in lent[-1]:
            weight, is_transposed, _ = matrices[at]
            originals[at] = values = weight.data
            rounded = kind.round(values.mT.float()).mT if is_transposed else kind.round(values.float())
            weight.data = rounded.to(values.dtype).contiguous()

    def leave(*_: object) -> None:
        for at in lent.pop():
            matrices[at].weight.data = originals.pop(at)

    with contextlib.ExitStack() as hooks:
        for reader in read_by:
            hooks.enter_context(reader.register_forward_pre_hook(enter))
            hooks.enter_context(reader.register_forward_hook(leave))
        try:
            yield
        finally:
            for at, values in originals.items():
                matrices[at].weight.data = values
