"""Muon for the pruned matrices and Adam for the vectors, on fp32 masters.

PyTorch's Muon takes one matrix at a time, and knows of no master, mask or rounding. Here matrices of one
shape are stacked, which takes a few large kernels, and `step` never waits for the GPU.
"""

import itertools
import math
import statistics
from collections import defaultdict

import torch
from torch import nn

from thinmat._compress.recover.copies import SCALE, Target
from thinmat._compress.recover.grids import best_scales, in_8_bits, in_int4
from thinmat._compress.recover.world import World
from thinmat._nn.masks import groups_of_four
from thinmat._weights.quantize import int4_scales

MOMENTUM, SQUARES = 0.9, 0.98
STACK_ELEMENTS = 2**26  # bounds the temporaries
TUNED_WIDTH = 576  # a wider model takes smaller steps
VECTOR_RATE, LEAST_VECTOR_SIZE = 3.0, 0.05


def orthogonal(matrices: torch.Tensor) -> torch.Tensor:
    """Each singular value goes near 1, by Muon's Newton-Schulz iteration."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if is_tall else matrices).flatten(0, -3)
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return torch.unflatten(x.mT if is_tall else x, 0, matrices.shape[:-2])


def two_largest(merit: torch.Tensor) -> torch.Tensor:
    """Of each four along a row, with ties to the earlier. Sorting so many short rows would be slow."""
    members = groups_of_four(merit).unbind(-1)
    ahead = [torch.zeros_like(each, dtype=torch.uint8) for each in members]
    for first, second in itertools.combinations(range(4), 2):
        wins = members[first] >= members[second]
        ahead[second] += wins
        ahead[first] += ~wins
    return (torch.stack(ahead, -1) < 2).flatten(-2)[..., : merit.shape[-1]]


class _Group:
    def __init__(self, targets: list[Target], model: nn.Module, world: World) -> None:
        self.targets, self.world = targets, world
        self.parameters = [model.get_parameter(each.name) for each in targets]

    def weights(self) -> list[torch.Tensor]:
        return [self.world.local(each) for each in self.parameters]

    def gradients(self) -> list[torch.Tensor]:
        return [
            torch.zeros_like(self.world.local(each)) if each.grad is None else self.world.local(each.grad)
            for each in self.parameters
        ]


class _Matrices(_Group):
    """Processes share out a matrix by its rows, and a stack of experts by its matrices."""

    def __init__(
        self, targets: list[Target], model: nn.Module, world: World, moves: bool, width: float
    ) -> None:
        super().__init__(targets, model, world)
        self.moves, self.rounding = moves and targets[0].is_two_four, targets[0].rounding
        *self.experts, self.rows, columns = targets[0].shape
        stack = torch.stack(self.weights())
        self.master, self.mask, self.momentum = stack.float(), stack != 0, torch.zeros_like(stack)
        self.importance = self.master.new_zeros(*stack.shape[:-2], 1, columns)
        # An orthogonal matrix's root mean square is its longer side to the power -1/2.
        scale = (max(self.rows, columns) * TUNED_WIDTH / width) ** 0.5
        sizes = self.master.new_tensor([each.size * scale for each in targets])
        self.scale = sizes.view(-1, *(1 for _ in targets[0].shape))
        self.state = [self.master, self.mask, self.momentum, self.importance]
        self.is_int4 = bool(self.rounding and self.rounding.group_size)
        if self.rounding and self.is_int4:
            self.grid = int4_scales(stack, self.rounding.group_size)
            self.is_on_grid = self.mask.new_ones(())  # on the device, so that one graph serves either way
            self.state += [self.grid, self.is_on_grid]

    def step(self, clip: torch.Tensor, rate: torch.Tensor, shrink: torch.Tensor) -> None:
        gradient = torch.stack(self.gradients()).mul_(clip).nan_to_num_(0, 0, 0)
        if not self.moves:
            gradient *= self.mask
        self.momentum.lerp_(gradient, 1 - MOMENTUM)
        direction = gradient.lerp_(self.momentum, MOMENTUM)
        direction = direction if self.experts else self.world.whole(direction, self.rows, 1)
        energy = torch.linalg.vector_norm(direction, dim=-2, keepdim=True, dtype=torch.float32).square()
        self.importance.lerp_(energy, 1 - SQUARES)
        update = orthogonal(direction)[:, slice(None) if self.experts else self.world.own_rows(self.rows)]
        self.master.addcmul_(update.contiguous(), self.scale * -rate)
        if self.moves:  # a pruned weight must keep earning its size, or the mask would never settle
            self.master *= torch.where(self.mask, 1.0, shrink)

    def reached(self) -> list[int]:
        """For each target, not zero if it has had a gradient."""
        return self.world.sum(self.importance.flatten(1).any(1).int()).tolist()

    def write(self) -> None:
        values = self.master * self.mask
        if self.rounding and self.is_int4:
            values = in_int4(values, self.grid, self.rounding).where(self.is_on_grid, values)
        elif self.rounding:
            values = in_8_bits(values, self.rounding)
        for weight, new in zip(self.weights(), values, strict=True):
            weight.copy_(new)

    def _relative_importance(self) -> torch.Tensor:
        return self.importance / self.importance.mean(-1, keepdim=True).clamp(min=1e-30) + 1e-3

    def move_mask(self) -> None:
        """A weight's merit is about what the loss would gain without it."""
        if self.moves:
            self.mask.copy_(two_largest(self.master.square() * self._relative_importance()))

    def use_int4(self, is_on: bool) -> None:
        if self.rounding and self.is_int4:
            if is_on:
                values, importance = self.master * self.mask, self._relative_importance()
                self.grid.copy_(best_scales(values, importance, self.rounding, self.grid.dtype))
            self.is_on_grid.fill_(is_on)
            self.write()


