"""The plain dense copies that are trained, and the way back to the user's model.

The user's model is not touched until the end, so an error or a worse result costs it nothing. `train_sparse`
does not suit: it works in place, and masks inside each forward pass. Here the optimiser writes weights that
are masked and rounded already, so the layers are ordinary ones to the compiler, to a CUDA graph and to FSDP2,
and their gradients pass straight through both the mask and the rounding.
"""

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from thinmat._compress.batches import head_of, tensors_of
from thinmat._compress.recover.grids import in_8_bits
from thinmat._models.experts import choose_implementation
from thinmat._models.survey import NOT_REPLACEABLE, Obstacle, packed_layers, survey
from thinmat._models.swap import swapping
from thinmat._nn.kinds import dense_weight_of
from thinmat._nn.masks import groups_of_four
from thinmat._nn.packed import PackedLayer, frozen
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.stacks import dense_stack_product, layer_at, put_at, stacks_in
from thinmat._ops.activations import activate
from thinmat._weights.formats import ROUNDINGS, Rounding, find_format
from thinmat._weights.packed import pack

MOST_DENSITY = 0.95  # a dense layer with more non-zeros than this was not pruned
SCALE = " scales"  # after a learnt weight's name, for its int4 scales


class Target(NamedTuple):
    """A parameter that learns: a pruned matrix, a stack of them, or a vector such as a bias."""

    name: str
    shape: tuple[int, ...]
    size: float  # root mean square
    is_two_four: bool = False
    rounding: Rounding | None = None
    quantizes_x: bool = False


class Quantising(NamedTuple):
    """How the weights of `layers` are to end. They are rounded only inside the run: a master that started at
    a rounded value would be half a step from the next, which is further than most weights ever move."""

    rounding: Rounding | None
    quantizes_x: bool
    layers: list[nn.Module]


class Unpacked(nn.Linear):
    """What a SparseLinear or a Conv1D computes, from an [out, in] weight."""

    def __init__(
        self, weight: nn.Parameter, bias: nn.Parameter | None, layer: nn.Module, x_rounding: Rounding | None
    ) -> None:
        super().__init__(weight.shape[1], len(weight), device="meta")
        self.weight, self.bias = weight, bias  # type: ignore[assignment]
        self.activation = layer.activation if isinstance(layer, SparseLinear) else None
        self.x_rounding = x_rounding

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return activate(F.linear(_as_taken(x, self.x_rounding), self.weight, self.bias), self.activation)


class UnpackedStack(nn.Module):
    """What a GroupedLinear or a dense stack computes, from an [experts, out, in] weight."""

    def __init__(self, weight: nn.Parameter, x_rounding: Rounding | None) -> None:
        super().__init__()
        self.weight, self.x_rounding = weight, x_rounding

    def forward(self, x: torch.Tensor, offsets: torch.Tensor, bias: torch.Tensor | None) -> Any:
        return dense_stack_product(_as_taken(x, self.x_rounding), self.weight, offsets, bias)


def _as_taken(x: torch.Tensor, rounding: Rounding | None) -> torch.Tensor:
    return x + (in_8_bits(x.detach(), rounding).to(x.dtype) - x.detach()) if rounding else x


def _values_of(layer: nn.Module) -> torch.Tensor:
    weight = layer.weight.unpack() if isinstance(layer, PackedLayer) else dense_weight_of(layer)
    assert weight is not None
    return weight.detach()


def _size_of(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float32)) / float(max(tensor.numel(), 1) ** 0.5)


def plan_quantising(
    model: nn.Module, dtype: torch.dtype | None, quantize_x: bool, group_size: int | None
) -> Quantising:
    """Of the packed 2:4 layers that are not quantised yet."""
    if (rounding := find_format("2:4", dtype, quantize_x, group_size).rounding) is None:
        return Quantising(None, False, [])
    layers = [each for each in packed_layers(model).values() if each.weight.pattern == "2:4"]
    if not layers:
        raise ValueError(f"dtype {rounding.name} needs 2:4 layers that are packed, and the model has none")
    return Quantising(
        rounding, quantize_x, [each for each in layers if each.weight.value_dtype not in ROUNDINGS]
    )


def _format_of(layer: Any) -> tuple[Rounding | None, bool]:
    """Its weight's rounding, and whether its inputs get that too."""
    if not isinstance(layer, PackedLayer):
        return None, False
    weight: Any = layer.weight
    return weight._descriptor.format.rounding, weight.quantizes_x


def find_targets(
    model: nn.Module, teacher: nn.Module, device: torch.device, plan: Quantising
) -> list[Target]:
    """The pruned matrices, then the vectors. What the teacher shares, and every other matrix, stays."""
    taken, targets = set(map(id, teacher.parameters())), []
    for site in survey(model, experts=True):
        layer = layer_at(model, site.name)
        if Obstacle.TRAINING in site.obstacles:
            raise ValueError(f"{site.name or 'the model'} is in training; call thinmat.freeze first")
        unfit = site.reason(Obstacle.COMPUTED, Obstacle.TIED, Obstacle.UNUSUAL)
        if site.role == "experts":  # their copy must take the place of the parameter
            unfit = unfit or site.reason(Obstacle.READ_BY_PARENT, *NOT_REPLACEABLE)
        if unfit or id(layer.weight) in taken or layer is head_of(model):
            continue
        weight, is_packed = _values_of(layer).to(device), isinstance(layer, PackedLayer)
        density = int(weight.count_nonzero()) / max(weight.numel(), 1)
        if not density or (density > MOST_DENSITY and not is_packed):
            continue
        if is_packed:
            is_two_four = layer.weight.pattern == "2:4"
        else:  # a sparser pattern, such as 1:4, passes for 2:4 too
            is_two_four = density > 0.45 and bool((groups_of_four(weight != 0).sum(-1) <= 2).all())
        rounding, quantizes_x = plan[:2] if layer in plan.layers else _format_of(layer)
        name = f"{site.name}.weight".lstrip(".")
        targets.append(
            Target(name, tuple(weight.shape), _size_of(weight), is_two_four, rounding, quantizes_x)
        )
    if not targets:
        raise ValueError(
            "the model has no pruned layer of its own; prune it first, with prune_model or `thinmat prune`"
        )
    return targets + [
        Target(name, tuple(each.shape), _size_of(each.detach()))
        for name, each in model.named_parameters()
        if each.dim() == 1 and each.is_floating_point() and id(each) not in taken
    ]


