"""Loads, packs and runs one of vLLM's layers of experts."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from thinmat._checkpoint.packed import METHOD, PARTS_PATTERN, method_of
from thinmat._integrations.vllm.census import Census
from thinmat._integrations.vllm.loading import share_of
from thinmat._integrations.wrapping import around
from thinmat._ops.experts import expert_mlp_of_fields
from thinmat._weights.formats import Descriptor, Parts
from thinmat._weights.packed import from_parts
from thinmat._weights.stored import is_complete, read_stored

# vLLM's names, less the "_no_mul" of those that have no gate.
ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2": "squared_relu"}
INTERLEAVED = "swigluoai"  # GPT-OSS's, whose gate and up take turns


@around("vllm.model_executor.model_loader.default_loader", "DefaultModelLoader.get_all_weights")
def _divert_stacks(
    original: Callable[..., Any], loader: Any, model_config: Any, model: nn.Module
) -> Iterator[tuple[str, Tensor]]:
    """Each of vLLM's models has its own code for experts' names and layouts. A packed stack goes past it."""
    settings: Any = getattr(model_config.hf_config, "quantization_config", None)
    stacks = set(settings.get("experts", ())) if method_of(settings) == METHOD else set()
    methods = (getattr(each, "quant_method", None) for each in model.modules())
    takers = {stem: each for each in methods if isinstance(each, ThinmatMoEMethod) for stem in each.stems}
    is_whole = get_pp_group().world_size == 1 and model_config.runner_type != "draft"
    if stacks and not takers and is_whole:  # or vLLM would serve experts that were never loaded
        raise ValueError(
            f"{min(stacks)} is packed, and no layer of vLLM's model has such a name; "
            "leave the experts dense when you prune"
        )
    for name, tensor in original(loader, model_config, model):
        part = re.search(PARTS_PATTERN, name)
        if (stem := name[: part.start()] if part else name) not in stacks:
            yield name, tensor
        elif part and stem in takers:  # else it is a guard, or another stage of the pipeline has the layer
            takers[stem].receive(stem, part[1], tensor)


class ThinmatMoEMethod(FusedMoEMethodBase):
    """`stems` are the checkpoint's names of the layer's two stacks, in the order that they run."""

    def __init__(self, layer: Any, stems: list[str], census: Census) -> None:
        super().__init__(layer.moe_config)
        self.stems, self.census, self.engine = stems, census, get_current_vllm_config()
        self.arrived: dict[str, dict[str, Tensor]] = {}
        self.pieces: dict[str, Parts] = {}
        self.descriptors: list[Descriptor] = []
        name = layer.activation.value
        self.activation: Any = ACTIVATIONS.get(name.removesuffix("_no_mul"))
        if name == INTERLEAVED:
            self.activation = SwigluOAIAndMul().forward
        elif self.activation is None or layer.swiglu_limit is not None or layer.apply_router_weight_on_input:
            raise ValueError(
                f"{layer.layer_name} is packed, and packed experts do not have its kind of {name}; "
                "leave them dense when you prune"
            )

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extras: Any,
    ) -> None:
        """Only the biases, which vLLM loads itself."""
        self.layer, self.width = layer, intermediate_size_per_partition
        self.dtype, self.device = params_dtype, torch.empty(0).device
        self.halves = 2 if self.moe.is_act_and_mul else 1
        count, width = layer.global_num_experts, self.width * self.moe.tp_size
        shapes = (count, self.halves * width, hidden_size), (count, hidden_size, width)
        self.shapes = dict(zip(self.stems, shapes, strict=True))  # in the files
        for name, rows in (("w13_bias", self.halves * self.width), ("w2_bias", hidden_size)):
            bias = nn.Parameter(torch.zeros(num_experts, rows, dtype=params_dtype), requires_grad=False)
            vars(bias).update(extras)
            layer.register_parameter(name, bias if self.moe.has_bias else None)

    def receive(self, stem: str, key: str, tensor: Tensor) -> None:
        """Takes one tensor of a stack's stored form. Once it has them all, it keeps this rank's share."""
        if self.descriptors:
            raise ValueError(f"{stem}: packed experts cannot be loaded again; start a new engine")
        stored = self.arrived.setdefault(stem, {})
        stored[key] = tensor.to(self.device, copy=True)  # some of vLLM's readers use their buffers again
        try:
            if is_complete(stored):
                whole = read_stored(self.arrived.pop(stem)).to(None, self.dtype)
                self.pieces[stem] = self._share(whole, stem)
        except ValueError as error:
            raise ValueError(f"{stem}: {error}") from None

    def _share(self, whole: Parts, stem: str) -> Parts:
        """Expert parallelism deals out whole experts. Tensor parallelism cuts each one's hidden units."""
        (count, out, columns), is_down = self.shapes[stem], stem == self.stems[1]
        if (whole.experts, *whole.shape) != (count, count * out, columns):
            raise ValueError(f"its shape is not the layer's, which is {[count, out, columns]}")
        rows = torch.arange(count * out, device=self.device).view(count, out)
        if (places := self.layer.expert_map) is not None:
            rows = rows[places >= 0][places[places >= 0].argsort()]
        if not is_down:
            halves = 1 if self.layer.activation.value == INTERLEAVED else self.halves
            rows = rows.unflatten(1, (halves, self.moe.tp_size, -1))[:, :, self.moe.tp_rank]
        ours = whole.map(lambda part: part.index_select(0, rows.flatten()))
        ours = ours._replace(shape=(rows.numel(), columns), experts=len(rows))
        if not is_down:
            return ours
        left = self.moe.tp_rank * self.width
        return share_of(ours, slice(0, rows.numel()), slice(left, left + self.width))  # type: ignore[return-value]

    def process_weights_after_loading(self, layer: Any) -> None:
        pieces, weights = [], []
        for stem in self.stems:
            try:
                if stem in self.arrived:
                    read_stored(self.arrived[stem])  # which says what is missing
                if stem not in self.pieces:
                    raise ValueError("it did not arrive; packed experts need vLLM's default load format")
                pieces.append(self.pieces.pop(stem))
                weights.append(from_parts(pieces[-1]))
            except (ValueError, TypeError, RuntimeError) as error:
                raise ValueError(f"{stem}: {error}") from error
        self.census.add(self.engine, layer.layer_name, pieces, weights, self.moe.experts_per_token)
        for at, weight in enumerate(weights):
            layer.register_parameter(f"stack_{at}", nn.Parameter(weight._data, requires_grad=False))
        self.descriptors = [weight._descriptor for weight in weights]

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It is for vLLM's own kernels."""

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: object, **__: object
    ) -> Tensor:
        """vLLM runs the shared experts itself. Another rank's expert gets the id -1, which adds nothing."""
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        up, down = zip((layer.stack_0, layer.stack_1), self.descriptors, strict=True)
        biases = layer.w13_bias, layer.w2_bias
        return expert_mlp_of_fields(
            x, topk_ids, topk_weights, up, down, *biases, self.activation, self.moe.is_act_and_mul
        )
