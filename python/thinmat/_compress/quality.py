"""How good a model's results are, and how far from another's, by a measure that fits what it puts out."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from thinmat._backend.console import progress
from thinmat._backend.devices import fit_on
from thinmat._compress.batches import Batch, head_of, inferring, run_batch, tensors_in
from thinmat._compress.replay import find_blocks, streamed
from thinmat._compress.rounding import DENSE_FORMATS, matrices_of, rounding
from thinmat._compress.sampling import writes_text

POSITIONS_AT_ONCE = 256  # their fp32 probabilities over a large vocabulary take 100 MB or more
IGNORED = -100  # as a label

Sums = dict[str, Any]


def main_output(output: Any) -> tuple[bool, torch.Tensor]:
    """Whether a model's result is logits over its last dimension, and that result."""
    named = (
        {key: each for key, each in output.items() if key != "loss"} if isinstance(output, Mapping) else {}
    )
    if isinstance(logits := named.get("logits"), torch.Tensor):
        are_pixels = "ids_restore" in named  # a masked autoencoder calls them logits
        return logits.dim() in (2, 3) and logits.shape[-1] > 1 and not are_pixels, logits
    if "start_logits" in named:
        return True, torch.cat([named["start_logits"], named["end_logits"]])
    if embeddings := [each for key, each in named.items() if key in ("text_embeds", "image_embeds")]:
        return False, torch.cat(embeddings)
    floats = (each for each in tensors_in(named or output) if each.is_floating_point() and each.dim())
    if (first := next(floats, None)) is None:
        raise TypeError(f"the model returned a {type(output).__name__} with no tensor of floats to compare")
    return False, first


def run_seeded(model: nn.Module, batch: Batch) -> Any:
    """Some models draw random numbers even in evaluation, as masked autoencoders do."""
    gpus = list({each.device.index for each in model.parameters() if each.is_cuda})
    if not gpus and torch.cuda.is_initialized():  # it may be streamed
        gpus = [torch.cuda.current_device()]
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[each] for each in gpus)):
            generator.manual_seed(0)
        return run_batch(model, batch)


def _kind_of(model: nn.Module) -> str:
    """peft and torch.compile wrap the model."""
    inner: Any = next((each for each in model.modules() if hasattr(type(each), "can_generate")), None)
    if writes_text(inner):
        return "causal"
    return "encoder-decoder" if inner is not None and inner.config.is_encoder_decoder else "other"


