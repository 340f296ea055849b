"""Times the two gathered GEMVs and the gated MLP beside dense PyTorch, eagerly, in fp32 and fp16.

    python examples/gather_benchmark.py               # one neuron kept, which leaves only the cost of a call
    python examples/gather_benchmark.py --kept 6912   # half of them

Times are wall clock, so Python's share counts. `thinmat bench --suite gather` times the kernels alone.
"""

import argparse
import sys

import torch

from thinmat._backend.console import table
from thinmat._bench import gather
from thinmat._bench.case import Case
from thinmat._bench.timing import side_by_side
from thinmat._weights.formats import DTYPES


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device)
    parser.add_argument("--hidden", type=int, default=5120)
    parser.add_argument("--neurons", type=int, default=13824)
    parser.add_argument("--kept", type=int, default=1, help="how many neurons")
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    if not 1 <= options.kept <= options.neurons or options.hidden < 1 or options.batch < 1:
        parser.error("sizes are 1 or more, and --kept is at most --neurons")
    torch.manual_seed(0)
    machine = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "CPU"
    print(f"{machine}, {options.kept} of {options.neurons} neurons")

    rows = [["operation", "type", "sparse us", "dense us", "speed-up", ""]]
    for dtype in ("fp32", "fp16"):
        for name in ("gather_gemv", "gather_transposed_gemv", "gated_mlp"):
            sizes = (
                (options.hidden, options.neurons)
                if "transposed" in name
                else (options.neurons, options.hidden)
            )
            contest = gather.OPERATIONS[name](
                Case(
                    *sizes,
                    options.batch,
                    options.kept / options.neurons,
                    DTYPES[dtype],
                    options.device,
                    1,
                    None,
                    False,
                )
            )
            times = side_by_side(
                {"sparse": contest.sparse, "dense": contest.dense}, options.device, 50, eager=True
            )
            ours, theirs = (each.us for each in times.values())
            rows.append(
                [
                    name,
                    dtype,
                    f"{ours:.1f}",
                    f"{theirs:.1f}",
                    f"{theirs / ours:.1f}x",
                    "" if contest.error <= 1 else "WRONG",
                ]
            )
    print(table(rows, (0, 1)))
    return any(row[-1] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
