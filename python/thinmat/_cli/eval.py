"""thinmat eval"""

import argparse

from thinmat._backend.console import table
from thinmat._backend.devices import working_dtype
from thinmat._cli import common
from thinmat._cli.flags import choose_device
from thinmat._compress.quality import measure_quality, quality_rows
from thinmat._compress.text import choose_sizes, read_windows
from thinmat._integrations.transformers.source import Source
from thinmat._weights.formats import name_of


def run(options: argparse.Namespace) -> int:
    device, source = choose_device(options.device), Source(options.model)
    baseline = None if options.baseline is None else Source(options.baseline)
    sizes = choose_sizes(source, device, options.window, None, options.eval_tokens)
    windows = read_windows(
        source, options.text, options.field, sizes.window, sizes.held_out, "--eval-tokens", "test"
    )
    if baseline is not None:
        choose_sizes(baseline, device, sizes.window, None, None)
        has_other_words = (
            baseline.tokenizer is not None and baseline.tokenizer.get_vocab() != source.tokenizer.get_vocab()
        )
        if baseline.vocabulary != source.vocabulary or has_other_words:
            raise ValueError(f"'{options.model}' and '{options.baseline}' have different vocabularies")
    dtype = working_dtype(source.dtype, device)
    quality = measure_quality(
        source.load(dtype), baseline and baseline.load(dtype), windows[: sizes.held_out], device
    )
    if baseline is None:
        text = f"perplexity {quality['perplexity']:.2f}"
    else:
        text = table([["", "baseline", "model", None], *quality_rows(quality)])
    text += f"\non {quality['tokens']:,} tokens in windows of {sizes.window}, in {name_of(dtype)}"
    common.publish(options, text, {"baseline": options.baseline, "compute_dtype": name_of(dtype), **quality})
    return 0