class _Vectors(_Group):
    def __init__(self, targets: list[Target], model: nn.Module, world: World) -> None:
        super().__init__(targets, model, world)
        self.lengths = [len(each) for each in self.weights()]
        self.master = torch.cat(self.weights()).float()
        sizes = torch.tensor([VECTOR_RATE * max(each.size, LEAST_VECTOR_SIZE) for each in targets])
        self.scale = sizes.repeat_interleave(torch.tensor(self.lengths)).to(self.master.device)
        self.mean, self.squares = torch.zeros_like(self.master), torch.zeros_like(self.master)
        self.count = self.master.new_zeros(())
        self.state = [self.master, self.mean, self.squares, self.count]

    def step(self, clip: torch.Tensor, rate: torch.Tensor, shrink: torch.Tensor) -> None:
        gradient = torch.cat(self.gradients()).float().mul_(clip).nan_to_num_(0, 0, 0)
        self.count += 1
        mean = self.mean.lerp_(gradient, 1 - MOMENTUM) / -(self.count * math.log(MOMENTUM)).expm1()
        squares = (
            self.squares.lerp_(gradient.square(), 1 - SQUARES) / -(self.count * math.log(SQUARES)).expm1()
        )
        self.master.addcmul_(mean / (squares.sqrt() + 1e-8), self.scale * -rate)

    def write(self) -> None:
        for weight, new in zip(self.weights(), self.master.split(self.lengths), strict=True):
            weight.copy_(new)


class Optimizer:
    """`rate` is a step's size as a share of each tensor's, and `shrink` multiplies the pruned masters."""

    def __init__(self, model: nn.Module, targets: list[Target], world: World, moves: bool) -> None:
        kinds = defaultdict(list)
        for each in targets:
            kinds[each._replace(name="", size=0) if len(each.shape) > 1 else None].append(each)
        vectors = [_Vectors(kinds.pop(None), model, world)] if None in kinds else []
        self.matrices = []
        width = statistics.median(min(each.shape[-2:]) for each in targets if len(each.shape) > 1)
        for alike in kinds.values():
            most = max(STACK_ELEMENTS // math.prod(alike[0].shape), 1)
            for start in range(0, len(alike), most):
                self.matrices.append(_Matrices(alike[start : start + most], model, world, moves, width))
        self.groups: list[_Matrices | _Vectors] = [*self.matrices, *vectors]
        self.state = [tensor for group in self.groups for tensor in group.state]
        self.world, self.rate = world, torch.zeros((), device=world.device)
        self.shrink = torch.ones_like(self.rate)

    def forget_gradients(self) -> None:
        for group in self.groups:
            for each in group.parameters:
                each.grad = None

    def step(self) -> torch.Tensor:
        """Returns the gradient's norm. Weights stay finite even if that is not, so the cause can be found."""
        norms = [
            torch.linalg.vector_norm(each, dtype=torch.float32)
            for group in self.groups
            for each in group.gradients()
        ]
        norm = self.world.sum(torch.stack(norms).square().sum()).sqrt()
        clip = norm.reciprocal().clamp(max=1)
        for group in self.groups:
            group.step(clip, self.rate, self.shrink)
            group.write()
        self.forget_gradients()
        return norm

    def move_masks(self) -> None:
        for group in self.matrices:
            group.move_mask()

    def use_int4(self, is_on: bool) -> None:
        """Rounds int4 weights from now on, with the scales that suit them now; or stops rounding them."""
        for group in self.matrices:
            group.use_int4(is_on)

    def write(self) -> None:
        for group in self.groups:
            group.write()

    def snapshot(self) -> dict[str, torch.Tensor]:
        """This process's rows, on the CPU. A matrix that the data never reached is left out."""
        unreached = {
            target.name
            for group in self.matrices
            for target, is_reached in zip(group.targets, group.reached(), strict=True)
            if not is_reached
        }
        parts = [(group, "", group.weights()) for group in self.groups]
        parts += [(group, SCALE, [*group.grid]) for group in self.matrices if group.is_int4]
        return {
            target.name + suffix: tensor.to("cpu", copy=True)
            for group, suffix, tensors in parts
            for target, tensor in zip(group.targets, tensors, strict=True)
            if target.name not in unreached
        }