def _targets(batch: Batch, shape: torch.Size, kind: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Which positions of a result count, and the right class at each of them, if that is known."""
    given = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    mask = given.get("decoder_attention_mask" if kind == "encoder-decoder" else "attention_mask")
    is_causal = kind == "causal"
    is_real = (
        mask.bool().cpu() if mask is not None and mask.shape == shape else torch.ones(shape, dtype=torch.bool)
    )
    labels = given.get("labels")
    if labels is None and is_causal and "pixel_values" not in given:  # a picture's tokens are placeholders
        labels = given.get("input_ids")
    if not torch.is_tensor(labels) or labels.shape != shape or labels.is_floating_point():
        return is_real, None
    labels = labels.cpu().long()
    if is_causal:
        labels = F.pad(labels.masked_fill(~is_real, IGNORED)[:, 1:], (0, 1), value=IGNORED)
    return is_real & (labels != IGNORED), labels


def _of_logits(logits: torch.Tensor, baseline: torch.Tensor | None, labels: torch.Tensor | None) -> Sums:
    ours = logits.float().log_softmax(-1)
    sums = {} if labels is None else {"perplexity": F.nll_loss(ours, labels, reduction="sum")}
    if baseline is not None:
        theirs = baseline.float().log_softmax(-1)
        sums["kl_divergence"] = (theirs - ours).mul_(theirs.exp()).masked_fill_(theirs.isneginf(), 0).sum()
        sums["top1_agreement"] = (logits.argmax(-1) == baseline.argmax(-1)).sum()
    return sums


def _of_vectors(vectors: torch.Tensor, baseline: torch.Tensor | None) -> Sums:
    if baseline is None:
        return {}
    ours, theirs = vectors.double(), baseline.double()
    sums = {"error": (ours - theirs).square().sum(), "size": theirs.square().sum()}
    return sums | (
        {"cosine_similarity": F.cosine_similarity(ours, theirs).sum()} if ours.shape[1] > 1 else {}
    )


def _add(
    total: Sums, output: Any, baseline: Any, batch: Batch, kind: str, device: torch.device | None
) -> None:
    is_logits, ours = main_output(output)
    theirs = None if baseline is None else main_output(baseline)[1]
    if theirs is not None and theirs.shape != ours.shape:
        raise ValueError(f"the model gives {list(ours.shape)}, and the baseline {list(theirs.shape)}")
    # A picture or a latent counts as one vector.
    shape = ours.shape[:1] if ours.dim() > 3 or ours.dim() == 1 else ours.shape[:-1]
    counts, labels = _targets(batch, shape, kind)
    rows = [None if each is None else each.reshape(shape.numel(), -1) for each in (ours, theirs, labels)]
    for places in counts.flatten().nonzero()[:, 0].split(POSITIONS_AT_ONCE):
        parts: list[Any] = [None if each is None else each[places].to(device or ours.device) for each in rows]
        right = None if labels is None else parts[2][:, 0]
        for name, value in (
            _of_logits(parts[0], parts[1], right) if is_logits else _of_vectors(*parts[:2])
        ).items():
            total[name] += value.double()
        total["count"] += len(places)


def _means(total: Sums) -> dict[str, float]:
    if not (count := total.pop("count", 0)):
        raise ValueError("the data has no position to score")
    means = {name: value / count for name, value in total.items()}
    if "perplexity" in means:
        means["perplexity"] = means["perplexity"].exp()
    if "error" in means:
        means["relative_error"] = (means.pop("error") / means.pop("size").clamp(min=1e-300)).sqrt()
    return {name: float(value) for name, value in means.items()}


@contextlib.contextmanager
def _running_on(device: torch.device | None, models: Sequence[Any]) -> Iterator[None]:
    """Models that do not fit on the device visit it block by block."""
    fits = device is None or fit_on(device, models)
    with contextlib.ExitStack() as stack:
        # Compiled code would not see the rounding.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for each in models:
            stack.enter_context(inferring(each))
            if device and fits:
                each.to(device)
            elif device:
                head = head_of(each)
                stack.enter_context(streamed([*find_blocks(each).values(), *filter(None, [head])], device))
        yield


def score(
    model: Any,
    baseline: Any,
    batches: Sequence[Batch],
    device: torch.device | None,
    formats: Sequence[str] = (),
) -> dict[str, dict[str, float]]:
    """The measures of the "model", of the "baseline" unless it is None, and of that rounded to `formats`.

    The models are left on `device`, if one is given and they fit.
    """
    totals: dict[str, Sums] = defaultdict(lambda: defaultdict(int))
    kind = _kind_of(model)
    with _running_on(device, [model] if baseline is None else [model, baseline]):
        matrices = matrices_of(baseline) if formats else []
        for batch in progress(batches, "scoring batches"):
            theirs = None if baseline is None else run_seeded(baseline, batch)
            _add(totals["model"], run_seeded(model, batch), theirs, batch, kind, device)
            if baseline is not None:
                _add(totals["baseline"], theirs, None, batch, kind, device)
            for name in formats if matrices else ():
                with rounding(matrices, DENSE_FORMATS[name]):
                    _add(totals[name], run_seeded(baseline, batch), theirs, batch, kind, device)
    scores = {name: _means(total) for name, total in totals.items()}
    for name in ("baseline", "model"):
        for measure, value in scores.get(name, {}).items():
            if not math.isfinite(value):
                raise ValueError(
                    f"the {name}'s {measure.replace('_', ' ')} is {value}, which is not a finite number: "
                    "a weight is NaN, or the activations overflow their type"
                )
    return scores


def as_one(scores: Mapping[str, Mapping[str, float]], batches: Sequence[Batch]) -> dict[str, Any]:
    """The model's measures, the baseline's perplexity, and how much data they are of."""
    firsts = [each if isinstance(each, torch.Tensor) else each.get("input_ids") for each in batches]
    results: dict[str, Any] = {}
    if all(isinstance(each, Mapping) and "pixel_values" in each for each in batches):
        results = {"pictures": len(batches)}
    elif ids := [each for each in firsts if each is not None]:
        results = {"window": ids[0].shape[-1], "tokens": sum(each.numel() for each in ids)}
    theirs = scores.get("baseline", {}).get("perplexity")
    return results | dict(scores["model"]) | ({} if theirs is None else {"baseline_perplexity": theirs})


def measure_quality(
    model: Any, baseline: Any, batches: Sequence[Batch], device: torch.device
) -> dict[str, Any]:
    """`baseline` may be None."""
    return as_one(score(model, baseline, batches, device), batches)
