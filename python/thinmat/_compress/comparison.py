"""A model beside its baseline, and beside what quantising the baseline alone would give."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from thinmat._backend.console import table
from thinmat._compress.rounding import DENSE_FORMATS, bytes_saved, matrices_of

# Each with its row's label and format.
MEASURES = {
    "perplexity": ("perplexity", ".2f"),
    "kl_divergence": ("KL divergence, nats", ".4f"),
    "top1_agreement": ("top-1 agreement", ".1%"),
    "relative_error": ("relative error", ".2%"),
    "cosine_similarity": ("cosine similarity", ".4f"),
}


@dataclass(frozen=True, kw_only=True)
class Score:
    """One model's figures. A measure that does not fit its kind, or was not taken, is None.

    `perplexity` needs labels, which a causal language model's text gives it. The next two hold logits against
    the baseline's, and the last two any other result. `milliseconds` is for one pass over the first batch.
    """

    bytes: int
    milliseconds: float | None = None
    perplexity: float | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None
    relative_error: float | None = None
    cosine_similarity: float | None = None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `thinmat.compare` found. Print it for a table.

    `fp8` and `int4` are the baseline with its weights rounded, and still dense. They are None if it has no
    dense layer to round.
    """

    model: Score
    baseline: Score
    fp8: Score | None = None
    int4: Score | None = None

    @property
    def speedup(self) -> float | None:
        """How many times as fast as the baseline the model is."""
        ours, theirs = self.model.milliseconds, self.baseline.milliseconds
        return theirs / ours if ours and theirs else None

    def __str__(self) -> str:
        return as_table(self)


def comparison_of(
    scores: Mapping[str, Mapping[str, Any]],
    baseline: nn.Module,
    sizes: Mapping[str, int],
    element_size: int | None = None,
) -> Comparison:
    """`sizes` has the bytes of the model and the baseline. `element_size` is as for `bytes_saved`."""
    matrices = matrices_of(baseline)
    sizes = dict(sizes) | {
        name: sizes["baseline"] - bytes_saved(matrices, kind, element_size)
        for name, kind in DENSE_FORMATS.items()
        if name in scores
    }
    return Comparison(**{name: Score(bytes=size, **scores.get(name, {})) for name, size in sizes.items()})


def _distance(score: Score) -> float | None:
    return score.relative_error if score.kl_divergence is None else score.kl_divergence


def as_table(
    comparison: Comparison,
    names: Sequence[str] = ("baseline", "model"),
    size: str = "size",
    times: Sequence[Sequence[object]] = (),
) -> str:
    """`times` has more rows, each of a label, the baseline's time, the model's, and their ratio."""
    model, baseline = comparison.model, comparison.baseline
    rounded = {f"dense {name}": each for name in DENSE_FORMATS if (each := getattr(comparison, name))}
    columns = [baseline, model, *rounded.values()]
    rows: list[list[object]] = [["", *names, None, *rounded]]

    def add(label: str, values: list[Any], form: str, unit: str = "", ratio: str | None = None) -> None:
        cells = [None if each is None else f"{each:{form}}{unit}" for each in values]
        ratio = ratio or (f"{values[1] / values[0]:.2f}x" if values[0] else None)
        if values[1] is not None:
            rows.append([label, *cells[:2], ratio, *cells[2:]])

    for name, (label, form) in MEASURES.items():
        add(label, [dataclasses.asdict(each)[name] for each in columns], form)
    add(size, [each.bytes / 1e6 for each in columns], ".1f" if baseline.bytes > 1e7 else ".3f", " MB")
    if comparison.speedup:
        milliseconds = [each.milliseconds for each in columns]
        add("time for a batch", milliseconds, ".2f", " ms", f"{comparison.speedup:.2f}x as fast")
    rows += [[*each, *[None] * len(rounded)] for each in times]

    ours = _distance(model)
    better = [
        name
        for name, each in rounded.items()
        if ours and each.bytes <= model.bytes and (theirs := _distance(each)) is not None and theirs < ours
    ]
    verdict = f"\n\nQuantising alone gives a better model in no more bytes: {' or '.join(better)}."
    return table(rows, (0, 3)) + (verdict if better else "")
