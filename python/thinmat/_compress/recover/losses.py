"""How far the student is from the teacher: by KL for language models, and by outputs for the rest."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from thinmat._compress.batches import Batch, head_of, run_batch, tensors_in
from thinmat._compress.decoding import agree
from thinmat._compress.recover.world import World
from thinmat._compress.replay import intercepted

CHUNK_LOGITS = {"cuda": 2**27, "cpu": 2**22}
OTHER_OUTPUTS = 0.1  # the weight of all outputs but the first
MEAN_OUTPUT = 4  # the weight of the mean over tokens


class Head(NamedTuple):
    """logits = cap * tanh(scale * linear(hidden) / cap). With no weight, `hidden` is the logits already."""

    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def project(self, hidden: torch.Tensor) -> torch.Tensor:
        return (
            hidden if self.weight is None else F.linear(hidden.to(self.weight.dtype), self.weight, self.bias)
        )


def _logits(raw: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    return raw.float() * scale if cap is None else (raw.float() * (scale / cap)).tanh() * cap


def divergence(
    ours: torch.Tensor, theirs: torch.Tensor, weights: torch.Tensor, forms: tuple[Any, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weighted sum of the rows' KL, and its gradient by `ours`. A form is a head's scale and cap."""
    (scale, cap), logits = forms[0], _logits(ours, *forms[0])
    log_q, log_p = logits.log_softmax(-1), _logits(theirs, *forms[1]).log_softmax(-1)
    terms = torch.where(log_p == -torch.inf, 0, log_p.exp() * (log_p - log_q))
    gradient = (log_q.exp() - log_p.exp()) * (weights[:, None] * scale)
    if cap is not None:
        gradient = gradient * (1 - (logits / cap).square())
    return terms.sum(-1) * weights, gradient.to(ours.dtype)


