"""Perplexity, and how far one model's predictions are from another's."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F

from thinmat._backend.console import progress
from thinmat._backend.devices import fit_on
from thinmat._compress.batches import device_of
from thinmat._compress.replay import find_blocks, streamed

POSITIONS_AT_ONCE = 256  # their fp32 probabilities over a large vocabulary take 100 MB or more
STREAMED_WINDOWS = 4  # share each trip of the weights to the GPU


def _sums(logits: torch.Tensor, baseline: torch.Tensor | None, targets: torch.Tensor) -> torch.Tensor:
    """Of the loss, the baseline's loss, KL(baseline || model), and the agreements."""
    ours = logits.float().log_softmax(-1)
    sums = [F.nll_loss(ours, targets, reduction="sum")]
    if baseline is not None:
        theirs = baseline.float().log_softmax(-1)
        terms = (theirs - ours).mul_(theirs.exp()).masked_fill_(theirs.isneginf(), 0)
        agreements = (logits.argmax(-1) == baseline.argmax(-1)).sum()
        sums += [F.nll_loss(theirs, targets, reduction="sum"), terms.sum(), agreements.float()]
    return torch.stack(sums).double()


@torch.no_grad()
def measure_quality(model: Any, baseline: Any, windows: torch.Tensor, device: torch.device) -> dict[str, Any]:
    """Each window is scored alone, on all its tokens but the first. `baseline` may be None."""
    models = [model] if baseline is None else [model, baseline]
    fits = fit_on(device, models)
    batches = windows.split(1 if fits else STREAMED_WINDOWS)
    total = torch.zeros((), dtype=torch.float64, device=device)
    with contextlib.ExitStack() as stack:
        for each in models:
            if fits:
                each.to(device)
            else:
                stack.enter_context(
                    streamed([*find_blocks(each).values(), each.get_output_embeddings()], device)
                )
        for batch in progress(batches, "scoring batches"):
            logits = [
                each(batch.to(device_of(each)), use_cache=False).logits[:, :-1].flatten(0, 1)
                for each in models
            ]
            for parts in zip(
                *(each.split(POSITIONS_AT_ONCE) for each in [batch[:, 1:].flatten(), *logits]), strict=True
            ):
                targets, ours, *theirs = (part.to(device) for part in parts)
                total = total + _sums(ours, theirs[0] if theirs else None, targets)
    means = total / windows[:, 1:].numel()
    results = {"window": windows.shape[1], "tokens": windows.numel(), "perplexity": means[0].exp().item()}
    if baseline is not None:
        results |= {
            "baseline_perplexity": means[1].exp().item(),
            "kl_divergence": means[2].item(),
            "top1_agreement": means[3].item(),
        }
    return results


def quality_rows(quality: dict[str, Any]) -> list[list[object]]:
    """Rows of (what, baseline, model, ratio)."""
    ours, theirs = quality["perplexity"], quality["baseline_perplexity"]
    return [
        ["perplexity", f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.2f}x"],
        ["KL divergence, nats a token", None, f"{quality['kl_divergence']:.4f}", None],
        ["top-1 agreement", None, f"{quality['top1_agreement']:.1%}", None],
    ]
