"""Packs and runs one of vLLM's linear layers."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase

from thinmat._backend.inductor import offer_graph_pass
from thinmat._integrations.vllm.census import Census
from thinmat._integrations.vllm.loading import Loader
from thinmat._integrations.vllm.swiglu import SwigluPass
from thinmat._ops.fused import can_fuse
from thinmat._weights.formats import Parts
from thinmat._weights.packed import PackedWeight, from_parts


class ThinmatLinearMethod(LinearMethodBase):
    """A layer is one product, unless the matrices that it stacks differ in their formats."""

    def __init__(self, census: Census) -> None:
        self.census, self.engine = census, get_current_vllm_config()
        # vLLM's own place for a pass will not do: some models copy its settings before they make a layer.
        offer_graph_pass(SwigluPass())

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *_: object,
        **extras: Any,
    ) -> None:
        self.loader = Loader(layer, output_partition_sizes, input_size_per_partition, extras["weight_loader"])

    def process_weights_after_loading(self, layer: Any) -> None:
        try:
            pieces = self.loader.finish()
            pair = _pack_pair(pieces)
            weights = pair or [_pack_run(list(run)) for _, run in itertools.groupby(pieces, _kind)]
            self.census.add(self.engine, layer.prefix, pieces, weights)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{layer.prefix}: {error}") from error
        self.is_pair, self.rows = bool(pair), [each.shape[0] for each in weights]
        self.descriptors = [tuple(getattr(each, "_descriptor", ())) for each in weights]
        for at, weight in enumerate(weights):
            plain = weight._data if isinstance(weight, PackedWeight) else weight
            layer.register_parameter(f"matrix_{at}", nn.Parameter(plain, requires_grad=False))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """vLLM traces this once for all numbers of tokens, so it must not look at them."""
        biases: Any = [None] * len(self.rows) if bias is None else bias.split(self.rows)
        matrices = [getattr(layer, f"matrix_{at}") for at in range(len(self.rows))]
        if self.is_pair:
            return _product(x, matrices, self.descriptors, biases)
        results = [
            _product(x, [data], [descriptor], [own]) if descriptor else nn.functional.linear(x, data, own)
            for data, descriptor, own in zip(matrices, self.descriptors, biases, strict=True)
        ]
        return results[0] if len(results) == 1 else torch.cat(results, -1)


def _product(x: Tensor, data: list[Tensor], descriptors: list[Any], biases: list[Tensor | None]) -> Tensor:
    """The operation rounds x itself, where the compiler could fuse that into a norm.

    That is faster: the product fetches its weights while our kernel rounds, but must wait for the compiler's.
    """
    fields = [field for each in descriptors for field in each]
    y: Tensor = torch.ops.thinmat.fused_linear.default(x, None, data, [*biases], fields, None, False, None)
    return y


def _kind(piece: Parts | Tensor) -> object:
    return None if isinstance(piece, Tensor) else (piece.format, piece.quantizes_x)


def _pack_run(run: list[Any]) -> Tensor:
    """Neighbours of one kind become one weight."""
    return torch.cat(run) if isinstance(run[0], Tensor) else from_parts(run[0].format.join(run))


def _pack_pair(pieces: list[Parts | Tensor]) -> list[Tensor]:
    """A gate and its partner stay two weights, for swiglu.py, if kernels take them both gated and joined."""
    if len(pieces) != 2 or not all(isinstance(each, Parts) for each in pieces):
        return []
    pair: Any = [_pack_run([each]) for each in pieces]
    descriptors = [each._descriptor for each in pair]
    return pair if can_fuse(descriptors, True) and can_fuse(descriptors, False) else []  # type: ignore[no-any-return]
