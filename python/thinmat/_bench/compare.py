"""thinmat.compare"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from thinmat._bench.timing import Turn, take_turns, wall_clock
from thinmat._compress.batches import Batch, batches_for, device_of, inferring, moved, run_batch, tensors_of
from thinmat._compress.comparison import Comparison, comparison_of
from thinmat._compress.quality import score
from thinmat._compress.rounding import DENSE_FORMATS

SECONDS = 3  # of timing, once each model has had three turns


def forward_pass(model: nn.Module, batch: Batch) -> Turn:
    device = device_of(model)
    ready = moved(dict(batch) if isinstance(batch, Mapping) else batch, device)
    return lambda: wall_clock(lambda: run_batch(model, ready), device)


def milliseconds_of(models: Mapping[str, nn.Module], batch: Batch) -> dict[str, float]:
    with inferring(nn.ModuleList(models.values())):
        turns = {name: forward_pass(each, batch) for name, each in models.items()}
        for turn in turns.values():
            turn()  # warms up
        return {name: timing.us / 1e3 for name, timing in take_turns(turns, seconds=SECONDS).items()}


def _bytes_of(model: nn.Module) -> int:
    return sum(each.nbytes for each in tensors_of(model))


def compare(model: nn.Module, baseline: nn.Module, data: Iterable[Batch]) -> Comparison:
    """Measures the quality, size and time of any model beside a baseline, such as its dense original.

    `data` is held-out batches, each the models' first argument or a dict of their arguments. Padding that an
    `attention_mask` marks is left out. Each model runs where it is, and is left as it was.

    Beside them stand the quality and size of the baseline with its weights rounded to the nearest fp8, with a
    scale for each row, and to the nearest int4, in groups of 64.
    """
    models = {"model": model, "baseline": baseline}
    for name, each in models.items():
        if not isinstance(each, nn.Module):
            raise TypeError(f"{name} is a {type(each).__name__}; expected an nn.Module")
    batches = batches_for(baseline, data)
    scores: dict[str, Any] = score(model, baseline, batches, None, list(DENSE_FORMATS))
    for name, milliseconds in milliseconds_of(models, batches[0]).items():
        scores[name]["milliseconds"] = milliseconds
    return comparison_of(scores, baseline, {name: _bytes_of(each) for name, each in models.items()})