def working_copy(
    model: nn.Module, device: torch.device | None, dtype: torch.dtype | None, targets: list[Target]
) -> nn.Module:
    """With no packed layer, in evaluation mode. Only the targets learn, and the rest may share memory."""
    if any(each.is_meta for each in tensors_of(model)):
        raise ValueError("some of the model's weights are offloaded; load it whole, on the CPU if need be")
    stacks = stacks_in(model)
    weights = dict(model.named_parameters(remove_duplicate=False))
    weights |= {f"{name}.weight": stack.weight for name, stack in stacks.items()}
    own = {id(weights[each.name]): each for each in targets}
    stand_ins: dict[int, Any] = {}

    def converted(tensor: torch.Tensor, dtype: torch.dtype | None, copies: bool) -> torch.Tensor:
        dtype = dtype if tensor.is_floating_point() else None
        return tensor.detach().to(device, dtype, copy=copies or tensor.is_inference())

    def parameter(original: torch.Tensor, values: torch.Tensor) -> nn.Parameter:
        if id(original) not in stand_ins:
            learns = id(original) in own
            stand_ins[id(original)] = nn.Parameter(converted(values, dtype, learns).contiguous(), learns)
        new: nn.Parameter = stand_ins[id(original)]
        return new

    def x_rounding(layer: Any) -> Rounding | None:
        target = own.get(id(layer.weight))
        rounding, quantizes_x = (target.rounding, target.quantizes_x) if target else _format_of(layer)
        return rounding if quantizes_x else None

    unpacked = {
        name: UnpackedStack(parameter(stack.weight, _values_of(stack)), x_rounding(stack))
        for name, stack in stacks.items()
        if isinstance(stack, PackedLayer) or id(stack.weight) in own
    }
    stand_ins |= {id(stacks[name]): each for name, each in unpacked.items()}
    for module in (each for each in model.modules() if id(each) not in stand_ins):
        held = list(module.parameters(recurse=False))
        is_transposed = dense_weight_of(module) is not None and not isinstance(module, nn.Linear)
        if isinstance(module, SparseLinear) or (is_transposed and id(module.weight) in own):
            layer: Any = module
            bias = None if layer.bias is None else parameter(layer.bias, layer.bias)
            weight = parameter(layer.weight, _values_of(layer))
            stand_ins[id(layer)] = Unpacked(weight, bias, layer, x_rounding(layer))
        for each in held:
            parameter(each, each)
        for buffer in module.buffers(recurse=False):  # a table such as rotary frequencies stays in fp32
            is_table = not held and buffer.dtype == torch.float32
            stand_ins[id(buffer)] = converted(buffer, None if is_table else dtype, False)
    twin = copy.deepcopy(model, stand_ins)
    for name, stack in unpacked.items():
        put_at(twin, name, stack)
        choose_implementation(twin.get_submodule(name.rpartition(".")[0]))
    return twin.eval()


@torch.no_grad()
def write_back(model: nn.Module, learnt: dict[str, torch.Tensor], plan: Quantising) -> None:
    """Each tensor keeps its device, and its format but for the `plan`. Packing, which can fail, is first."""

    def packed_for(layer: Any, values: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
        old = layer.weight
        place = "cpu" if old.dtype == torch.float32 else old.device  # a GPU packs no 2:4 in fp32
        rounding, quantizes_x = plan[:2] if layer in plan.layers else _format_of(layer)
        dtype, size = (rounding.dtype, rounding.group_size or None) if rounding else (None, None)
        values = values.to(place, old.dtype)
        new = pack(values, old.pattern, dtype=dtype, scale=scale, quantize_x=quantizes_x, group_size=size)
        return new.to(old.device)

    packed: dict[Any, torch.Tensor] = {}
    plain = []
    for name, values in learnt.items():
        if name.endswith(SCALE):
            continue
        owner = layer_at(model, name.rpartition(".")[0])
        if values.dim() > 1 and isinstance(owner, PackedLayer):
            packed[owner] = packed_for(owner, values, learnt.get(name + SCALE))
        else:
            old_values = _values_of(owner) if values.dim() > 1 else model.get_parameter(name)
            if not torch.equal(old_values.to(values), values):  # or it would only lose its last bits
                plain.append((old_values, values))
    packed |= {each: packed_for(each, _values_of(each)) for each in plan.layers if each not in packed}
    with swapping(model):
        for layer, weight in packed.items():
            layer.weight = frozen(weight)
        for old_values, values in plain:
            with torch.inference_mode(old_values.is_inference()):
                old_values.detach().copy_(values)
