"""thinmat recover"""

import argparse
import contextlib
import math

from thinmat._backend.console import tell
from thinmat._cli import common
from thinmat._cli.distillation import check, distil
from thinmat._cli.report import compare_saved
from thinmat._cli.saving import open_output, round_inputs_too, save
from thinmat._compress.data import read_data
from thinmat._compress.text import choose_sizes
from thinmat._integrations.source import Source
from thinmat._models.sparsify import pack_as
from thinmat._models.survey import packed_layers
from thinmat._weights.formats import DTYPES, EIGHT_BIT, ROUNDINGS, check_group_size


def run(options: argparse.Namespace) -> int:
    source, teacher = Source(options.model), Source(options.teacher)
    check(options, teacher, options.text)
    common.check_vocabularies(source, teacher)
    check_group_size(dtype := DTYPES.get(options.dtype), options.group_size)
    with contextlib.ExitStack() as stack:
        device, rank, _ = stack.enter_context(common.processes(options))
        output = open_output(options, source, teacher.root, *teacher.files, options.text, options.eval)
        destination = None if rank else stack.enter_context(output)
        sizes = choose_sizes(teacher, device, options.window, None, options.eval_tokens)
        sizes = sizes._replace(samples=0, held_out=0 if options.no_compare else sizes.held_out)
        held_out = read_data(teacher, options.text, options.field, sizes, device, options.eval).held_out
        model = source.load(None)
        # Recovery does the rounding, unless the weights have been rounded before.
        is_rounded = any(each.weight.value_dtype in ROUNDINGS for each in packed_layers(model).values())
        if dtype and is_rounded:
            pack_as(model, dtype, group_size=options.group_size)
        elif dtype:
            pack_as(model, None)
        if options.quantize_x and (is_rounded or dtype not in EIGHT_BIT):
            round_inputs_too(model)
        budget = {"seconds": options.time, "tokens": options.tokens and math.ceil(options.tokens)}
        recovery = distil(model, teacher, options, device, destination, text=options.text, **budget)
        if destination is None:
            return 0
        save(model, source, destination)
        del model

    out = Source(str(destination.path))
    lines = [f"Saved {options.out}", recovery["summary"]]
    results = {"out": options.out, "teacher": options.teacher, "recovery": recovery}
    results |= {"dense_file_bytes": teacher.file_bytes, "file_bytes": out.file_bytes}
    if not options.no_compare:
        tell(f"saved {options.out}; comparing it with the dense model")
        text, measured = compare_saved(teacher, out, held_out, device)
        lines, results = [*lines, "", text], results | measured
    common.publish(options, "\n".join(lines), results)
    return 0
