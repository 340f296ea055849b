"""Times the two gathered GEMVs and the gated MLP beside dense PyTorch, eagerly, in fp32 and fp16.

    python examples/gather_benchmark.py               # one neuron kept, which leaves only the cost of a call
    python examples/gather_benchmark.py --kept 6912   # half of them

Times are wall clock, so Python's share counts. `thinmat bench --suite gather` times the kernels alone.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import thinmat

Call = Callable[[], torch.Tensor]


def microseconds(calls: list[Call], device: torch.device, repeats: int) -> list[float]:
    """The median time of each, taking turns."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(5):
        for call, times in zip(calls, samples, strict=True):
            start = now()
            for _ in range(repeats):
                call()
            times.append(1e6 * (now() - start) / repeats)
    return [statistics.median(times) for times in samples]


def operations(options: argparse.Namespace, dtype: torch.dtype) -> dict[str, tuple[Call, Call, torch.Tensor]]:
    """For each: the sparse call, the dense one, and what the sparse call should give."""
    neurons, hidden, device = options.neurons, options.hidden, options.device
    gate, up, down_t = (
        torch.randn(neurons, hidden, device=device).div_(hidden**0.5).to(dtype) for _ in range(3)
    )
    down = down_t.t().contiguous()  # as nn.Linear stores it
    idx = torch.randperm(neurons, device=device)[: options.kept]
    x = torch.randn(options.batch, hidden, device=device, dtype=dtype)
    h = torch.randn(options.batch, neurons, device=device, dtype=dtype)
    kept_h = h[:, idx]
    gated, opened = (x.double() @ weight[idx].double().T for weight in (gate, up))
    return {
        "gather_gemv": (lambda: thinmat.gather_gemv(x, up, idx), lambda: F.linear(x, up), opened),
        "gather_transposed_gemv": (
            lambda: thinmat.gather_transposed_gemv(kept_h, down_t, idx),
            lambda: F.linear(h, down),
            kept_h.double() @ down_t[idx].double(),
        ),
        "gated_mlp": (
            lambda: thinmat.gated_mlp(x, gate, up, down_t, idx),
            lambda: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down),
            (F.silu(gated) * opened) @ down_t[idx].double(),
        ),
    }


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
    on_gpu = options.device.type == "cuda"
    torch.manual_seed(0)
    machine = torch.cuda.get_device_name(options.device) if on_gpu else "CPU"
    print(f"{machine}, {options.kept} of {options.neurons} neurons")
    print(f"{'operation':24} {'type':7} {'sparse us':>10} {'dense us':>10} {'speed-up':>9}")
    wrong = 0
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.float16, 4e-3)):
        for name, (sparse, dense, expected) in operations(options, dtype).items():
            is_right = bool((sparse() - expected).abs().max() <= tolerance * expected.abs().max() + 1e-7)
            wrong += not is_right
            ours, theirs = microseconds([sparse, dense], options.device, 200 if on_gpu else 3)
            kind, verdict = str(dtype).removeprefix("torch."), "" if is_right else "  WRONG"
            print(f"{name:24} {kind:7} {ours:10.1f} {theirs:10.1f} {theirs / ours:8.1f}x{verdict}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
