"""thinmat.sparsify_inputs, whose report has a time in it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from thinmat._backend.console import table
from thinmat._bench.compare import milliseconds_of
from thinmat._compress.batches import Batch, arguments_of, device_of
from thinmat._compress.inputs.choice import choose, dense_twin
from thinmat._compress.inputs.samples import Sample, ends_for, samples_for
from thinmat._compress.prune.defaults import language_model_in
from thinmat._compress.sampling import context_of
from thinmat._models.sparse_inputs import Setting, obstacles_in, set_choice
from thinmat._nn.kinds import dense_weight_of
from thinmat._nn.sparse_inputs import LEAST_GPU_OUTPUTS, LEAST_TOKENS, SparseInputLinear, least_tokens

TIMED_PROMPT = {"cpu": 1024, "cuda": 8192}


@dataclass(frozen=True, kw_only=True)
class InputReport:
    """What `thinmat.sparsify_inputs` chose, and what it measured on the data. Print it for a summary.

    `layers` names those that prune their inputs, which all do in a call of `min_tokens` tokens. `share` is
    their part of the linear layers' arithmetic. `dense` says of each other layer why it does not. `loss` is
    the `measure`, which is "KL divergence" or "relative error". For a language model it is that of the tokens
    after a prompt, and `prompt_loss` is that of the predictions within one. `speedup` is for one eager pass:
    over a prompt of `timed_tokens`, or else over the first batch.
    """

    layers: tuple[str, ...]
    dense: Mapping[str, str]
    share: float
    min_tokens: int
    measure: str
    loss: float
    prompt_loss: float | None
    speedup: float
    timed_tokens: int | None

    def __str__(self) -> str:
        chosen, every = (
            Counter(map(_kind_of, names)) for names in (self.layers, [*self.layers, *self.dense])
        )
        rows = [
            ("layers", "prune their inputs"),
            *((kind, f"{chosen[kind]} of {every[kind]}") for kind in every),
        ]
        is_prompt = self.prompt_loss is not None
        when = f", in {'prompts' if is_prompt else 'calls'} of {self.min_tokens:,} tokens or more"
        timed = f"A prompt of {self.timed_tokens:,} tokens" if self.timed_tokens else "The first batch"
        lines = [
            table(rows),
            *(f"{count} dense: {reason}" for reason, count in Counter(self.dense.values()).items()),
            f"{self.share:.0%} of the linear layers' arithmetic is sparse" + (when if self.layers else ""),
            f"The {self.measure} is {self.loss:.4f}"
            + (f" after a prompt, and {self.prompt_loss:.2f} within it" if is_prompt else ""),
            f"{timed} runs {self.speedup:.2f}x as fast as dense, eagerly"
            + (
                ", so it gains nothing here; thinmat.densify undoes it"
                if self.layers and self.speedup <= 1
                else ""
            ),
        ]
        return "\n".join(lines)


def _kind_of(name: str) -> str:
    """Layers that differ only in their numbers are of a kind."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def _too_narrow(layer: nn.Module) -> str | None:
    weight = dense_weight_of(layer)
    if weight is None or not weight.is_cuda or len(weight) >= LEAST_GPU_OUTPUTS:
        return None
    return f"a GPU gains only from {LEAST_GPU_OUTPUTS:,} outputs; give min_tokens to prune anyway"


def _timed(model: nn.Module, sample: Sample, min_tokens: int) -> tuple[Batch, int | None]:
    """A language model's text is repeated to make a long prompt, of which only the last logits are wanted."""
    if (writer := language_model_in(model)) is None:
        return sample.batch, None
    usual = TIMED_PROMPT["cuda" if device_of(model).type == "cuda" else "cpu"]
    length = context_of(writer, max(usual, min_tokens))
    ids = sample.batch["input_ids"][:1]  # type: ignore[index]
    prompt = {"input_ids": ids.repeat(1, math.ceil(length / ids.shape[1]))[:, :length]}
    return prompt | ({"logits_to_keep": 1} if "logits_to_keep" in arguments_of(writer) else {}), length


def sparsify_inputs(
    model: nn.Module,
    data: Iterable[Batch] | None = None,
    *,
    error: float | None = None,
    share: float | None = None,
    min_tokens: int | None = None,
    skip: Iterable[str] = (),
    include: Iterable[str] = (),
) -> InputReport:
    """Makes long inputs faster: in the layers where it costs least, each token drops two of each four inputs.

    No weight changes, and short calls, such as decoding's, stay exact. A prompt's first and last tokens stay
    dense too. `save_pretrained` keeps the choice, a later call replaces it, and `densify` undoes it.

    `data` is a few small batches, each the model's first argument or a dict of its arguments. With none, a
    causal language model writes its own. Layers are taken while the loss on it stays within `error`: a KL
    divergence where the model gives logits, by default 0.01, and else a relative error, by default 0.05.
    `share` instead asks for that much of the linear layers' arithmetic, whatever it costs.

    A call is long from `min_tokens` tokens. By default that is 256 on a CPU. On a GPU it is 2,048, or more
    for a small layer, and layers too narrow to gain stay dense. `skip` and `include` are as for `sparsify`.
    """
    if error is not None and share is not None:
        raise ValueError("give a budget of error or a share, not both")
    if error is not None and not 0 <= error < math.inf:
        raise ValueError(f"error is {error}; expected a finite number that is not negative")
    if share is not None and not 0 <= share <= 1:
        raise ValueError(f"share is {share}; expected a share of the arithmetic, from 0 to 1")
    if min_tokens is not None and (type(min_tokens) is not int or min_tokens < 1):
        raise ValueError(f"min_tokens is {min_tokens!r}; expected a whole number above zero")
    obstacles = obstacles_in(model, skip, include)
    weights = [
        model.get_submodule(name).get_parameter("weight") for name, why in obstacles.items() if not why
    ]
    if not weights:
        reasons = Counter(obstacles.values()).most_common(1)
        raise ValueError(f"no layer can prune its inputs{f': {reasons[0][0]}' if reasons else ''}")
    if any(each.is_cuda and each.dtype == torch.float32 for each in weights):
        raise TypeError("a GPU has no fp32 2:4 kernels; convert the model with .bfloat16() or .half()")
    if min_tokens is None:
        obstacles = {name: why or _too_narrow(model.get_submodule(name)) for name, why in obstacles.items()}

    with torch.inference_mode(False):
        samples = samples_for(dense := dense_twin(model), data)
        choice = choose(dense, obstacles, samples, error, share)
        ends = ends_for(min_tokens or min(LEAST_TOKENS.values())) if samples[0].scored else (0, 0)
        layers = {name: Setting(min_tokens, ends) for name, reason in choice.reasons.items() if not reason}
        set_choice(trial := dense_twin(dense), layers)
        chosen = (each for each in trial.modules() if isinstance(each, SparseInputLinear))
        least = max((least_tokens(min_tokens, each._matrix) for each in chosen), default=min_tokens or 0)
        batch, timed_tokens = _timed(dense, samples[0], least)
        times = milliseconds_of({"dense": dense, "sparse": trial}, batch)
        set_choice(model, layers)
    return InputReport(
        layers=tuple(layers),
        dense={name: reason for name, reason in choice.reasons.items() if reason},
        share=choice.share,
        min_tokens=least,
        measure="KL divergence" if choice.is_kl else "relative error",
        loss=choice.loss,
        prompt_loss=choice.prompt_loss,
        speedup=times["dense"] / times["sparse"],
        timed_tokens=timed_tokens,
    )