class Reader(nn.Module):
    """Gives what the loss compares: a language model's last hidden states, or another's outputs."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model, self.device = model, device
        self.head: Head | None = None
        layer: Any = head_of(model)
        # FSDP2 will shard the layer's own tensors.
        self.whole_head = Head()
        if isinstance(layer, nn.Linear):
            parts = (
                None if each is None else each.detach().to(device) for each in (layer.weight, layer.bias)
            )
            self.whole_head = Head(*parts)  # type: ignore[arg-type]

    def forward(self, batch: Batch, answer: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Any:
        if self.head is None and answer is None:
            output = run_batch(self.model, batch, self.device)
            logits = getattr(output, "logits", None) if head_of(self.model) is not None else None
            floats = [each.clone() for each in tensors_in(output) if each.is_floating_point() and each.dim()]
            return floats if logits is None else logits
        if answer is None and self.head.weight is None:  # type: ignore[union-attr]
            return run_batch(self.model, batch, self.device).logits
        seen = []

        def listen(_: int, __: object, hidden: torch.Tensor, /) -> torch.Tensor:
            seen.append(hidden)
            return hidden.new_zeros(*hidden.shape[:-1], 1) if answer is None else answer(hidden)

        with intercepted([head_of(self.model)], listen):  # type: ignore[list-item]
            logits = run_batch(self.model, batch, self.device).logits
        return seen.pop().clone() if answer is None else logits  # FSDP2 wants no view

    def find_head(self, batch: Batch) -> None:
        """Learns what the model does after its head, by giving it a small logit and a huge one."""
        expected = self(batch)
        if not isinstance(expected, torch.Tensor):
            return

        def after_head(value: float) -> float:
            made = self(batch, lambda hidden: hidden.new_full((*hidden.shape[:-1], 1), value).float())
            return float(made.flatten()[0])

        head = self.whole_head
        try:
            scale, huge = after_head(2**-8) * 2**8, after_head(2**20)
            self.head = head = head._replace(scale=scale, cap=huge if huge < 2**19 * scale else None)
            found = _logits(head.project(self(batch)), head.scale, head.cap)
            if found.shape == expected.shape and agree(found, expected):
                return
        except Exception:  # of any kind, from a model that does more with its logits
            pass
        self.head = Head()


class Loss:
    """Calling it gives this process's part of the batch's loss. The parts add up to the whole."""

    def __init__(self, student: Reader, teacher: Reader, world: World, example: Batch) -> None:
        self.student, self.teacher, self.world, self.divergence = student, teacher, world, divergence
        shapes = []
        for reader in (student, teacher):
            reader.find_head(example)
            output = reader(example)
            outputs = [reader.head.project(output)] if reader.head else output
            shapes.append([list(each.shape) for each in outputs])
        if not shapes[0] or shapes[0] != shapes[1] or (student.head is None) != (teacher.head is None):
            raise ValueError(f"the model's outputs are {shapes[0]}, and the teacher's are {shapes[1]}")
        self.measure = "KL" if student.head else "relative squared error"
        self.width = shapes[0][0][-1]

    def __call__(self, batch: Batch, share: float, learns: bool) -> torch.Tensor:
        with self.autocast(self.world.device):
            with torch.no_grad():
                theirs = self.teacher(batch)
            ours = self.student(batch)
        if self.student.head:
            loss, gradient = self._kl(ours.detach(), theirs, self._weights(ours, batch, share))
            if learns:  # FSDP2 averages the processes' gradients
                ours.backward(gradient * self.world.size)
            return loss
        pairs = list(zip(ours, theirs, strict=True))
        errors = [self._error(a, b, self._weights(a, batch, share)) for a, b in pairs]
        loss = errors[0] + OTHER_OUTPUTS * sum(errors[1:]) / max(len(errors) - 1, 1)
        if ours[0].dim() == 3:  # an embedding is most often the mean over tokens
            weights = self._weights(ours[0], batch, 1.0)[..., None]
            a, b = ((each * weights).sum(1) / weights.sum(1).clamp(min=1e-20) for each in pairs[0])
            loss = loss + MEAN_OUTPUT * self._error(a, b, a.new_full(a.shape[:1], share))
        if learns:
            (loss * self.world.size).backward()
        return loss.detach()

    @staticmethod
    def autocast(device: torch.device) -> torch.autocast:
        """The weights are bf16 on a GPU, and this deals with the fp32 tensors that a model makes itself."""
        return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False)

    def _weights(self, output: torch.Tensor, batch: Batch, share: float) -> torch.Tensor:
        """For each vector of the output: nothing where it is padding."""
        given = batch if isinstance(batch, Mapping) else {}
        has_decoder = any(name.startswith("decoder_input") for name in given)
        mask = given.get("decoder_attention_mask" if has_decoder else "attention_mask")
        if mask is not None and mask.shape == output.shape[:-1]:
            return torch.ne(mask, 0).to(output.device, torch.float32) * share
        return output.new_full(output.shape[:-1], share, dtype=torch.float32)

    def _error(self, ours: torch.Tensor, theirs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        energy = self.world.sum((theirs.float().square().sum(-1) * weights).sum())
        return ((ours.float() - theirs.float()).square().sum(-1) * weights).sum() / energy.clamp(min=1e-20)

    def _kl(
        self, ours: torch.Tensor, theirs: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss and its gradient by the hidden states. Only one chunk's logits exist at a time."""
        heads: Any = self.student.head, self.teacher.head
        forms = (heads[0].scale, heads[0].cap), (heads[1].scale, heads[1].cap)
        weights = weights.flatten() / self.world.sum(weights.sum()).clamp(min=1)
        rows = 1 << max((CHUNK_LOGITS[self.world.device.type] // self.width).bit_length() - 1, 0)
        losses, gradients = [], []
        for a, b, some in zip(
            *(each.split(rows) for each in (ours.flatten(0, -2), theirs.flatten(0, -2), weights)), strict=True
        ):
            with torch.no_grad():
                loss, gradient = self.divergence(
                    heads[0].project(a), heads[1].project(b), some.clone(), forms
                )
            losses.append(loss)
            gradients.append(gradient if heads[0].weight is None else gradient @ heads[0].weight)
        return torch.cat(losses).sum(), torch.cat(gradients).view_as(ours).to(ours.dtype)
