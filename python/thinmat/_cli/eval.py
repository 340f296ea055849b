"""thinmat eval"""

import argparse
from collections.abc import Mapping

from thinmat._cli import common
from thinmat._cli.flags import choose_device
from thinmat._cli.report import describe_data, judge
from thinmat._compress.comparison import as_table
from thinmat._compress.data import read_data
from thinmat._compress.quality import measure_quality
from thinmat._compress.text import choose_sizes
from thinmat._integrations.source import Source
from thinmat._weights.formats import name_of


def run(options: argparse.Namespace) -> int:
    device, source = choose_device(options.device), Source(options.model)
    baseline = None if options.baseline is None else Source(options.baseline)
    sizes = choose_sizes(source, device, options.window, None, options.eval_tokens)
    batches = read_data(source, None, options.field, sizes, device, options.text).held_out
    dtype = source.working_dtype(device)
    results = {"baseline": options.baseline, "compute_dtype": name_of(dtype)}
    if baseline is None:
        if not batches:
            raise ValueError("give --text to score the model on, or a --baseline to compare it with")
        if not ("labels" in batches[0] if isinstance(batches[0], Mapping) else source.is_causal):
            raise ValueError(f"'{options.model}' has no perplexity on this data; give a --baseline")
        quality = measure_quality(source.load(dtype), None, batches, device)
        text = f"perplexity {quality['perplexity']:.2f}\non {describe_data(quality)}, in {name_of(dtype)}"
        common.publish(options, text, results | quality)
        return 0

    choose_sizes(
        baseline, device, sizes.window if options.text and "text" in source.reads else None, None, None
    )
    common.check_vocabularies(source, baseline)
    verdict = judge(baseline, baseline.load(dtype), source, source.load(dtype), batches, device)
    if not verdict.batches:
        raise ValueError("there is no data to compare on; give --text, or use thinmat.compare from Python")
    shown = as_table(verdict.comparison, size="size on disk")
    text = f"{shown}\n\n{verdict.note}\nBoth ran in {name_of(dtype)}."
    common.publish(options, text, results | verdict.results.pop("quality") | verdict.results)
    return 0
