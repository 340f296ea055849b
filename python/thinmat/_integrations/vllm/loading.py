"""Takes a layer's tensors as vLLM reads them, and keeps this rank's share, in the stored form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from thinmat._weights.formats import Parts
from thinmat._weights.stored import STORED_KEYS, is_complete, read_stored

# These have a row for each of the weight's. A model that reorders rows as it loads looks for `output_dim`.
_BY_ROWS = ("values", "mask", "scale")


class Loader:
    """A layer of vLLM's stacks one or more matrices, such as q, k and v. Each is packed or dense by itself.

    Only the files know a matrix's format, so the layer's parameters are empty, and lead here.
    """

    def __init__(self, layer: Any, rows: list[int], columns: int, place: Callable[..., None]) -> None:
        """`rows` and `columns` are this rank's. `place` is the layer's own weight loader."""
        self.layer, self.rows, self.columns, self.place = layer, rows, columns, place
        self.pieces: list[Parts | Tensor | None] = [None] * len(rows)
        self.arrived: dict[object, dict[str, Tensor]] = {}
        self.is_finished = False
        for key in ("", *STORED_KEYS):
            inlet = nn.Parameter(torch.empty(0, dtype=layer.params_dtype), requires_grad=False)
            vars(inlet)["weight_loader"] = self._receiver(key)
            if key in _BY_ROWS:
                vars(inlet)["output_dim"] = 0
            layer.register_parameter(f"weight_{key}" if key else "weight", inlet)
        self._weight_loader = layer.weight.weight_loader

    def finish(self) -> list[Parts | Tensor]:
        if self.layer.tp_size > 1 and self.layer.weight.weight_loader is not self._weight_loader:
            raise ValueError("this model shards it in a way of its own; use a tensor-parallel size of 1")
        for stored in self.arrived.values():
            read_stored(stored)  # which says what is missing
        pieces = [each for each in self.pieces if each is not None]
        if len(pieces) < len(self.rows):
            raise ValueError("the checkpoint lacks its weight; a packed layer cannot take a dummy one")
        self.pieces, self.is_finished = [], True
        return pieces

    def _receiver(self, key: str) -> Callable[..., None]:
        def weight_loader(param: Tensor, loaded_weight: Tensor, shard_id: object = None) -> None:
            try:
                self._receive(key, param, loaded_weight, shard_id)
            except ValueError as error:
                raise ValueError(f"{self.layer.prefix}: {error}") from None

        return weight_loader

    def _receive(self, key: str, inlet: Tensor, tensor: Tensor, shard_id: object) -> None:
        if self.is_finished:
            raise ValueError("a packed layer cannot be loaded again; start a new engine")
        if key:
            stored = self.arrived.setdefault(shard_id, {})
            stored[key] = tensor.to(inlet.device, copy=True)  # some of vLLM's readers use their buffers again
            if is_complete(stored):
                self._keep(read_stored(self.arrived.pop(shard_id)).to(None, inlet.dtype), shard_id)
        elif tensor.shape != (1,):  # which is the guard beside a packed weight
            self._keep(tensor.to(inlet.device, inlet.dtype), shard_id)

    def _keep(self, whole: Parts | Tensor, shard_id: object) -> None:
        if len(whole.shape) != 2 or whole.shape[1] != self.layer.input_size:
            raise ValueError(f"the weight is {list(whole.shape)}; expected {self.layer.input_size} columns")
        left = self.layer.tp_rank * self.columns if self.columns < self.layer.input_size else 0
        for at, rows in enumerate(self._sources(whole.shape[0], shard_id).split(self.rows)):
            if (top := int(rows[0])) >= 0:
                if not torch.equal(rows, torch.arange(top, top + len(rows), device="cpu")):
                    raise ValueError("vLLM reorders this layer's rows, which a packed layer cannot follow")
                self.pieces[at] = share_of(
                    whole, slice(top, top + len(rows)), slice(left, left + self.columns)
                )

    def _sources(self, count: int, shard_id: object) -> Tensor:
        """For each of this rank's rows, which of the `count` loaded ones it is, or -1.

        The layer places row numbers as it would a bias, so vLLM's rules for heads and replicas stay its own.
        """
        probe = nn.Parameter(torch.full((sum(self.rows),), -1, device="cpu"), requires_grad=False)
        vars(probe)["output_dim"] = 0
        try:
            self.place(probe, torch.arange(count, device="cpu"), *([] if shard_id is None else [shard_id]))
        except (AssertionError, RuntimeError) as error:
            raise ValueError(f"the weight has {count} rows, which do not fit the layer") from error
        return probe.data


def share_of(whole: Parts | Tensor, rows: slice, columns: slice) -> Parts | Tensor:
    """A copy, so that the whole can be freed."""
    if isinstance(whole, Tensor):
        return whole[rows, columns].clone()
    kind, width = whole.format, columns.stop - columns.start
    share = kind.cut(whole, 0, rows.start, rows.stop, 1)
    if share and width < whole.shape[1]:
        unit = 32 if kind.group_size > 0 else 4
        if width % unit:  # every rank refuses, so that none waits for another
            raise ValueError(
                f"each rank would get {width} of its {whole.shape[1]} columns, and a {kind.label(False)} "
                f"weight needs a multiple of {unit}; use another tensor-parallel size"
            )
        share = kind.cut(share, 1, columns.start, columns.stop, 1)
    if not share:
        raise ValueError(
            f"it is {kind.pattern}, and vLLM runs only 2:4 weights; use `thinmat convert --to dense`"
        )
    return share.map(Tensor.clone)
