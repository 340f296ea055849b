"""sparsify_attention for a model of diffusers.

That library has no public way to add a back end, but its processors end in scaled_dot_product_attention. So
each attention layer runs under a TorchFunctionMode that takes over this one function.
"""

import functools
import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from thinmat._models.attention import ModelAttention, key_padding_of
from thinmat._ops.tiles import order_of_grid, order_of_positions

SDPA_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
TRAINING_TIMESTEPS = 1000


def check(model: Any) -> None:
    if not _layers_of(model):
        raise NotImplementedError(f"{type(model).__name__} has no attention layer with a processor")


def install(
    model: Any, attention: ModelAttention, pipeline: Any, dense_steps: float
) -> list[Callable[[], object]]:
    """Gives what undoes it."""
    hook = InputReader(attention, model, pipeline, dense_steps)
    undoings: list[Callable[[], object]] = [model.register_forward_pre_hook(hook, with_kwargs=True).remove]
    for layer in _layers_of(model):
        forward = SparseForward(layer, attention)
        # A bound method: for any other callable, the compiler would compile each repeated block anew.
        layer.forward = forward.run
        undoings.append(forward.remove)
    return undoings


def _layers_of(model: Any) -> list[Any]:
    return [each for each in model.modules() if hasattr(each, "processor")]


class SparseForward:
    def __init__(self, layer: Any, attention: ModelAttention) -> None:
        self.layer, self.class_forward, self.own_forward = (
            layer,
            type(layer).forward,
            vars(layer).get("forward"),
        )
        self.attention: ModelAttention | None = attention

    def run(self, /, *arguments: Any, **keywords: Any) -> Any:
        forward = self.own_forward or functools.partial(self.class_forward, self.layer)
        if self.attention is None:
            return forward(*arguments, **keywords)
        mode = SparseMode(self.attention, self.layer.training)
        with mode:
            result = forward(*arguments, **keywords)
        if not mode.has_attended:
            self.attention.count_dense("backend", (result[0] if isinstance(result, tuple) else result).device)
        return result

    def remove(self) -> None:
        self.attention = None  # enough, if a later hook has wrapped this one
        if self.layer.forward == self.run:
            del self.layer.forward
            if self.own_forward:
                self.layer.forward = self.own_forward


class SparseMode(TorchFunctionMode):
    def __init__(self, attention: ModelAttention, training: bool) -> None:
        super().__init__()
        self.attention, self.training, self.has_attended = attention, training, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # PyTorch 2.11 cannot compile this method under a mode
            return torch.unflatten(*args, **kwargs)
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        self.has_attended = True
        given = dict(zip(SDPA_ARGUMENTS, args, strict=False)) | kwargs
        q, k, v, mask = given["query"], given["key"], given["value"], given.get("attn_mask")
        reason = self.attention.reason_to_be_dense(q, k, v, causal=False)
        real = None if reason or mask is None else key_padding_of(mask, k)
        if reason is None and ((mask is not None and real is None) or given.get("is_causal")):
            reason = "mask"
        if reason is None and given.get("dropout_p"):
            reason = "training"
        if reason is None:
            return self.attention.attend(q, k, v, real, False, given.get("scale"), self.training)
        self.attention.count_dense(reason, q.device)
        return func(*args, **kwargs)


class InputReader:
    """A model's pre-hook, which finds the grid of its tokens, and how far the diffusion has come."""

    def __init__(self, attention: ModelAttention, model: Any, pipeline: Any, dense_steps: float) -> None:
        self.attention, self.dense_steps = attention, dense_steps
        self.pipeline = None if pipeline is None else weakref.ref(pipeline)
        self.names, config = list(inspect.signature(type(model).forward).parameters)[1:], model.config
        self.channels, patch = config.get("in_channels"), config.get("patch_size") or 1
        self.patch = (
            (config.get("patch_size_t") or 1, patch, patch) if isinstance(patch, int) else tuple(patch)
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pipeline": None}

    def __call__(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = dict(zip(self.names, arguments, strict=False)) | keywords
        self.attention.order = self._order_of(given.get(self.names[0]), given.get("img_ids"))
        self.attention.is_grid_last = "txt_ids" in given
        self.attention.is_early = self.dense_steps > 0 and self._is_early(given.get("timestep"))

    def _order_of(self, latents: Any, positions: Any) -> Tensor | None:
        """A wrong guess here costs only speed, since the error is measured after the ordering."""
        if isinstance(positions, Tensor) and positions.shape[-1] >= 3:
            frames, rows, columns = (positions[0] if positions.dim() == 3 else positions).long().unbind(1)[:3]
            return order_of_positions(frames, rows, columns, is_video=False)
        if (
            not isinstance(latents, Tensor)
            or latents.dim() not in (4, 5)
            or latents.shape[1] != self.channels
        ):
            return None
        grid = [side // step for side, step in zip(latents.shape[:1:-1], self.patch[::-1], strict=False)][
            ::-1
        ]
        return order_of_grid(grid, latents.device) if len(grid) > 1 and math.prod(grid) else None

    def _is_early(self, timestep: Any) -> bool | Tensor:
        scheduler: Any = getattr(self.pipeline and self.pipeline(), "scheduler", None)
        if hasattr(scheduler, "step_index"):
            step = scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
            return bool(step < self.dense_steps * len(scheduler.timesteps))
        if timestep is None:
            return False
        # The schedule is unknown, so take the usual one of flow matching, with a shift of 3.
        time = torch.as_tensor(timestep).max()
        noise = torch.where(
            (time <= 1) & time.is_floating_point(), time.float(), time.float() / TRAINING_TIMESTEPS
        )
        is_early = noise > 3 * (1 - self.dense_steps) / (3 - 2 * self.dense_steps)
        return is_early if torch.compiler.is_compiling() else bool(is_early)
